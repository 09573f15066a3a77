//! Runs a local-SGD worker: its processes, and the exchange of weights in each round.

mod early_exit;
mod model_sender;
mod request;
mod worker;

use anyhow::Result;
use early_exit::EarlyExit;
use futures::future::try_join_all;
use itertools::Itertools;
use model_sender::ModelSender;
pub(crate) use request::RoundRequest;
use schedhost_core::{Input, Signal};
use schedhost_fleet::{Status, Workspace};
use tokio::sync::mpsc;
use worker::WorkerProtocol;

use super::{
    checkpoint::Checkpoints, files::HostFiles, free_space::FreeSpace, messages::Inbox,
    ports::PortForwarder, processes::Processes, record::MemberRecord, reporter::Reporter,
};

pub(super) struct LocalSgdMember {
    pub record: MemberRecord,
    pub workspace: Workspace,
    pub processes: Processes,
    pub checkpoints: Checkpoints,
    pub ports: PortForwarder,
    pub files: HostFiles,
    pub free_space: FreeSpace,
    pub reporter: Reporter,
}

impl LocalSgdMember {
    /// Starts and monitors the processes, and carries out the requests of the rounds.
    pub async fn run(&self, requests: mpsc::UnboundedReceiver<RoundRequest>) -> Result<()> {
        let indices = 0..self.record.process_count();
        let inboxes = indices.map(|index| self.processes.new_inbox(index)).collect_vec();
        let early_exit = EarlyExit::new(&self.record, &self.reporter);
        let rounds = async {
            // Only the first process takes part in rounds.
            let Some(inbox) = inboxes.first() else { return Ok(()) };
            let exchange = &self.workspace.process(0).exchange();
            let protocol = WorkerProtocol {
                record: &self.record,
                exchange,
                sender: ModelSender::new(&self.record, exchange, inbox, &self.reporter),
                inbox,
                early_exit: &early_exit,
                free_space: &self.free_space,
                reporter: &self.reporter,
            };
            tokio::try_join!(protocol.serve(requests), self.replace_if_incompatible(inbox))
                .map(drop)
        };
        let background = async {
            tokio::join!(self.checkpoints.keep_syncing(), self.ports.serve());
            Ok(())
        };
        tokio::try_join!(self.run_processes(&inboxes, &early_exit), rounds, background).map(drop)
    }

    pub async fn signal(&self, signal: Signal) {
        self.processes.signal(signal).await;
    }

    pub fn report_exit(&self, process: usize, status: &Status) {
        let exit = self.files.describe_exit(process, status);
        self.reporter.input(Input::Exited { member: self.record.id(), process, exit });
    }

    /// Kills a worker whose differences the host cannot read. It is then replaced like any other.
    async fn replace_if_incompatible(&self, inbox: &Inbox) -> Result<()> {
        inbox.wait_until_incompatible().await;
        self.reporter.warn(format!(
            "{} has the Python module of another release, which compresses differently, so it is \
             replaced; if the project has its own copy of the module, remove that",
            self.record
        ));
        self.processes.signal(Signal::Kill).await;
        Ok(())
    }

    async fn run_processes(&self, inboxes: &[Inbox], early_exit: &EarlyExit<'_>) -> Result<()> {
        self.processes.start_all().await?;
        let monitor = |index: usize| async move {
            let inbox = &inboxes[index];
            let on_early_exit = move |exiting| early_exit.accept(exiting, inbox);
            let status = self.processes.monitor_worker(index, inbox, on_early_exit).await?;
            self.report_exit(index, &status);
            anyhow::Ok(())
        };
        try_join_all((0..inboxes.len()).map(monitor)).await.map(drop)
    }
}
