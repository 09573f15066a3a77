//! Launchers: from a job's command to the processes that are started.

mod bench;

use serde::de::DeserializeOwned;

pub use crate::glue::common::schedhost::plugin::plans::{Launch, Member, Mount, Plan, Process};

/// A launcher. Export it with [`export_launcher!`](crate::export_launcher).
pub trait Launcher: DeserializeOwned {
    /// Makes a new plan from the plan so far, which at first has one process for each member.
    fn revise(&self, launch: &Launch, plan: Plan) -> Result<Plan, String>;
}

impl Launch {
    /// Parses the job's `params` table as a `T`.
    pub fn params<T: DeserializeOwned>(&self) -> Result<T, String> {
        crate::glue::parse_settings(&self.params).map_err(|why| format!("params: {why}"))
    }

    /// Returns the member that a planned process belongs to.
    pub fn member_of(&self, process: &Process) -> Result<&Member, String> {
        let member = self.members.iter().find(|member| member.placement.slot == process.slot);
        member.ok_or_else(|| format!("slot {} is not being launched", process.slot))
    }

    /// Returns the plan that a chain of launchers starts from: each member's command as one
    /// process.
    pub fn plain_plan(&self) -> Plan {
        let process = |member: &Member| Process {
            env: self.env.clone(),
            ..Process::new(member.placement.slot, &member.command)
        };
        Plan { processes: self.members.iter().map(process).collect(), needs_peers: false }
    }

    /// Pairs each member with its process, for a launcher that joins the whole gang into one
    /// program.
    pub fn gang(&self, plan: Plan) -> Result<Vec<(&Member, Process)>, String> {
        if self.local_sgd {
            return Err("workers of a job with `rounds` do not talk to each other; \
                        remove the launcher or the rounds"
                .into());
        }
        if self.members.len() != self.slots as usize {
            return Err("it starts all members together, and cannot take one in late; \
                        give `nodes` as one count, and leave `on_loss` at \"restart\""
                .into());
        }
        let slots = self.members.iter().map(|member| member.placement.slot);
        if !slots.eq(plan.processes.iter().map(|process| process.slot)) {
            return Err(
                "it needs one process for each member; put it first among the launchers".into()
            );
        }
        Ok(self.members.iter().zip(plan.processes).collect())
    }
}

impl Member {
    /// Returns the address at which the other members reach this one.
    pub fn reachable_at(&self) -> Result<&str, String> {
        let machine = &self.placement.machine;
        self.address.as_deref().ok_or_else(|| {
            format!("{machine} has no known address for its peers; set `address` in [machines.{machine}]")
        })
    }

    /// Returns a port that is free on the member's machine.
    pub fn free_port(&self) -> Result<u16, String> {
        let port = self.ports.first().copied();
        port.ok_or_else(|| format!("{} has no free port", self.placement.machine))
    }

    /// Returns the default number of processes: one for each device, or one if there are no
    /// devices.
    pub fn natural_processes(&self) -> u32 {
        self.placement.devices.len().max(1) as u32
    }
}

impl Mount {
    /// Creates a mount that the process cannot change.
    pub fn read_only(source: impl Into<String>, target: impl Into<String>) -> Self {
        Self { source: source.into(), target: target.into(), writable: false }
    }

    /// Creates a mount that the process can change.
    pub fn writable(source: impl Into<String>, target: impl Into<String>) -> Self {
        Self { writable: true, ..Self::read_only(source, target) }
    }
}

impl Process {
    /// Creates a process whose rank is its slot.
    pub fn new(slot: u32, argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let argv = argv.into_iter().map(Into::into).collect();
        let env = Vec::new();
        let mounts = Vec::new();
        let labels = Vec::new();
        Self { slot, rank: slot, argv, env, mounts, signal: None, clean_up: None, labels }
    }

    /// Returns the value that the user or a launcher has given to a variable.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// Sets a variable, unless the user or an earlier launcher has.
    pub fn default_env(&mut self, name: &str, value: impl ToString) {
        if self.variable(name).is_none() {
            self.env.push((name.to_owned(), value.to_string()));
        }
    }
}

/// Exports a [`Launcher`] as the crate's plugin. It has the package's name, or the one given
/// after it as `name = "NAME"`.
#[macro_export]
macro_rules! export_launcher {
    ($launcher:ty $(, name = $name:literal)?) => {
        #[cfg_attr(not(target_family = "wasm"), allow(dead_code))]
        const _: () = {
            use $crate::launcher::{Launch, Launcher, Plan};

            $crate::export_plugin!($launcher, ::std::convert::identity $(, $name)?);

            impl $crate::glue::launcher::api::Guest for Exported {
                fn revise(launch: Launch, plan: Plan) -> Result<Plan, String> {
                    STATE.with_borrow(|launcher| {
                        let launcher = launcher.as_ref().expect("the host configures first");
                        Launcher::revise(launcher, &launch, plan)
                    })
                }
            }

            #[cfg(target_family = "wasm")]
            $crate::glue::launcher::export_launcher_half!(Exported);
        };
    };
}
