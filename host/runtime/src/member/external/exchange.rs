//! A task's side of the exchange in which the core decides what to do for an external job.

use schedhost_core::{ExternalCommand, ExternalJobEvent, Input, MemberId};
use tokio::sync::mpsc;

use crate::member::reporter::Reporter;

pub(in crate::member) type ExternalCommands = mpsc::UnboundedReceiver<ExternalCommand>;

pub(super) struct Exchange<'a> {
    member: MemberId,
    reporter: &'a Reporter,
    commands: ExternalCommands,
}

impl<'a> Exchange<'a> {
    pub fn new(member: MemberId, reporter: &'a Reporter, commands: ExternalCommands) -> Self {
        Self { member, reporter, commands }
    }

    /// Reports an event, and waits for the core's answer. The core may replace the task instead.
    pub async fn ask(&mut self, event: ExternalJobEvent) -> ExternalCommand {
        // A command that is here already was meant for the task that this one has replaced.
        while !self.commands.is_empty() {
            self.commands.recv().await;
        }
        self.report(event);
        match self.commands.recv().await {
            Some(command) => command,
            None => std::future::pending().await,
        }
    }

    pub fn report(&self, event: ExternalJobEvent) {
        self.reporter.input(Input::External(self.member, event));
    }
}
