//! A launcher that runs each member's command under torchrun.

use std::num::NonZeroU8;

use schedhost_sdk::launcher::{Launch, Launcher, Plan};

#[derive(Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Torchrun {
    /// The number of processes for each member. The default is one for each GPU.
    nproc_per_node: Option<NonZeroU8>,
    /// The port of the first node. The default is a free port.
    master_port: Option<u16>,
    /// Further options for torchrun.
    args: Vec<String>,
}

impl Launcher for Torchrun {
    fn revise(&self, launch: &Launch, plan: Plan) -> Result<Plan, String> {
        let gang = launch.gang(plan)?;
        let master = &launch.members[0];
        if master.command.first().is_some_and(|program| program == "torchrun") {
            return Err("it adds torchrun itself; give the command as `python SCRIPT`".into());
        }
        let address = master.reachable_at()?;
        let port = self.master_port.map_or_else(|| master.free_port(), Ok)?;

        let nodes = gang.len();
        let processes = gang.into_iter().enumerate().map(|(node_rank, (member, mut process))| {
            let nproc = self.nproc_per_node.map_or(member.natural_processes(), |n| n.get().into());
            let (mut argv, program) = runner_and_program(&process.argv);
            argv.extend([
                format!("--nnodes={nodes}"),
                format!("--nproc_per_node={nproc}"),
                format!("--node_rank={node_rank}"),
                format!("--master_addr={address}"),
                format!("--master_port={port}"),
                format!("--rdzv_id={}", launch.run_id),
            ]);
            argv.extend(self.args.iter().cloned());
            // Without this, a script's `--n` is taken for a short form of torchrun's own options.
            argv.push("--".into());
            // torchrun expands `$local_rank` and `$$` in its program's arguments.
            argv.extend(program.iter().map(|argument| argument.replace('$', "$$")));
            process.argv = argv;
            // Otherwise gloo advertises whatever the machine's own host name resolves to.
            if let Some(interface) = &member.interface {
                process.default_env("GLOO_SOCKET_IFNAME", interface);
            }
            process
        });
        Ok(Plan { processes: processes.collect(), needs_peers: true })
    }
}

/// Returns the words that call torchrun for this command, and the rest of the command.
fn runner_and_program(command: &[String]) -> (Vec<String>, &[String]) {
    let is_python =
        |program: &str| program.rsplit('/').next().is_some_and(|n| n.starts_with("python"));
    let (runner, program) = match command {
        [python, flag, module @ ..] if is_python(python) && flag == "-m" => {
            (vec![python, "-m", "torch.distributed.run", "--module"], module)
        }
        [python, script, ..] if is_python(python) && !script.starts_with('-') => {
            (vec![python, "-m", "torch.distributed.run"], &command[1..])
        }
        [script, ..] if script.ends_with(".py") => (vec!["torchrun"], command),
        _ => (vec!["torchrun", "--no_python"], command),
    };
    (runner.into_iter().map(String::from).collect(), program)
}

schedhost_sdk::export_launcher!(Torchrun);
