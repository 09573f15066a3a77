//! The launcher's settings, and the keys with which a job overrides them.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{class::ClassOptions, mounts::Bind};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Docker {
    pub image: Option<String>,
    pub mounts: Vec<Bind>,
    pub cpuset: Option<String>,
    /// Whether a container gets no more CPU time than its member claims.
    pub limit_cpus: bool,
    /// The containers' user. The default is the account that schedhost uses on the machine.
    pub user: Option<String>,
    pub network: String,
    pub ipc: String,
    /// Whether containers get their GPUs. It is turned off where GPUs are only declared, not real.
    pub pass_gpus: bool,
    /// A TGS checkout on the machine, in which its CUDA library has been built.
    pub tgs_library: Option<String>,
    /// The container options for each sharing class, which replace the built-in ones.
    pub classes: BTreeMap<String, ClassOptions>,
    /// Further options for `docker run`.
    pub args: Vec<String>,
}

impl Default for Docker {
    fn default() -> Self {
        Self {
            image: None,
            mounts: Vec::new(),
            cpuset: None,
            limit_cpus: false,
            user: None,
            // Members find each other at their machines' addresses and ports.
            network: "host".into(),
            // Docker's own 64 MB of shared memory are too few for a PyTorch data loader.
            ipc: "host".into(),
            pass_gpus: true,
            tgs_library: None,
            classes: BTreeMap::new(),
            args: Vec::new(),
        }
    }
}

/// The keys of a job's `params` that this launcher reads.
#[derive(Deserialize)]
pub struct Params {
    pub image: Option<String>,
    pub cpuset: Option<String>,
    pub class: Option<String>,
    pub thread_percentage: Option<f64>,
}

impl Docker {
    /// Returns the container options for the job's sharing class.
    pub fn class_options(&self, params: &Params) -> Result<ClassOptions, String> {
        let class = params.class.as_deref().unwrap_or_default().to_ascii_lowercase();
        let mut options =
            match self.classes.iter().find(|(name, _)| name.eq_ignore_ascii_case(&class)) {
                Some((_, configured)) => configured.clone(),
                None => ClassOptions::built_in(&class, self.tgs_library.as_deref()),
            };
        if let Some(percentage) = params.thread_percentage.filter(|_| class == "mps") {
            options.limit_mps_threads(percentage)?;
        }
        Ok(options)
    }

    pub fn image<'a>(&'a self, params: &'a Params) -> Result<&'a str, String> {
        let image = params.image.as_ref().or(self.image.as_ref()).ok_or(
            "it needs an image; give it the setting `image`, or the job `params = { image = ... }`",
        )?;
        let is_name = image.starts_with(|c: char| c.is_ascii_alphanumeric())
            && image.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c));
        is_name.then_some(image.as_str()).ok_or_else(|| {
            format!("{image:?} is not the name of an image, such as \"pytorch/pytorch:latest\"")
        })
    }
}
