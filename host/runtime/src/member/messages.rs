//! Handles the messages that a process sends to the host. See docs/contributing/worker-protocol.md.

mod reader;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
pub(super) use reader::Exiting;
use reader::{Message, Reader, Summary};
use schedhost_core::{Frozen, Input, Metrics, Phase, Timestamp, Work};
use schedhost_fleet::Process;
use tokio::sync::watch;

use super::{record::MemberRecord, reporter::Reporter};
use crate::now;

/// The version of the format of difference files. A worker's agent writes them, and it may be that
/// of another release.
const DIFFERENCES_VERSION: u32 = 2;

/// Reads one process's messages, and keeps the latest of each kind.
pub(super) struct Inbox {
    record: MemberRecord,
    process_index: usize,
    reporter: Reporter,
    /// The hashes of the worker's initial weights, until they are used.
    initial_hashes: Mutex<BTreeMap<String, String>>,
    is_incompatible: watch::Sender<bool>,
    has_shared: watch::Sender<bool>,
    /// The round whose model the worker could not make from the part that it was sent.
    checksum_mismatch: watch::Sender<Option<u32>>,
    trained: watch::Sender<Option<Trained>>,
    metrics: watch::Sender<Metrics>,
}

/// A worker's message that it has finished a round.
#[derive(Clone)]
pub(super) struct Trained {
    pub round: u32,
    pub work: Work,
    pub received_at: Timestamp,
}

impl Inbox {
    pub fn new(record: MemberRecord, process_index: usize, reporter: Reporter) -> Self {
        Self {
            record,
            process_index,
            reporter,
            initial_hashes: Mutex::default(),
            is_incompatible: watch::Sender::default(),
            has_shared: watch::Sender::default(),
            checksum_mismatch: watch::Sender::default(),
            trained: watch::Sender::default(),
            metrics: watch::Sender::default(),
        }
    }

    /// Reads the messages from the beginning, until the process has ended. If it exited
    /// successfully in mid-round, this returns the message in which it said so.
    pub async fn read_until_exit(&self, process: &Process) -> Result<Option<Exiting>> {
        let mut watch = process.watch();
        let mut offset = 0;
        let mut reader = Reader::default();
        let mut exiting = None;
        loop {
            let status = watch.until(|status| status.messages > offset || status.has_ended()).await;
            if status.messages <= offset {
                return Ok(exiting.filter(|_| status.code == Some(0)));
            }
            let piece = process.read_messages(offset, status.messages).await?;
            offset += piece.len() as u64;
            reader.feed(&piece, |message| self.handle(message, &mut exiting))?;
        }
    }

    /// Returns the hashes of the worker's weights, if it has not been sent any model since.
    pub fn take_initial_hashes(&self) -> BTreeMap<String, String> {
        std::mem::take(&mut self.initial_hashes.lock())
    }

    /// Waits until the worker turns out to pack its differences in another format than the host.
    pub async fn wait_until_incompatible(&self) {
        self.is_incompatible.subscribe().wait_for(|&it| it).await.ok();
    }

    /// Waits until the worker has written its initial weights.
    pub async fn wait_until_shared(&self) {
        self.has_shared.subscribe().wait_for(|&has_shared| has_shared).await.ok();
    }

    /// Waits until the worker says that it needs the whole model of `round`.
    pub async fn wait_for_checksum_mismatch(&self, round: u32) {
        self.checksum_mismatch.subscribe().wait_for(|&update| update == Some(round)).await.ok();
    }

    pub async fn wait_until_trained(&self, round: u32) -> Option<Trained> {
        let is_of_round =
            |latest: &Option<Trained>| latest.as_ref().is_some_and(|it| it.round == round);
        self.trained.subscribe().wait_for(is_of_round).await.ok()?.clone()
    }

    /// Returns the metrics that the process has reported explicitly.
    pub fn metrics(&self) -> Metrics {
        self.metrics.borrow().clone()
    }

    /// Copies these metrics to names that end in `suffix`.
    pub fn repeat_metrics(&self, names: &[String], suffix: &str) {
        self.metrics.send_modify(|known| {
            for name in names {
                if let Some(&value) = known.get(name) {
                    known.insert(format!("{name}{suffix}"), value);
                }
            }
        });
    }

    /// Tells the core that the worker sends no result after `work`, or after its latest result if
    /// `work` is `None`.
    pub fn leave(&self, work: Option<Summary>) {
        let answered = self.trained.borrow().as_ref().map_or(0, |trained| trained.round);
        // The core must know that the worker lacks samples before it receives the result.
        self.reporter.input(Input::WorkerLeft {
            member: self.record.id(),
            last_round: work.as_ref().map_or(answered, |work| work.round),
            lacks_samples: work.as_ref().is_some_and(|work| work.lacks_samples),
        });
        if let Some(work) = work {
            self.keep_result(work);
        }
    }

    fn handle(&self, message: Message, exiting: &mut Option<Exiting>) -> Result<()> {
        match message {
            Message::Ready { frozen, frozen_bytes, buffers, trained, differences, .. } => {
                ensure!(
                    self.process_index == 0,
                    "only a member's first process can take part in rounds"
                );
                let compresses =
                    self.record.spec().local_sgd.is_some_and(|it| it.compress.is_some());
                if compresses && differences != DIFFERENCES_VERSION {
                    self.is_incompatible.send_replace(true);
                    return Ok(());
                }
                *self.initial_hashes.lock() = trained;
                if !self.record.member().joined {
                    self.reporter.span(Phase::Setup, None, self.record.launched(), now());
                }
                let frozen = Frozen { hashes: frozen, bytes: frozen_bytes, buffers };
                self.reporter.input(Input::WorkerReady(self.record.id(), frozen));
            }
            Message::Shared => {
                self.has_shared.send_replace(true);
            }
            Message::ChecksumMismatch { update } => {
                self.checksum_mismatch.send_replace(Some(update));
            }
            Message::Trained(summary) => self.keep_result(summary),
            Message::Left { work } => self.leave(work),
            // Whether this message counts depends on the exit code, which is not known yet.
            Message::Exiting(message) => *exiting = Some(message),
            Message::Withdraw { names } => {
                // The core removes a metric whose value is not a number.
                let withdrawn = names.into_iter().map(|name| (name, f64::NAN));
                self.metrics.send_modify(|known| known.extend(withdrawn));
            }
            Message::Report { metrics, .. } => {
                self.metrics.send_modify(|known| known.extend(metrics))
            }
        }
        Ok(())
    }

    fn keep_result(&self, summary: Summary) {
        let Summary { round, samples, steps, seconds, metrics, schedule, .. } = summary;
        let work = Work { samples, steps, seconds, metrics, schedule, ..Work::default() };
        self.trained.send_replace(Some(Trained { round, work, received_at: now() }));
    }
}
