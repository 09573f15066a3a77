//! Works out the mounts, variables and options that a job's sharing class adds to its container.

use std::collections::BTreeMap;

use schedhost_sdk::launcher::Mount;
use serde::Deserialize;

use crate::mounts::Bind;

const MPS_PIPES: &str = "/tmp/nvidia-mps";
const LIBRARY_FILES: [&str; 5] =
    ["libcontroller.so", "libcuda.so", "libcuda.so.1", "libnvidia-ml.so", "libnvidia-ml.so.1"];

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClassOptions {
    pub mounts: Vec<Bind>,
    pub env: BTreeMap<String, String>,
    pub nice: Option<i8>,
    /// The container's user, unless the launcher's own `user` is set.
    pub user: Option<String>,
    pub args: Vec<String>,
}

impl ClassOptions {
    /// Returns the options of a class that the settings do not define. `tgs_library` is the setting
    /// of that name.
    pub fn built_in(class: &str, tgs_library: Option<&str>) -> Self {
        let with_tgs = || {
            tgs_library.map(|checkout| Self::with_tgs_library(checkout, class)).unwrap_or_default()
        };
        match class {
            // Only root may raise its priority.
            "high" => Self { nice: Some(-20), user: Some("root".into()), ..with_tgs() },
            "low" => with_tgs(),
            "mps" => Self {
                mounts: vec![Bind(Mount::writable(MPS_PIPES, MPS_PIPES))],
                env: [("CUDA_MPS_PIPE_DIRECTORY".into(), MPS_PIPES.into())].into(),
                ..Self::default()
            },
            _ => Self::default(),
        }
    }

    pub fn limit_mps_threads(&mut self, percentage: f64) -> Result<(), String> {
        if percentage <= 0.0 || percentage > 100.0 {
            return Err(format!("thread_percentage is {percentage}; give one above 0, up to 100"));
        }
        self.env.insert("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE".into(), percentage.to_string());
        Ok(())
    }

    /// Mounts TGS's replacement for the CUDA driver library. `priority` is `high` or `low`.
    fn with_tgs_library(checkout: &str, priority: &str) -> Self {
        let folder = format!("{checkout}/hijack/{priority}-priority-lib");
        let files = LIBRARY_FILES
            .map(|file| Mount::read_only(format!("{folder}/{file}"), format!("/{file}")));
        let preload = Mount::read_only(format!("{folder}/ld.so.preload"), "/etc/ld.so.preload");
        Self {
            mounts: files.into_iter().chain([preload]).map(Bind).collect(),
            // The two libraries share a socket in this folder, which Docker creates for root.
            args: vec!["--volume".into(), format!("{checkout}/gsharing:/etc/gsharing")],
            user: Some("root".into()),
            ..Self::default()
        }
    }
}
