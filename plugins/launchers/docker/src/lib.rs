//! A launcher that runs each process of a job in its own Docker container.

mod class;
mod container;
mod mounts;
mod settings;
#[cfg(test)]
mod tests;

use container::Container;
use schedhost_sdk::launcher::{Launch, Launcher, Member, Plan, Process};
use settings::{Docker, Params};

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
        let class = self.class_options(&params)?;
        let cpuset = params.cpuset.as_ref().or(self.cpuset.as_ref()).map(String::as_str);
        let in_container = |process: &Process| {
            if process.clean_up.is_some() {
                return Err("an earlier launcher has made containers already".to_owned());
            }
            let member = launch.member_of(process)?;
            let class = &class;
            Ok(Container { settings: self, launch, member, process, image, cpuset, class }.plan())
        };
        let processes = plan.processes.iter().map(in_container).collect::<Result<_, _>>()?;
        Ok(Plan { processes, ..plan })
    }
}

schedhost_sdk::export_launcher!(Docker);
