//! Runs the member of a gang: its processes run until they exit, and each exit is reported.

use anyhow::Result;
use futures::future::try_join_all;
use schedhost_core::{Input, Phase, Signal};
use schedhost_fleet::Status;

use super::{
    checkpoint::Checkpoints, files::HostFiles, ports::PortForwarder, processes::Processes,
    record::MemberRecord, reporter::Reporter,
};

pub(super) struct GangMember {
    pub record: MemberRecord,
    pub processes: Processes,
    pub checkpoints: Checkpoints,
    pub ports: PortForwarder,
    pub files: HostFiles,
    pub reporter: Reporter,
}

impl GangMember {
    /// Starts and monitors the processes. The ports stay forwarded after those have exited, for as
    /// long as the rest of the gang runs.
    pub async fn run(&self) -> Result<()> {
        let background = async {
            tokio::join!(self.checkpoints.keep_syncing(), self.ports.serve());
            Ok(())
        };
        tokio::try_join!(self.run_processes(), background).map(drop)
    }

    pub async fn signal(&self, signal: Signal) {
        self.processes.signal(signal).await;
    }

    pub fn report_exit(&self, process: usize, status: &Status) {
        let exit = self.files.describe_exit(process, status);
        if self.record.member().processes[process].exit.is_none() {
            self.reporter.span(Phase::Train, None, self.record.launched(), exit.at);
        }
        self.reporter.input(Input::Exited { member: self.record.id(), process, exit });
    }

    async fn run_processes(&self) -> Result<()> {
        self.processes.start_all().await?;
        let monitor = |index| async move {
            let status = self.processes.monitor(index).await?;
            self.report_exit(index, &status);
            anyhow::Ok(())
        };
        try_join_all((0..self.record.process_count()).map(monitor)).await.map(drop)
    }
}
