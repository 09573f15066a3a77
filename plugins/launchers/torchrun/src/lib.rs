//! A launcher that runs each member's command under torchrun.

use std::num::NonZeroU8;

use schedhost_sdk::launcher::{Launch, Launcher, Member, Plan, Process};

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

/// The nodes that form one process group, and where the first of them listens.
struct Group<'a> {
    nodes: usize,
    address: &'a str,
    port: u16,
}

impl Launcher for Torchrun {
    fn revise(&self, launch: &Launch, plan: Plan) -> Result<Plan, String> {
        if launch.members.iter().any(|it| it.command.first().is_some_and(|name| name == "torchrun"))
        {
            return Err("it adds torchrun itself; give the command as `python SCRIPT`".into());
        }
        if launch.local_sgd {
            return self.group_for_each_worker(launch, plan);
        }
        let gang = launch.gang(plan)?;
        let master = &launch.members[0];
        let address = master.reachable_at()?;
        let group = Group { nodes: gang.len(), address, port: self.port_of(master)? };
        let processes = gang.into_iter().enumerate().map(|(node_rank, (member, process))| {
            self.wrap(launch, member, process, &group, node_rank)
        });
        Ok(Plan { processes: processes.collect(), needs_peers: true })
    }
}

impl Torchrun {
    /// The workers of local SGD never talk to each other, so each is a group of one node.
    fn group_for_each_worker(&self, launch: &Launch, plan: Plan) -> Result<Plan, String> {
        if plan.processes.len() != launch.members.len() {
            return Err(
                "it needs one process for each member; put it first among the launchers".into()
            );
        }
        let wrap = |process| {
            let member = launch.member_of(&process)?;
            let group = Group { nodes: 1, address: "127.0.0.1", port: self.port_of(member)? };
            Ok(self.wrap(launch, member, process, &group, 0))
        };
        let processes = plan.processes.into_iter().map(wrap).collect::<Result<_, String>>()?;
        Ok(Plan { processes, needs_peers: false })
    }

    fn port_of(&self, master: &Member) -> Result<u16, String> {
        self.master_port.map_or_else(|| master.free_port(), Ok)
    }

    fn wrap(
        &self,
        launch: &Launch,
        member: &Member,
        mut process: Process,
        Group { nodes, address, port }: &Group,
        node_rank: usize,
    ) -> Process {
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
