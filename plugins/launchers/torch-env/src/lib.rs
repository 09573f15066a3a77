//! A launcher that starts one process for each rank, with the variables of `torch.distributed`.

use std::num::NonZeroU8;

use schedhost_sdk::launcher::{Launch, Launcher, Member, Plan, Process};
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TorchEnv {
    /// The number of processes for each member. The default is one for each GPU.
    nproc_per_node: Option<NonZeroU8>,
    /// The port of rank 0. The default is a free port.
    master_port: Option<u16>,
    local_rank_arg: LocalRankArg,
}

/// A script that declares one spelling rejects the other, so the choice is the user's.
#[derive(Default, Deserialize)]
enum LocalRankArg {
    #[default]
    #[serde(rename = "none")]
    None,
    #[serde(rename = "--local-rank", alias = "local-rank")]
    Dash,
    #[serde(rename = "--local_rank", alias = "local_rank")]
    Underscore,
}

impl Launcher for TorchEnv {
    fn revise(&self, launch: &Launch, plan: Plan) -> Result<Plan, String> {
        let gang = launch.gang(plan)?;
        let master = &launch.members[0];
        let address = master.reachable_at()?;
        let port = self.master_port.map_or_else(|| master.free_port(), Ok)?;
        let world_size: u32 = launch.members.iter().map(|member| self.ranks_on(member)).sum();

        let mut processes = Vec::new();
        for (node_rank, (member, base)) in gang.into_iter().enumerate() {
            let local_size = self.ranks_on(member);
            for local_rank in 0..local_size {
                let rank = processes.len() as u32;
                let mut process = Process { rank, ..base.clone() };
                process.default_env("MASTER_ADDR", address);
                process.default_env("MASTER_PORT", port);
                process.default_env("WORLD_SIZE", world_size);
                process.default_env("RANK", rank);
                process.default_env("NODE_RANK", node_rank);
                process.default_env("LOCAL_RANK", local_rank);
                process.default_env("LOCAL_WORLD_SIZE", local_size);
                process.default_env("RUN_UUID", &launch.run_id);
                if local_size > 1 || member.sharers > 1 {
                    process.default_env("OMP_NUM_THREADS", 1);
                }
                // Otherwise gloo advertises whatever the machine's own host name resolves to.
                if let Some(interface) = &member.interface {
                    process.default_env("GLOO_SOCKET_IFNAME", interface);
                }
                self.pass_local_rank(&mut process.argv, local_rank)?;
                processes.push(process);
            }
        }
        Ok(Plan { processes, needs_peers: true })
    }
}

impl TorchEnv {
    fn ranks_on(&self, member: &Member) -> u32 {
        self.nproc_per_node.map_or(member.natural_processes(), |count| count.get().into())
    }

    fn pass_local_rank(&self, argv: &mut Vec<String>, local_rank: u32) -> Result<(), String> {
        let argument = match self.local_rank_arg {
            LocalRankArg::None => return Ok(()),
            LocalRankArg::Dash => format!("--local-rank={local_rank}"),
            LocalRankArg::Underscore => format!("--local_rank={local_rank}"),
        };
        match argv.as_mut_slice() {
            [shell, flag, line] if shell == "sh" && flag == "-c" => {
                if line.trim().contains(['|', ';', '&', '#', '\n']) {
                    return Err(format!(
                        "it cannot tell where {argument} belongs in a compound command; \
                         write the argument there yourself, with $LOCAL_RANK"
                    ));
                }
                *line = format!("{} {argument}", line.trim_end());
            }
            _ => argv.push(argument),
        }
        Ok(())
    }
}

schedhost_sdk::export_launcher!(TorchEnv);
