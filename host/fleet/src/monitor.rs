//! Keeps the latest status of each watched process. The agent sends a status whenever it changes.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use schedhost_protocol::{
    Notice,
    process::{ProcessStatus, RefreshWatches, Statuses},
};
use tokio::{sync::watch, time::sleep};

use crate::{
    Error,
    error::TryError,
    session::Session,
    subscriptions::{Subject, Subscriptions},
};

/// A busy agent is asked this often whether it still responds, since silence does not show that.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30);

/// A process, as last seen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Status {
    /// The mark of the member that claimed the process, or `None` if it was never started.
    pub(crate) mark: Option<u64>,
    /// Whether the logs may still grow.
    pub alive: bool,
    pub code: Option<i32>,
    /// When the process ended. This is an estimate, and never too early.
    pub ended: Option<Instant>,
    /// Whether the member has reached its time limit, by the machine's clock.
    pub has_timed_out: bool,
    /// Whether the process failed just after the kernel had killed something for lack of memory.
    pub follows_memory_kill: bool,
    /// Whether part of the logs could not be written.
    pub has_gap: bool,
    pub stdout: u64,
    pub stderr: u64,
    pub messages: u64,
    /// The size of the file to which the process may append metrics.
    pub metrics_file: u64,
}

impl Status {
    /// Converts a status that has just arrived, and was read at this `uptime` of the machine.
    fn new(status: ProcessStatus, uptime: Duration) -> Self {
        let ProcessStatus { mark, alive, code, ended, has_timed_out, has_gap, .. } = status;
        let ProcessStatus { stdout, stderr, messages, metrics_file, .. } = status;
        let now = Instant::now();
        let age = ended.map(|ended| uptime.saturating_sub(ended)).unwrap_or_default();
        let ended = code.map(|_| now.checked_sub(age).unwrap_or(now));
        Self {
            mark,
            alive,
            code,
            ended,
            has_timed_out,
            follows_memory_kill: status.follows_memory_kill,
            has_gap,
            stdout,
            stderr,
            messages,
            metrics_file,
        }
    }

    /// Converts a reply that must describe `count` processes.
    pub(crate) fn all(
        Statuses { statuses, uptime }: Statuses,
        count: usize,
    ) -> Result<Vec<Self>, Error> {
        if statuses.len() != count {
            return Err(Error::invalid_reply("it described other processes than were asked for"));
        }
        Ok(statuses.into_iter().map(|status| Self::new(status, uptime)).collect())
    }

    pub fn was_started(&self) -> bool {
        self.mark.is_some()
    }

    pub fn has_ended(&self) -> bool {
        self.code.is_some() || !self.alive
    }
}

/// A subscription to one process's status.
pub struct Watch {
    statuses: watch::Receiver<Option<Status>>,
    _subscription: Arc<Subscription>,
}

impl Watch {
    /// Waits for a status for which `condition` holds, beginning with the current one.
    pub async fn until(&mut self, mut condition: impl FnMut(&Status) -> bool) -> Status {
        let found = self.statuses.wait_for(|status| status.as_ref().is_some_and(&mut condition));
        let status = found.await.ok().and_then(|status| *status);
        status.expect("the subscription keeps the sender, and the condition needs a status")
    }
}

#[derive(Clone, Default)]
pub(crate) struct Monitor(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    by_folder: HashMap<String, Weak<Subscription>>,
    processes: Subscriptions<WatchedProcess>,
}

struct WatchedProcess {
    folder: String,
    statuses: watch::Sender<Option<Status>>,
}

impl Subject for WatchedProcess {
    fn start_notice(&self, id: u64) -> Notice {
        Notice::Watch { id, folder: (&self.folder).into() }
    }

    fn stop_notice(id: u64) -> Notice {
        Notice::Unwatch { id }
    }
}

/// The one subscription that all watches of a process share.
struct Subscription {
    id: u64,
    statuses: watch::Receiver<Option<Status>>,
    monitor: Monitor,
}

impl Monitor {
    /// Subscribes to a process. Its status reflects every request that has had its reply.
    pub fn watch(&self, folder: &str) -> Watch {
        let mut state = self.0.lock();
        let known = state.by_folder.get(folder).and_then(Weak::upgrade);
        let subscription = known.unwrap_or_else(|| {
            let (sender, statuses) = watch::channel(None);
            let id =
                state.processes.add(WatchedProcess { folder: folder.into(), statuses: sender });
            let subscription = Arc::new(Subscription { id, statuses, monitor: self.clone() });
            state.by_folder.insert(folder.to_owned(), Arc::downgrade(&subscription));
            subscription
        });
        Watch { statuses: subscription.statuses.clone(), _subscription: subscription }
    }

    /// Has the agent of a new session report on all watched processes.
    pub fn attach(&self, session: &Arc<Session>) {
        self.0.lock().processes.attach(session);
    }

    /// Returns once the agent has stopped responding.
    pub async fn check_heartbeat(&self, session: &Session) -> Result<Infallible, TryError> {
        loop {
            sleep(HEARTBEAT_INTERVAL).await;
            if session.has_calls() || !self.0.lock().processes.is_empty() {
                session.call(RefreshWatches).await?;
            }
        }
    }

    pub fn update(&self, id: u64, status: ProcessStatus, uptime: Duration) {
        let status = Status::new(status, uptime);
        let mut state = self.0.lock();
        let Some(process) = state.processes.get_mut(id) else { return };
        process.statuses.send_if_modified(|known| {
            // The first estimate of the end is kept, so that a new estimate is no change.
            let ended = status.ended.and(known.and_then(|known| known.ended)).or(status.ended);
            known.replace(Status { ended, ..status }) != *known
        });
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut state = self.monitor.0.lock();
        let Some(WatchedProcess { folder, .. }) = state.processes.remove(self.id) else { return };
        // A new subscription may have taken the folder's entry meanwhile.
        if state.by_folder.get(&folder).is_some_and(|entry| entry.strong_count() == 0) {
            state.by_folder.remove(&folder);
        }
    }
}
