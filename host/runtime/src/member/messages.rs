//! What a process says to the host: see docs/worker-protocol.md.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use schedhost_core::{Frozen, Input, Metrics, Phase, Timestamp, Work};
use schedhost_fleet::Process;
use serde::Deserialize;
use tokio::sync::watch;

use super::Duty;
use crate::now;

const PROTOCOL: u32 = 1;
const MAX_LINE_BYTES: usize = 16 << 20;
const MAX_METRICS: usize = 100;
const MAX_METRICS_IN_ALL: usize = 1000;
const MAX_METRIC_NAME_BYTES: usize = 200;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Message {
    Ready {
        protocol: u32,
        frozen: BTreeMap<String, String>,
        frozen_bytes: u64,
        buffers: BTreeSet<String>,
    },
    Shared,
    Astray {
        update: u32,
    },
    Trained {
        round: u32,
        samples: u64,
        steps: u64,
        seconds: f64,
        metrics: Metrics,
    },
    Report {
        metrics: Metrics,
    },
}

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
        let (mut watch, mut offset, mut pending) = (process.watch(), 0, Vec::new());
        loop {
            let status = watch.until(|status| status.messages > offset || status.has_ended()).await;
            if status.messages <= offset {
                return Ok(());
            }
            let piece = process.read_messages(offset, status.messages).await?;
            offset += piece.len() as u64;
            pending.extend(piece);
            let complete = pending.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
            for line in pending[..complete].split_inclusive(|&byte| byte == b'\n') {
                self.take_message(line, index, inbox)?;
            }
            pending.drain(..complete);
            ensure!(
                pending.len() <= MAX_LINE_BYTES,
                "a worker's message is over {} MiB",
                MAX_LINE_BYTES >> 20
            );
        }
    }

    fn take_message(&self, line: &[u8], index: usize, inbox: &Inbox) -> Result<()> {
        let member = self.member.id;
        match serde_json::from_slice(line) {
            Ok(Message::Ready { protocol: PROTOCOL, frozen, frozen_bytes, buffers }) => {
                ensure!(index == 0, "only a member's first process can take part in rounds");
                if !self.member.joined {
                    self.span(Phase::Setup, None, self.launched(), now());
                }
                self.services.input(Input::WorkerReady(
                    member,
                    Frozen { hashes: frozen, bytes: frozen_bytes, buffers },
                ));
            }
            Ok(Message::Ready { protocol, .. }) => {
                bail!(
                    "a worker speaks protocol {protocol}, not {PROTOCOL}; \
                     remove the project's own copy of the schedhost module"
                )
            }
            Ok(Message::Shared) => drop(inbox.shared.send_replace(true)),
            Ok(Message::Astray { update }) => drop(inbox.astray.send_replace(Some(update))),
            Ok(Message::Trained { round, samples, steps, seconds, metrics }) => {
                let work = Work { samples, steps, seconds, metrics: bounded(metrics) };
                inbox.trained.send_replace(Some(Trained { round, work, heard: now() }));
            }
            Ok(Message::Report { metrics }) => inbox.reported.send_modify(|reported| {
                for (name, value) in bounded(metrics) {
                    if reported.len() < MAX_METRICS_IN_ALL || reported.contains_key(&name) {
                        reported.insert(name, value);
                    }
                }
            }),
            Err(error) => bail!("a worker sent a message that makes no sense ({error})"),
        }
        Ok(())
    }
}

fn bounded(metrics: Metrics) -> Metrics {
    let is_fit =
        |name: &str| name.len() <= MAX_METRIC_NAME_BYTES && !name.contains(char::is_control);
    metrics.into_iter().filter(|(name, _)| is_fit(name)).take(MAX_METRICS).collect()
}
