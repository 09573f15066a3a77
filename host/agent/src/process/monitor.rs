//! Tells the host when a watched process changes.
//!
//! Supervisors and workers write to the wake FIFO after each change. That is only a hint: a slow
//! check finds what nobody announces, such as a metrics file or the death of a supervisor.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::{self, File},
    io::Read,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{Arc, Condvar, Mutex, OnceLock, PoisonError},
    thread,
    time::{Duration, Instant},
};

use schedhost_protocol::{
    Event, RawPath,
    process::{ProcessStatus, Statuses},
};

use super::{record, table};
use crate::failure::{Context, Result, lock};

/// The pause between checks is a share of the time since anything changed, within these bounds.
const BUSY_PAUSE: Duration = Duration::from_millis(200);
const QUIET_PAUSE: Duration = Duration::from_secs(2);
const QUIET_TIME_DIVISOR: u32 = 3;

pub struct Monitor {
    send: Box<dyn Fn(Event) + Send + Sync>,
    /// A status is read and sent under this lock, so that the host gets the statuses in order.
    state: Mutex<State>,
    first_watch_added: Condvar,
    wake_fifo: OnceLock<PathBuf>,
}

struct State {
    watches: BTreeMap<u64, Watch>,
    last_change: Instant,
}

struct Watch {
    folder: PathBuf,
    last_sent: Option<ProcessStatus>,
}

impl Monitor {
    pub fn new(send: Box<dyn Fn(Event) + Send + Sync>) -> Arc<Self> {
        let state = Mutex::new(State { watches: BTreeMap::new(), last_change: Instant::now() });
        Arc::new(Self {
            send,
            state,
            first_watch_added: Condvar::new(),
            wake_fifo: OnceLock::new(),
        })
    }

    pub fn start(self: &Arc<Self>, wake_fifo: &Path) -> Result {
        if self.wake_fifo.set(wake_fifo.to_owned()).is_err() {
            return Ok(());
        }
        let monitor = self.clone();
        thread::Builder::new()
            .spawn(move || monitor.keep_checking())
            .cannot("start", "a thread")?;
        // On a file system without FIFOs, the checks have to do.
        if let Some(fifo) = create_fifo(wake_fifo) {
            let monitor = self.clone();
            thread::Builder::new()
                .spawn(move || monitor.listen(fifo))
                .cannot("start", "a thread")?;
        }
        Ok(())
    }

    pub fn wake_fifo(&self) -> PathBuf {
        self.wake_fifo.get().cloned().unwrap_or_default()
    }

    pub fn watch(&self, id: u64, folder: PathBuf) {
        let mut state = lock(&self.state);
        if state.watches.is_empty() {
            self.first_watch_added.notify_one();
        }
        let mut watch = Watch { folder, last_sent: None };
        self.update(id, &mut watch, None);
        state.watches.insert(id, watch);
        state.last_change = Instant::now();
    }

    pub fn unwatch(&self, id: u64) {
        lock(&self.state).watches.remove(&id);
    }

    /// Reads the statuses of these processes, and sends their watches any change.
    pub fn read(&self, folders: &[RawPath]) -> Statuses {
        let mut state = lock(&self.state);
        let statuses: Vec<_> = folders.iter().map(|folder| record::read_status(folder)).collect();
        for (&id, watch) in &mut state.watches {
            if let Some(index) = folders.iter().position(|folder| folder.0 == watch.folder) {
                self.update(id, watch, Some(statuses[index]));
            }
        }
        Statuses { statuses, uptime: table::uptime() }
    }

    pub fn refresh(&self, folder: &Path) {
        self.refresh_where(|watched| watched.as_os_str() == folder.as_os_str());
    }

    pub fn refresh_all(&self) {
        self.refresh_where(|_| true);
    }

    fn refresh_where(&self, is_wanted: impl Fn(&Path) -> bool) {
        let State { watches, last_change } = &mut *lock(&self.state);
        for (&id, watch) in watches.iter_mut().filter(|(_, watch)| is_wanted(&watch.folder)) {
            if self.update(id, watch, None) {
                *last_change = Instant::now();
            }
        }
    }

    /// Sends a process's status if it has changed, and returns whether it had.
    fn update(&self, id: u64, watch: &mut Watch, known: Option<ProcessStatus>) -> bool {
        let status = known.unwrap_or_else(|| record::read_status(&watch.folder));
        let has_changed = watch.last_sent.replace(status) != Some(status);
        if has_changed {
            (self.send)(Event::Status { watch: id, status, uptime: table::uptime() });
        }
        has_changed
    }

    /// Each line names a process's folder. An empty or torn one stands for all of them.
    fn listen(&self, mut fifo: File) {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(count @ 1..) = fifo.read(&mut buffer) {
            let text = &buffer[..count];
            let lines = text.strip_suffix(b"\n").unwrap_or_default().split(|&byte| byte == b'\n');
            let folders: Vec<_> = lines.map(OsStr::from_bytes).collect();
            let is_for_all = folders.iter().any(|folder| !folder.as_bytes().starts_with(b"/"));
            self.refresh_where(|folder| is_for_all || folders.contains(&folder.as_os_str()));
        }
    }

    fn keep_checking(&self) {
        loop {
            let state =
                self.first_watch_added.wait_while(lock(&self.state), |it| it.watches.is_empty());
            let quiet_time = state.unwrap_or_else(PoisonError::into_inner).last_change.elapsed();
            thread::sleep((quiet_time / QUIET_TIME_DIVISOR).clamp(BUSY_PAUSE, QUIET_PAUSE));
            self.refresh_all();
        }
    }
}

/// Creates the FIFO anew, or the agent of a half-dead connection would take the wake-ups.
fn create_fifo(path: &Path) -> Option<File> {
    fs::remove_file(path).ok();
    #[cfg(target_os = "linux")]
    rustix::fs::mkfifoat(rustix::fs::CWD, path, 0o666.into()).ok()?;
    #[cfg(not(target_os = "linux"))]
    std::process::Command::new("/usr/bin/mkfifo").arg(path).status().ok()?;
    // It is opened for writing too, so that it never reaches its end.
    File::options().read(true).write(true).open(path).ok()
}
