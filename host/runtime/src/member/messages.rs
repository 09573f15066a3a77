//! What a process says to the host: see docs/worker-protocol.md.

mod reader;

use anyhow::{Result, ensure};
use reader::{Message, Reader};
use schedhost_core::{Frozen, Input, Metrics, Phase, Timestamp, Work};
use schedhost_fleet::Process;
use tokio::sync::watch;

use super::Duty;
use crate::now;

/// The latest that a worker has said.
#[derive(Default)]
pub(super) struct Inbox {
    pub shared: watch::Sender<bool>,
    /// The round whose update did not lead it to the host's weights.
    pub astray: watch::Sender<Option<u32>>,
    pub trained: watch::Sender<Option<Trained>>,
    pub reported: watch::Sender<Metrics>,
}

#[derive(Clone)]
pub(super) struct Trained {
    pub round: u32,
    pub work: Work,
    pub heard: Timestamp,
}

impl Duty {
    /// Reads a process's messages from the first, until it has ended.
    pub(super) async fn read_messages(
        &self,
        process: &Process,
        index: usize,
        inbox: &Inbox,
    ) -> Result<()> {
        let (mut watch, mut offset, mut reader) = (process.watch(), 0, Reader::default());
        loop {
            let status = watch.until(|status| status.messages > offset || status.has_ended()).await;
            if status.messages <= offset {
                return Ok(());
            }
            let piece = process.read_messages(offset, status.messages).await?;
            offset += piece.len() as u64;
            reader.feed(&piece, |message| self.take_message(message, index, inbox))?;
        }
    }

    fn take_message(&self, message: Message, index: usize, inbox: &Inbox) -> Result<()> {
        match message {
            Message::Ready { frozen, frozen_bytes, buffers, .. } => {
                ensure!(index == 0, "only a member's first process can take part in rounds");
                if !self.member.joined {
                    self.span(Phase::Setup, None, self.launched(), now());
                }
                let frozen = Frozen { hashes: frozen, bytes: frozen_bytes, buffers };
                self.services.input(Input::WorkerReady(self.member.id, frozen));
            }
            Message::Shared => drop(inbox.shared.send_replace(true)),
            Message::Astray { update } => drop(inbox.astray.send_replace(Some(update))),
            Message::Trained { round, samples, steps, seconds, metrics } => {
                let work = Work { samples, steps, seconds, metrics };
                inbox.trained.send_replace(Some(Trained { round, work, heard: now() }));
            }
            Message::Report { metrics } => {
                inbox.reported.send_modify(|known| known.extend(metrics))
            }
        }
        Ok(())
    }
}
