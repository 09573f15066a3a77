//! Handles the messages that a process sends to the host. See docs/worker-protocol.md.

mod early_exit;
mod reader;

use anyhow::{Result, ensure};
pub(super) use early_exit::FinalModel;
use reader::{Exiting, Message, Reader, Summary};
use schedhost_core::{Frozen, Input, Metrics, Phase, Stage, Timestamp, Work};
use schedhost_fleet::Process;
use tokio::sync::watch;

use super::MemberRunner;
use crate::now;

/// The latest message of each kind from a worker.
#[derive(Default)]
pub(super) struct Inbox {
    pub shared: watch::Sender<bool>,
    /// The round whose update left the worker with weights that differ from the host's.
    pub checksum_mismatch: watch::Sender<Option<u32>>,
    pub trained: watch::Sender<Option<Trained>>,
    pub reported: watch::Sender<Metrics>,
    /// This is set by the worker's last round request, and not by a message from the worker.
    pub final_model: watch::Sender<Option<FinalModel>>,
}

impl Inbox {
    fn take_result(&self, summary: Summary) {
        let Summary { round, samples, steps, seconds, metrics, .. } = summary;
        let work = Work { samples, steps, seconds, metrics };
        self.trained.send_replace(Some(Trained { round, work, received_at: now() }));
    }
}

#[derive(Clone)]
pub(super) struct Trained {
    pub round: u32,
    pub work: Work,
    pub received_at: Timestamp,
}

impl MemberRunner {
    /// Reads a process's messages from the beginning, until the process has ended.
    pub(super) async fn read_messages(
        &self,
        process: &Process,
        index: usize,
        inbox: &Inbox,
    ) -> Result<()> {
        let mut watch = process.watch();
        let mut offset = 0;
        let mut reader = Reader::default();
        let mut exiting = None;
        loop {
            let status = watch.until(|status| status.messages > offset || status.has_ended()).await;
            if status.messages <= offset {
                if let Some(exiting) = exiting
                    && status.code == Some(0)
                    && self.is_taking_commands()
                {
                    self.leave_after_exit(exiting, inbox).await;
                }
                return Ok(());
            }
            let piece = process.read_messages(offset, status.messages).await?;
            offset += piece.len() as u64;
            reader
                .feed(&piece, |message| self.take_message(message, index, inbox, &mut exiting))?;
        }
    }

    fn is_taking_commands(&self) -> bool {
        self.job.spec.local_sgd.is_some() && self.member.stage == Stage::Running
    }

    fn take_message(
        &self,
        message: Message,
        index: usize,
        inbox: &Inbox,
        exiting: &mut Option<Exiting>,
    ) -> Result<()> {
        match message {
            Message::Ready { frozen, frozen_bytes, buffers, .. } => {
                ensure!(index == 0, "only a member's first process can take part in rounds");
                if !self.member.joined {
                    self.span(Phase::Setup, None, self.launched(), now());
                }
                let frozen = Frozen { hashes: frozen, bytes: frozen_bytes, buffers };
                self.services.input(Input::WorkerReady(self.member.id, frozen));
            }
            Message::Shared => {
                inbox.shared.send_replace(true);
            }
            Message::Astray { update } => {
                inbox.checksum_mismatch.send_replace(Some(update));
            }
            Message::Trained(summary) => inbox.take_result(summary),
            Message::Left { work } => self.leave(work, inbox),
            // Whether this message counts depends on the exit code, which is not known yet.
            Message::Exiting(message) => *exiting = Some(message),
            Message::Withdraw { names } => {
                // The core removes a metric whose value is not a number.
                let withdrawn = names.into_iter().map(|name| (name, f64::NAN));
                inbox.reported.send_modify(|known| known.extend(withdrawn));
            }
            Message::Report { metrics } => {
                inbox.reported.send_modify(|known| known.extend(metrics))
            }
        }
        Ok(())
    }
}
