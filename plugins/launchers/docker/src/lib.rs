//! A launcher that runs each process of a job in its own Docker container.

mod class;
mod container;
mod mounts;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use class::Treatment;
use container::Container;
use mounts::Bind;
use schedhost_sdk::launcher::{Launch, Launcher, Member, Plan, Process};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Docker {
    image: Option<String>,
    mounts: Vec<Bind>,
    cpuset: Option<String>,
    /// Whether a container gets no more CPU time than its member claims.
    limit_cpus: bool,
    /// The containers' user. The default is the account that schedhost uses on the machine.
    user: Option<String>,
    network: String,
    ipc: String,
    /// Whether containers get their GPUs. It is turned off where GPUs are only declared, not real.
    pass_gpus: bool,
    /// A TGS checkout on the machine, in which its CUDA library has been built.
    tgs_library: Option<String>,
    /// The container options for each sharing class, which replace the built-in ones.
    classes: BTreeMap<String, Treatment>,
    /// Further options for `docker run`.
    args: Vec<String>,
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
struct Params {
    image: Option<String>,
    cpuset: Option<String>,
    class: Option<String>,
    thread_percentage: Option<f64>,
}

impl Launcher for Docker {
    fn revise(&self, launch: &Launch, plan: Plan) -> Result<Plan, String> {
        let params: Params = launch.params()?;
        let has_process =
            |member: &Member| plan.processes.iter().any(|p| p.slot == member.placement.slot);
        if !launch.members.iter().all(has_process) {
            return Err("an earlier launcher, such as mpi, starts all members from one process, \
                        which cannot reach them from its container; \
                        give the job one node with all the GPUs, or use torchrun"
                .into());
        }
        let image = self.image(&params)?;
        let treatment = self.treatment(&params)?;
        let cpuset = params.cpuset.as_ref().or(self.cpuset.as_ref()).map(String::as_str);
        let in_container = |process: &Process| {
            if process.clean_up.is_some() {
                return Err("an earlier launcher has made containers already".to_owned());
            }
            let member = launch.member_of(process)?;
            let treatment = &treatment;
            Ok(Container { settings: self, launch, member, process, image, cpuset, treatment }
                .plan())
        };
        let processes = plan.processes.iter().map(in_container).collect::<Result<_, _>>()?;
        Ok(Plan { processes, ..plan })
    }
}

impl Docker {
    fn image<'a>(&'a self, params: &'a Params) -> Result<&'a str, String> {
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

schedhost_sdk::export_launcher!(Docker);
