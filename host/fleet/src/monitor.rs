//! Monitors processes. One poll reports on all of a machine's processes, and they can ask for a
//! poll at once by writing to the wake FIFO. That is only a hint, so a missed write loses nothing.

use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use futures::FutureExt;
use itertools::Itertools;
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

use crate::{
    Error,
    error::TryError,
    quote::{command_line, sh},
    session::{Lane, Session},
};

/// The pause between polls is a share of the time since anything changed, within these bounds.
const BUSY_PAUSE: Duration = Duration::from_millis(200);
const QUIET_PAUSE: Duration = Duration::from_secs(3);
const QUIET_TIME_DIVISOR: u32 = 3;
/// How long a new watch delays its first poll. A short job has written to the wake FIFO by then,
/// and so needs only one poll.
const FIRST_POLL_DELAY: Duration = Duration::from_millis(5);
/// The resolution of `/proc/uptime`.
const UPTIME_TICK: Duration = Duration::from_millis(10);

/// A process, as last seen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Status {
    /// The mark of the member that claimed the process, or `None` if it was never started.
    pub(crate) mark: Option<u64>,
    /// Whether the process's supervisor runs, which it does until the logs are complete.
    pub alive: bool,
    pub code: Option<i32>,
    /// When the process ended. This is an estimate, and never too early.
    pub ended: Option<Instant>,
    /// Whether part of the logs could not be written.
    pub has_gap: bool,
    pub stdout: u64,
    pub stderr: u64,
    pub messages: u64,
    /// The size of the file to which the process may append metrics.
    pub metrics_file: u64,
}

impl Status {
    pub fn was_started(&self) -> bool {
        self.mark.is_some()
    }

    pub fn has_ended(&self) -> bool {
        self.code.is_some() || !self.alive
    }
}

/// A subscription to one process's status.
pub struct Watch(watch::Receiver<Option<Status>>);

impl Watch {
    /// Waits for a status for which `condition` holds, beginning with the current one.
    pub async fn until(&mut self, mut condition: impl FnMut(&Status) -> bool) -> Status {
        let found = self.0.wait_for(|status| status.as_ref().is_some_and(&mut condition)).await;
        match found.ok().and_then(|status| *status) {
            Some(status) => status,
            // The machine was dropped, which happens only during shutdown.
            None => std::future::pending().await,
        }
    }
}

#[derive(Default)]
pub(crate) struct Monitor {
    watched: Mutex<Vec<(String, watch::Sender<Option<Status>>)>>,
    wake_up: Notify,
    new_watch: Notify,
}

impl Monitor {
    /// Subscribes to a process. The first status comes from a poll that begins after this call.
    pub fn watch(&self, folder: &str) -> Watch {
        let (sender, receiver) = watch::channel(None);
        self.watched
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push((folder.to_owned(), sender));
        self.new_watch.notify_one();
        Watch(receiver)
    }

    /// Listens to the wake FIFO and polls, for as long as the session lasts.
    pub async fn run(&self, session: &Session, wake_fifo: &str) -> TryError {
        // The FIFO is created anew, or the reader of a half-dead connection would take our
        // wake-ups. The reader must end with the connection, which only a read of stdin notices.
        let script = sh!(
            r#"fifo={}; rm -f "$fifo"; mkfifo "$fifo"; exec 4<>"$fifo"; echo
            cat <&4 & read -r _; kill $!; wait; exit"#,
            wake_fifo
        );
        let listen = async {
            match session.new_shell().await {
                Ok(shell) => {
                    shell
                        .listen(&script, Lane::Quick.stall_timeout(), || self.wake_up.notify_one())
                        .await
                }
                Err(error) => error,
            }
        };
        let poll = async {
            let mut last_change = Instant::now();
            let mut failures = 0;
            loop {
                match self.poll(session).await {
                    Ok(has_changed) => {
                        if has_changed {
                            last_change = Instant::now();
                        }
                        failures = 0;
                    }
                    // A folder may be removed during a poll, but not during every poll.
                    Err(TryError::Failed(_)) if failures < 10 => {
                        last_change = Instant::now();
                        failures += 1;
                    }
                    Err(error) => return error,
                }
                let pause =
                    (last_change.elapsed() / QUIET_TIME_DIVISOR).clamp(BUSY_PAUSE, QUIET_PAUSE);
                tokio::select! {
                    () = self.wake_up.notified() => {}
                    () = self.new_watch.notified().then(|()| sleep(FIRST_POLL_DELAY)) => {}
                    () = sleep(pause) => {}
                }
            }
        };
        tokio::select! {
            error = listen => error,
            error = poll => error,
        }
    }

    /// Polls all watched processes, and returns whether any status changed.
    async fn poll(&self, session: &Session) -> Result<bool, TryError> {
        // This poll serves every watch so far.
        self.new_watch.notified().now_or_never();
        let watched = {
            let mut watched = self.watched.lock().unwrap_or_else(PoisonError::into_inner);
            watched.retain(|(_, sender)| !sender.is_closed());
            watched.clone().into_iter().into_group_map().into_iter().collect_vec()
        };
        if watched.is_empty() {
            return Ok(false);
        }
        let output = session.run(Lane::Quick, &script(watched.iter().map(|(at, _)| at))).await?;
        let statuses =
            parse(&String::from_utf8_lossy(&output), watched.len()).ok_or_else(|| {
                TryError::from(Error::invalid_reply("a status poll got an invalid reply"))
            })?;
        let mut changed = false;
        for ((_, senders), status) in watched.iter().zip(statuses) {
            for sender in senders {
                changed |= sender.send_if_modified(|known| {
                    // The first estimate of the end is kept, or every poll would show a change.
                    let ended = known.and_then(|known| known.ended).or(status.ended);
                    let previous = known.replace(Status { ended, ..status });
                    previous != *known
                });
            }
        }
        Ok(changed)
    }
}

/// Returns the call of `poll` in `sh/library.sh`.
pub(crate) fn script(folders: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    format!("poll {}", command_line(folders))
}

/// Parses the output of a poll of `count` processes that has just finished.
pub(crate) fn parse(output: &str, count: usize) -> Option<Vec<Status>> {
    let mut lines = output.lines();
    let now = Instant::now();
    let uptime = lines.next()?.parse::<f64>().ok();
    let states = lines.by_ref().take(count).collect_vec();
    let sizes = lines.map(|line| line.trim().parse().ok()).collect::<Option<Vec<u64>>>()?;
    let sizes = if sizes.is_empty() { vec![0; 4 * count] } else { sizes };
    let status = |(state, (stdout, stderr, messages, metrics_file)): (&str, _)| {
        let (mark, alive, code, ended, gap) = state.split_whitespace().next_tuple()?;
        let code = code.parse().ok();
        let age = uptime.zip(ended.parse::<f64>().ok()).map(|(uptime, ended)| uptime - ended);
        let age = age.and_then(|age| Duration::try_from_secs_f64(age).ok()).unwrap_or_default();
        let ended = code.map(|_| now.checked_sub(age.saturating_sub(UPTIME_TICK)).unwrap_or(now));
        Some(Status {
            mark: mark.parse().ok(),
            alive: alive == "1",
            code,
            ended,
            has_gap: gap == "1",
            stdout,
            stderr,
            messages,
            metrics_file,
        })
    };
    let statuses = states.into_iter().zip(sizes.into_iter().tuples()).map(status);
    statuses.collect::<Option<Vec<_>>>().filter(|statuses| statuses.len() == count)
}

#[cfg(test)]
mod tests {
    #[test]
    fn fuzz_polls() {
        let sample =
            "812.25\n2251799813685248 1 - - 0\n7 0 137 811.5 1\n5\n0\n0\n0\n90\n12\n300\n0\n";
        schedhost_test_support::fuzz::run(3000, &[sample], |output| {
            let Some(statuses) = super::parse(&String::from_utf8_lossy(output), 2) else {
                return false;
            };
            assert_eq!(statuses.len(), 2);
            assert!(statuses.iter().all(|status| status.ended <= Some(super::Instant::now())));
            true
        });
    }
}
