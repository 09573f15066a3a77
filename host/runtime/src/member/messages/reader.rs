//! Parses and validates the bytes of a process's `messages` file.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow, ensure};
use itertools::chain;
use schedhost_core::{Metrics, is_control, one_line};
use serde::Deserialize;

const PROTOCOL: u32 = 1;
const MAX_LINE_BYTES: usize = 16 << 20;
/// The number of items is limited because each item of a list or table takes many times its own
/// size in memory once it is parsed.
const MAX_ITEMS: usize = 500_000;
const MAX_TENSOR_NAME_BYTES: usize = 1024;
const MAX_METRICS_PER_MESSAGE: usize = 100;
const MAX_METRIC_NAMES: usize = 1000;
const MAX_METRIC_NAME_BYTES: usize = 200;
const MAX_SCHEDULE_BYTES: usize = 16 << 10;

#[derive(Debug, PartialEq, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Message {
    Ready {
        protocol: u32,
        frozen: BTreeMap<String, String>,
        frozen_bytes: u64,
        buffers: BTreeSet<String>,
        /// The hash of each tensor that is not frozen.
        #[serde(default)]
        trained: BTreeMap<String, String>,
        /// The version of the format of difference files.
        #[serde(default)]
        differences: u32,
    },
    Shared,
    /// The worker could not make the model of this round from the part that it was sent.
    #[serde(rename = "astray")]
    ChecksumMismatch {
        update: u32,
    },
    Trained(Summary),
    Left {
        work: Option<Summary>,
    },
    Exiting(Exiting),
    Report {
        metrics: Metrics,
        /// Whether the sender is not the first process of its worker.
        #[serde(default)]
        is_secondary: bool,
    },
    Withdraw {
        names: Vec<String>,
    },
}

/// A worker's summary of one round.
#[derive(Debug, PartialEq, Deserialize)]
pub(in crate::member) struct Summary {
    pub round: u32,
    pub samples: u64,
    pub steps: u64,
    pub seconds: f64,
    pub metrics: Metrics,
    #[serde(default)]
    pub lacks_samples: bool,
    pub schedule: Option<String>,
}

/// The message that a program sends when it ends in the middle of a round.
#[derive(Debug, PartialEq, Deserialize)]
pub(in crate::member) struct Exiting {
    pub work: Option<Summary>,
    /// The checksum of the program's final weights.
    pub crc32: Option<u32>,
    /// The names of the metrics that the program measured on those weights.
    pub metrics: Vec<String>,
}

#[derive(Default)]
pub(super) struct Reader {
    /// The line that has not ended yet.
    partial_line: Vec<u8>,
    was_ready: bool,
    metric_names: BTreeSet<String>,
    /// The metrics that the worker's first process has reported, which its others cannot change.
    primary_names: BTreeSet<String>,
}

impl Reader {
    /// Calls `take` with each message that `piece` completes.
    pub fn feed(
        &mut self,
        piece: &[u8],
        mut take: impl FnMut(Message) -> Result<()>,
    ) -> Result<()> {
        for part in piece.split_inclusive(|&byte| byte == b'\n') {
            self.partial_line.extend(part);
            let limit = MAX_LINE_BYTES >> 20;
            ensure!(
                self.partial_line.len() <= MAX_LINE_BYTES,
                "a worker's message is over {limit} MiB"
            );
            if part.ends_with(b"\n") {
                let message = parse(&std::mem::take(&mut self.partial_line))?;
                if let Some(message) = self.validate(message)? {
                    take(message)?;
                }
            }
        }
        Ok(())
    }

    fn validate(&mut self, mut message: Message) -> Result<Option<Message>> {
        match &mut message {
            // Repeated `ready` messages are ignored, because each would cause a database write.
            Message::Ready { .. } if self.was_ready => return Ok(None),
            Message::Ready { protocol, frozen, buffers, .. } => {
                ensure!(
                    *protocol == PROTOCOL,
                    "a worker speaks protocol {protocol}, not {PROTOCOL}; \
                     remove the project's own copy of the schedhost module"
                );
                ensure!(
                    chain!(frozen.keys(), frozen.values(), &*buffers)
                        .all(|name| is_valid_name(name, MAX_TENSOR_NAME_BYTES)),
                    "a tensor's name has a control character or over {MAX_TENSOR_NAME_BYTES} bytes"
                );
                self.was_ready = true;
            }
            Message::Left { .. } | Message::Exiting(_) if !self.was_ready => return Ok(None),
            Message::Trained(work) | Message::Left { work: Some(work) } => {
                self.filter_summary(work)
            }
            Message::Report { metrics, is_secondary } => {
                self.filter_metrics(metrics);
                if *is_secondary {
                    metrics.retain(|name, _| !self.primary_names.contains(name));
                } else {
                    self.primary_names.extend(metrics.keys().cloned());
                }
            }
            Message::Exiting(Exiting { work, metrics: names, .. }) => {
                names.retain(|name| self.metric_names.contains(name));
                names.sort();
                names.dedup();
                if let Some(work) = work {
                    self.filter_summary(work);
                }
            }
            Message::Withdraw { names } => names.retain(|name| self.metric_names.contains(name)),
            _ => {}
        }
        Ok(Some(message))
    }

    fn filter_summary(&mut self, summary: &mut Summary) {
        self.filter_metrics(&mut summary.metrics);
        summary.schedule.take_if(|schedule| !is_valid_name(schedule, MAX_SCHEDULE_BYTES));
    }

    fn filter_metrics(&mut self, metrics: &mut Metrics) {
        let mut admitted = Metrics::new();
        for (name, value) in std::mem::take(metrics) {
            if admitted.len() == MAX_METRICS_PER_MESSAGE {
                break;
            }
            if self.register_metric(&name) {
                admitted.insert(name, value);
            }
        }
        *metrics = admitted;
    }

    /// Adds a metric's name to the known ones if the name is valid and there is room for it.
    /// Returns whether the name is now known.
    fn register_metric(&mut self, metric: &str) -> bool {
        let names = &mut self.metric_names;
        if names.contains(metric) {
            return true;
        }
        if !is_valid_name(metric, MAX_METRIC_NAME_BYTES) || names.len() >= MAX_METRIC_NAMES {
            return false;
        }
        names.insert(metric.to_owned());
        true
    }
}

fn parse(line: &[u8]) -> Result<Message> {
    let items = memchr::memchr3_iter(b',', b'[', b'{', line).count();
    ensure!(items <= MAX_ITEMS, "a worker's message has over {MAX_ITEMS} items");
    serde_json::from_slice(line).map_err(|error| {
        anyhow!("a worker sent an invalid message ({})", one_line(&error.to_string(), 300))
    })
}

fn is_valid_name(name: &str, max_bytes: usize) -> bool {
    name.len() <= max_bytes && !name.contains(is_control)
}

#[cfg(test)]
mod tests {
    use schedhost_core::{Round, Timestamp, Work};
    use schedhost_test_support::fuzz::{self, assert_sanitized};

    use super::*;

    const SAMPLE: &str = r#"{"type": "ready", "protocol": 1, "frozen": {"a.w": "9f"}, "frozen_bytes": 8, "buffers": ["b"]}
{"type": "shared"}
{"type": "astray", "update": 1}
{"type": "trained", "round": 1, "samples": 64, "steps": 2, "seconds": 0.5, "metrics": {"loss": 0.25}}
{"type": "trained", "round": 2, "samples": 32, "steps": 1, "seconds": 1.5, "metrics": {"loss": -3}}
{"type": "report", "metrics": {"accuracy": 1, "progress": 0.5}}
{"type": "withdraw", "names": ["accuracy"]}
{"type": "left", "work": null}
{"type": "exiting", "work": null, "crc32": 7, "metrics": ["accuracy"]}
"#;

    fn read(bytes: &[u8], piece: usize) -> Result<Vec<Message>, String> {
        let mut reader = Reader::default();
        let mut messages = Vec::new();
        for piece in bytes.chunks(piece) {
            let take = |message| {
                messages.push(message);
                Ok(())
            };
            reader.feed(piece, take).map_err(|error| error.to_string())?;
        }
        Ok(messages)
    }

    #[test]
    fn fuzz_worker_messages() {
        fuzz::run(5000, &[SAMPLE], |bytes| {
            let outcome = read(bytes, usize::MAX);
            assert_eq!(outcome, read(bytes, 61), "however it arrives");
            let Ok(messages) = outcome.inspect_err(|error| assert_sanitized(error, 400)) else {
                return false;
            };
            assert!(
                messages.iter().filter(|message| matches!(message, Message::Ready { .. })).count()
                    <= 1
            );
            let work = messages.into_iter().filter_map(|message| match message {
                Message::Trained(Summary { samples, steps, seconds, metrics, .. }) => {
                    Some(Work { samples, steps, seconds, metrics, ..Work::default() })
                }
                Message::Report { metrics, .. } => {
                    Some(Work { samples: 1, metrics, ..Work::default() })
                }
                _ => None,
            });
            let started = Timestamp(0);
            let ended = Timestamp(0);
            let round = Round { number: 1, started, ended, work: (0..).zip(work).collect() };
            for (name, mean) in round.metrics() {
                assert_sanitized(&name, MAX_METRIC_NAME_BYTES);
                assert!(mean.is_finite(), "the store could not read it back");
            }
            true
        });
    }

    #[test]
    fn a_workers_first_process_has_the_last_word_on_a_metric() {
        let text = r#"{"type": "report", "metrics": {"a": 1}}
{"type": "report", "metrics": {"a": 2, "b": 3}, "is_secondary": true}
"#;
        let expected = Message::Report { metrics: [("b".into(), 3.0)].into(), is_secondary: true };
        assert_eq!(read(text.as_bytes(), 1 << 20).unwrap()[1], expected);
    }

    #[test]
    fn a_message_with_too_many_items_is_not_parsed() {
        let line = format!("{{\"type\": \"shared\", \"x\": [{}0]}}\n", "[0],".repeat(MAX_ITEMS));
        assert!(read(line.as_bytes(), 1 << 20).unwrap_err().contains("over 500000 items"));
    }
}
