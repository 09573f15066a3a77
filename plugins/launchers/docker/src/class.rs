//! Works out the mounts, variables and options that a job's sharing class adds to its container.

use std::collections::BTreeMap;

use schedhost_sdk::launcher::Mount;
use serde::Deserialize;

use crate::{Bind, Docker, Params};

const MPS_PIPES: &str = "/tmp/nvidia-mps";
const LIBRARY_FILES: [&str; 5] =
    ["libcontroller.so", "libcuda.so", "libcuda.so.1", "libnvidia-ml.so", "libnvidia-ml.so.1"];

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Treatment {
    pub mounts: Vec<Bind>,
    pub env: BTreeMap<String, String>,
    pub nice: Option<i8>,
    /// The container's user, unless the launcher's own `user` is set.
    pub user: Option<String>,
    pub args: Vec<String>,
}

impl Docker {
    pub fn treatment(&self, params: &Params) -> Result<Treatment, String> {
        let class = params.class.as_deref().unwrap_or_default().to_ascii_lowercase();
        let own = self.classes.iter().find(|(name, _)| name.eq_ignore_ascii_case(&class));
        let mut treatment = match (own, class.as_str()) {
            (Some((_, own)), _) => own.clone(),
            // Only root may raise its priority.
            (None, "high") => {
                Treatment { nice: Some(-20), user: Some("root".into()), ..self.library("high") }
            }
            (None, "low") => self.library("low"),
            (None, "mps") => Treatment {
                mounts: vec![Bind(Mount::writable(MPS_PIPES, MPS_PIPES))],
                env: [("CUDA_MPS_PIPE_DIRECTORY".into(), MPS_PIPES.into())].into(),
                ..Treatment::default()
            },
            (None, _) => Treatment::default(),
        };
        if let Some(percentage) = params.thread_percentage.filter(|_| class == "mps") {
            if percentage <= 0.0 || percentage > 100.0 {
                return Err(format!(
                    "thread_percentage is {percentage}; give one above 0, up to 100"
                ));
            }
            treatment
                .env
                .insert("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE".into(), percentage.to_string());
        }
        Ok(treatment)
    }

    /// Mounts TGS's high- or low-priority replacement for the CUDA driver library, if it is set up.
    fn library(&self, side: &str) -> Treatment {
        let Some(checkout) = &self.tgs_library else { return Treatment::default() };
        let folder = format!("{checkout}/hijack/{side}-priority-lib");
        let files = LIBRARY_FILES
            .map(|file| Mount::read_only(format!("{folder}/{file}"), format!("/{file}")));
        let preload = Mount::read_only(format!("{folder}/ld.so.preload"), "/etc/ld.so.preload");
        Treatment {
            mounts: files.into_iter().chain([preload]).map(Bind).collect(),
            // The two libraries share a socket in this folder, which Docker creates for root.
            args: vec!["--volume".into(), format!("{checkout}/gsharing:/etc/gsharing")],
            user: Some("root".into()),
            ..Treatment::default()
        }
    }
}
