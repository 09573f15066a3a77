//! A launcher that runs each member's command as it is, in one process.

use schedhost_sdk::launcher::{Launch, Launcher, Plan};

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Plain {}

impl Launcher for Plain {
    fn revise(&self, launch: &Launch, _: Plan) -> Result<Plan, String> {
        let mut plan = launch.plain_plan();
        for (member, process) in launch.members.iter().zip(&mut plan.processes) {
            // Without a limit, each worker's BLAS uses every core, which slows all of them down.
            if launch.local_sgd && member.sharers > 1 {
                let threads = member.machine_cpus / 1000 / member.sharers;
                process.default_env("OMP_NUM_THREADS", threads.max(1));
            }
            // Workers on one machine that start torchrun themselves would all take its default port.
            if launch.local_sgd
                && let Ok(port) = member.free_port()
            {
                process.default_env("PET_MASTER_PORT", port);
            }
        }
        Ok(plan)
    }
}

schedhost_sdk::export_launcher!(Plain);
