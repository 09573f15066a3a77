use schedhost_sdk::launcher::{Launch, Launcher, Member, Plan, Process};

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Plain {}

impl Launcher for Plain {
    fn revise(&self, launch: &Launch, _: Plan) -> Result<Plan, String> {
        let process = |member: &Member| {
            let slot = member.placement.slot;
            let mut process =
                Process { slot, rank: slot, argv: member.command.clone(), env: launch.env.clone() };
            // Left alone, each worker's BLAS takes every core, and they all crawl.
            if launch.local_sgd && member.sharers > 1 {
                let threads = member.machine_cpus / 1000 / member.sharers;
                process.default_env("OMP_NUM_THREADS", threads.max(1));
            }
            process
        };
        Ok(Plan { processes: launch.members.iter().map(process).collect(), needs_peers: false })
    }
}

schedhost_sdk::export_launcher!(Plain);
