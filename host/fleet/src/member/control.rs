//! Signals and stops all the processes that descend from a member.

use std::time::Duration;

use schedhost_core::{PlannedProcess, Signal};
use schedhost_protocol::{
    command::{Command, Place},
    process::{self, Hooks, Notify, Stop},
};

use super::{MemberFolder, Spawner};
use crate::{Error, Status, Variables};

pub(crate) struct Control<'a> {
    pub member: &'a MemberFolder,
    pub spawner: Spawner<'a>,
    pub plans: &'a [&'a PlannedProcess],
}

impl Control<'_> {
    /// Passes on a signal that is not meant to end the member.
    pub async fn notify(&self, signal: Signal) -> Result<(), Error> {
        let member = self.member.identity();
        self.member
            .link()
            .call(Notify { member, signal: convert(signal), hooks: self.hooks() })
            .await
    }

    /// Signals the member's programs, and kills whatever outlasts `grace`. Returns the last status
    /// of each process.
    pub async fn stop(&self, signal: Signal, grace: Duration) -> Result<Vec<Status>, Error> {
        let statuses = self.member.link().call(self.stop_request(signal, grace)).await?;
        Status::all(statuses, self.plans.len())
    }

    pub fn stop_request(&self, signal: Signal, grace: Duration) -> Stop {
        Stop {
            member: self.member.identity(),
            process_count: self.plans.len(),
            signal: convert(signal),
            grace,
            hooks: self.hooks(),
        }
    }

    fn hooks(&self) -> Hooks {
        let command = |plan: &PlannedProcess, argv: &Vec<String>| {
            Command::new(argv).at(Place::Member(self.member.path().into())).with_all(&plan.env)
        };
        let mut hooks = Hooks::default();
        for (index, plan) in self.plans.iter().enumerate() {
            hooks.signal.extend(plan.signal.iter().map(|argv| (index, command(plan, argv))));
            hooks.clean_up.extend(plan.clean_up.iter().map(|argv| command(plan, argv)));
        }
        if !hooks.signal.is_empty() || !hooks.clean_up.is_empty() {
            hooks.base = self.spawner.base_environment(Variables::new());
        }
        hooks
    }
}

fn convert(signal: Signal) -> process::Signal {
    match signal {
        Signal::Hup => process::Signal::Hup,
        Signal::Int => process::Signal::Int,
        Signal::Quit => process::Signal::Quit,
        Signal::Kill => process::Signal::Kill,
        Signal::Usr1 => process::Signal::Usr1,
        Signal::Usr2 => process::Signal::Usr2,
        Signal::Term => process::Signal::Term,
        Signal::Cont => process::Signal::Cont,
        Signal::Stop => process::Signal::Stop,
    }
}
