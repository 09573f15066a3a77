//! Routes each action to the module for the member's kind of execution.

use anyhow::Result;
use schedhost_core::Signal;
use tokio::sync::mpsc;

use super::{
    external::{ExternalCommands, ExternalMember},
    gang::GangMember,
    local_sgd::{LocalSgdMember, RoundRequest},
    stop::Stopper,
};

pub(super) enum Execution {
    Gang(Box<GangMember>),
    LocalSgd(Box<LocalSgdMember>),
    External(Box<ExternalMember>),
}

// The large futures are boxed, so that a task is only as large as its own kind needs.
impl Execution {
    pub async fn run(
        &self,
        round_requests: mpsc::UnboundedReceiver<RoundRequest>,
        external_commands: ExternalCommands,
    ) -> Result<()> {
        match self {
            Self::Gang(member) => Box::pin(member.run()).await,
            Self::LocalSgd(member) => Box::pin(member.run(round_requests)).await,
            Self::External(member) => Box::pin(member.run(external_commands)).await,
        }
    }

    pub async fn signal(&self, signal: Signal) {
        match self {
            Self::Gang(member) => member.signal(signal).await,
            Self::LocalSgd(member) => member.signal(signal).await,
            Self::External(member) => member.signal(signal).await,
        }
    }

    pub async fn stop(
        &self,
        stopper: &Stopper,
        signal: Signal,
        external_commands: ExternalCommands,
    ) {
        match self {
            Self::Gang(member) => {
                stopper.stop(signal, |process, status| member.report_exit(process, status)).await;
            }
            Self::LocalSgd(member) => {
                stopper.stop(signal, |process, status| member.report_exit(process, status)).await;
            }
            Self::External(member) => {
                Box::pin(member.withdraw(signal, external_commands)).await;
                // No exit is reported, because only the external scheduler can say how the job ended.
                stopper.stop(signal, |_, _| {}).await;
            }
        }
    }
}
