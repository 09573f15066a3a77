//! A launcher that starts all of a gang's ranks from one `mpirun` or `horovodrun` process.

use std::num::NonZeroU8;

use schedhost_sdk::launcher::{Launch, Launcher, Member, Plan, Process};
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Mpi {
    program: Program,
    /// The number of ranks for each member. The default is one for each GPU.
    nproc_per_node: Option<NonZeroU8>,
    /// Further options for the program.
    args: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Program {
    #[default]
    Mpirun,
    Horovodrun,
}

/// The members at one address, which get consecutive ranks.
struct Host<'a> {
    address: &'a str,
    members: Vec<(&'a Member, Process)>,
}

impl Launcher for Mpi {
    fn revise(&self, launch: &Launch, plan: Plan) -> Result<Plan, String> {
        let mut hosts: Vec<Host> = Vec::new();
        for (member, process) in launch.gang(plan)? {
            let address = member.reachable_at()?;
            match hosts.iter_mut().find(|host| host.address == address) {
                Some(host) => host.members.push((member, process)),
                None => hosts.push(Host { address, members: vec![(member, process)] }),
            }
        }
        let ranks_at =
            |host: &Host| host.members.iter().map(|(m, _)| self.ranks_on(m)).sum::<u32>();
        let total = hosts.iter().map(ranks_at).sum::<u32>().to_string();
        let list: Vec<_> = hosts.iter().map(|h| format!("{}:{}", h.address, ranks_at(h))).collect();
        let list = list.join(",");
        let script = self.dispatch_script(&hosts)?;

        let mut leader = hosts[0].members[0].1.clone();
        let mut argv = match self.program {
            Program::Horovodrun => vec!["horovodrun", "-np", &total, "-H", &list],
            Program::Mpirun => {
                // Containers and rented machines often have no user but root.
                leader.default_env("OMPI_ALLOW_RUN_AS_ROOT", 1);
                leader.default_env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", 1);
                let mut argv = vec!["mpirun", "-np", &total, "-H", &list];
                argv.extend(["--map-by", "slot", "--bind-to", "none"]);
                argv.extend(launch.secrets.iter().flat_map(|name| ["-x", name]));
                argv
            }
        };
        argv.extend(self.args.iter().map(String::as_str));
        argv.extend(["sh", "-c", &script]);
        leader.argv = argv.into_iter().map(String::from).collect();
        Ok(Plan { processes: vec![leader], needs_peers: true })
    }
}

impl Mpi {
    fn ranks_on(&self, member: &Member) -> u32 {
        self.nproc_per_node.map_or(member.natural_processes(), |count| count.get().into())
    }

    /// Every rank is given the same command line, and each member has a folder, devices and an
    /// environment of its own. So the line is a script that enters the member which owns the rank.
    fn dispatch_script(&self, hosts: &[Host]) -> Result<String, String> {
        let mut script = "rank=${OMPI_COMM_WORLD_RANK:-$HOROVOD_RANK}".to_owned();
        let mut end = 0;
        for (member, process) in hosts.iter().flat_map(|host| &host.members) {
            end += self.ranks_on(member);
            let words = member.enter.iter().chain(&process.argv).map(String::as_str);
            let command = shlex::try_join(words).map_err(|error| error.to_string())?;
            script += &format!("; [ \"$rank\" -ge {end} ] || exec {command}");
        }
        Ok(script + "; exit 1")
    }
}

schedhost_sdk::export_launcher!(Mpi);
