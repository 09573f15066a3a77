//! Keeps one machine connected, and runs commands on whichever connection is current.

mod download_writer;

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io::{Seek, SeekFrom},
    path::Path,
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

use download_writer::download_to_file;
use schedhost_core::{Capacity, Contact};
use schedhost_ssh::Question;
use tokio::{
    sync::{Mutex, Notify, OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock, watch},
    time::{sleep, timeout},
};

use crate::{
    Access, Error, LeaseTerms, Login, MachineSpec,
    direct::DirectReader,
    error::TryError,
    lease::Renewer,
    monitor::Monitor,
    probe::{self, Facts},
    quote::sh,
    retirement::Retirement,
    session::{Lane, Session},
    transport::Transport,
};

const FIRST_RETRY: Duration = Duration::from_millis(250);
const COUNT_TIMEOUT: Duration = Duration::from_secs(5);
const SLOWEST_RETRY: Duration = Duration::from_secs(15);
/// The pause after a refused login. It is long because servers ban clients that keep failing.
const REFUSED_RETRY: Duration = Duration::from_secs(300);
const TIDY_INTERVAL: Duration = Duration::from_secs(6 * 3600);
const GPU_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// An event that a machine reports to its owner.
#[derive(Debug)]
pub enum MachineEvent {
    Up(Capacity),
    Down {
        why: String,
        question: Option<Question>,
    },
    DevicesInUse(BTreeMap<u32, String>),
    /// The lease was renewed. On each connection, the first renewal comes before `Up`.
    Contact(Contact),
}

pub struct Machine {
    name: String,
    /// Distinguishes this state folder's files and processes from those of other state folders.
    pub(crate) owner_id: String,
    settings: watch::Sender<(MachineSpec, Login)>,
    lease: watch::Sender<Option<LeaseTerms>>,
    current: watch::Sender<Option<(Arc<Session>, Arc<Facts>)>>,
    retry_now: Notify,
    lease_renewed: Notify,
    on_event: Box<dyn Fn(MachineEvent) + Send + Sync>,
    pub(crate) monitor: Monitor,
    locks: Mutex<HashMap<String, Weak<RwLock<()>>>>,
    pub(crate) retirement: Retirement,
    /// Counts the members that have been stopped.
    pub(crate) stops: AtomicU32,
    pub(crate) port_cursor: AtomicU32,
}

impl Machine {
    /// Creates the machine. Nothing connects until [`maintain`](Self::maintain) runs.
    pub fn new(
        name: &str,
        installation: &str,
        spec: MachineSpec,
        on_event: impl Fn(MachineEvent) + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: name.to_owned(),
            owner_id: blake3::hash(format!("{installation}/{name}").as_bytes()).to_hex()[..12]
                .to_owned(),
            lease: watch::Sender::new(spec.lease),
            settings: watch::Sender::new((spec, Login::default())),
            current: watch::Sender::new(None),
            retry_now: Notify::new(),
            lease_renewed: Notify::new(),
            on_event: Box::new(on_event),
            monitor: Monitor::default(),
            locks: Mutex::default(),
            retirement: Retirement::default(),
            stops: AtomicU32::new(0),
            port_cursor: AtomicU32::new(fastrand::u32(..)),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn spec(&self) -> MachineSpec {
        self.settings.borrow().0.clone()
    }

    /// Replaces the settings, and reconnects if more of the spec than its lease has changed.
    pub fn configure(&self, spec: MachineSpec, login: Login) {
        let lease = spec.lease;
        self.lease.send_if_modified(|known| std::mem::replace(known, lease) != lease);
        self.settings.send_if_modified(|settings| {
            let (old, _) = std::mem::replace(settings, (spec, login));
            MachineSpec { lease, ..old } != settings.0
        });
    }

    /// Renews a rental's lease now to count its traffic, since the machine may be destroyed before
    /// the next regular renewal.
    pub async fn count_traffic(&self) {
        if self.lease.borrow().is_some() {
            let renewed = self.lease_renewed.notified();
            self.lease.send_modify(|_| ());
            timeout(COUNT_TIMEOUT, renewed).await.ok();
        }
    }

    /// Cuts short the wait before the next try to connect.
    pub fn retry_now(&self) {
        self.retry_now.notify_one();
    }

    /// Tries to connect now, and returns once the machine is connected and has reported `Up`.
    pub async fn reconnect(&self) {
        self.retry_now();
        self.connection().await;
    }

    /// Keeps the machine connected and monitored until the future is dropped.
    pub async fn maintain(&self) {
        let mut settings = self.settings.subscribe();
        let mut pause = FIRST_RETRY;
        loop {
            let (spec, login) = settings.borrow_and_update().clone();
            let began = Instant::now();
            let serve = async {
                let (why, question, refused) = match Transport::open(&spec.access, &login).await {
                    Ok(transport) => {
                        (self.serve(Arc::new(Session::new(transport)), &spec).await, None, false)
                    }
                    Err(error) => {
                        // A rented machine refuses logins until its provider has set it up.
                        let is_rented = matches!(spec.access, Access::Rented(_));
                        let refused = !error.is_transient() && !is_rented;
                        (error.to_string(), error.question().cloned(), refused)
                    }
                };
                self.disconnect();
                (self.on_event)(MachineEvent::Down { why, question });
                // The watchdog must not mistake a short loss of connection for the host's absence.
                let slowest = self.lease.borrow().map_or(SLOWEST_RETRY, |lease| lease.every);
                pause = if began.elapsed() > SLOWEST_RETRY {
                    FIRST_RETRY
                } else {
                    (pause * 2).min(slowest.clamp(FIRST_RETRY, SLOWEST_RETRY))
                };
                timeout(if refused { REFUSED_RETRY } else { pause }, self.retry_now.notified())
                    .await
                    .ok();
            };
            tokio::select! {
                () = serve => {}
                _ = settings.changed() => self.disconnect(),
            }
        }
    }

    fn disconnect(&self) {
        if let Some((session, _)) = self.current.send_replace(None) {
            session.mark_broken("disconnected");
        }
    }

    /// Uses a connection until it is lost, and returns the reason for the loss.
    async fn serve(&self, session: Arc<Session>, spec: &MachineSpec) -> String {
        let watch = async {
            let facts = Arc::new(probe::probe(&session, spec, &self.owner_id).await?);
            let tidy = sh!("workdir={} kit={}\n", facts.workdir, facts.kit)
                + include_str!("../sh/tidy.sh");
            session.run(Lane::Quick, &tidy).await.ok();
            self.check_devices_with(&session, &facts).await;
            (self.on_event)(MachineEvent::Up(facts.capacity.clone()));
            self.current.send_replace(Some((session.clone(), facts.clone())));
            let clean = async {
                loop {
                    session.run(Lane::Slow, &sh!("remove {}/trash/*", facts.workdir)).await.ok();
                    sleep(TIDY_INTERVAL).await;
                    session.run(Lane::Quick, &tidy).await.ok();
                }
            };
            let check_devices = async {
                loop {
                    sleep(GPU_CHECK_INTERVAL).await;
                    self.check_devices_with(&session, &facts).await;
                }
            };
            let wake_fifo = facts.wake_fifo();
            tokio::select! {
                error = self.monitor.run(&session, &wake_fifo) => Err(error),
                why = session.broken() => Ok(why),
                never = clean => never,
                never = check_devices, if !facts.uuids.is_empty() => never,
            }
        };
        let on_renewal = |event| {
            (self.on_event)(event);
            self.lease_renewed.notify_waiters();
        };
        let mut renewer = Renewer::new(&session, self.lease.subscribe(), &on_renewal);
        let renew_and_watch = async {
            renewer.renew().await?;
            tokio::select! {
                error = renewer.run() => Err(error),
                outcome = watch => outcome,
            }
        };
        match renew_and_watch.await {
            Ok(why) | Err(TryError::Link(why)) => why,
            Err(TryError::Failed(error)) => format!("cannot work in {}: {error}", spec.workdir),
        }
    }

    /// Checks now who uses the GPUs, if the machine is connected.
    pub async fn check_devices(&self) {
        let current = self.current.borrow().clone();
        if let Some((session, facts)) = current {
            self.check_devices_with(&session, &facts).await;
        }
    }

    async fn check_devices_with(&self, session: &Session, facts: &Facts) {
        let stops = self.stops.load(Ordering::SeqCst);
        // A member that was stopped during the check would look like somebody else's process.
        if !facts.uuids.is_empty()
            && let Ok(users) = probe::gpu_users(session, facts, &self.spec()).await
            && stops == self.stops.load(Ordering::SeqCst)
        {
            (self.on_event)(MachineEvent::DevicesInUse(users));
        }
    }

    /// Waits for a connection.
    pub(crate) async fn connection(&self) -> (Arc<Session>, Arc<Facts>) {
        let mut current = self.current.subscribe();
        loop {
            let usable =
                current.borrow_and_update().clone().filter(|(session, _)| !session.is_broken());
            if let Some(connection) = usable {
                return connection;
            }
            current.changed().await.ok();
        }
    }

    pub(crate) async fn facts(&self) -> Arc<Facts> {
        self.connection().await.1
    }

    /// Repeats `step` on each new connection until it ends without losing the connection.
    pub(crate) async fn retry_on_reconnect<T, F>(
        &self,
        step: impl Fn(Arc<Session>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, TryError>>,
    {
        loop {
            match step(self.connection().await.0).await {
                Ok(value) => return Ok(value),
                Err(TryError::Failed(error)) => return Err(error),
                Err(TryError::Link(why)) => {
                    tracing::debug!(machine = self.name, "will try again: {why}")
                }
            }
        }
    }

    pub(crate) async fn run(&self, lane: Lane, script: &str) -> Result<String, Error> {
        let output = self
            .retry_on_reconnect(|session| async move { session.run(lane, script).await })
            .await?;
        Ok(String::from_utf8_lossy(&output).into_owned())
    }

    pub(crate) async fn feed_bytes(&self, script: &str, bytes: &[u8]) -> Result<(), Error> {
        self.retry_on_reconnect(|session| async move {
            session.feed(script, bytes, bytes.len() as u64).await
        })
        .await
    }

    /// Feeds a script `length` bytes of a file, from `offset`. The script is made for each try.
    pub(crate) async fn feed_file(
        &self,
        script: &(impl Fn() -> String + Sync),
        path: &Path,
        offset: u64,
        length: u64,
    ) -> Result<(), Error> {
        self.retry_on_reconnect(|session| async move {
            let mut file = File::open(path).map_err(Error::at(path))?;
            file.seek(SeekFrom::Start(offset)).map_err(Error::at(path))?;
            session.feed(&script(), DirectReader(&file), length).await
        })
        .await
    }

    /// Replaces the file `remote` atomically.
    pub(crate) async fn upload(&self, path: &Path, remote: &str) -> Result<(), Error> {
        let length = tokio::fs::metadata(path).await.map_err(Error::at(path))?.len();
        self.feed_file(&|| sh!("save {} {}", remote, length), path, 0, length).await
    }

    /// Writes a script's output, up to `limit` bytes, to a file.
    pub(crate) async fn download(
        &self,
        script: &str,
        path: &Path,
        limit: u64,
    ) -> Result<(), Error> {
        self.retry_on_reconnect(|session| async move {
            download_to_file(&session, script, path, limit).await
        })
        .await
    }

    /// Takes an exclusive lock, which keeps this host's other members from what `key` names.
    pub(crate) async fn lock(&self, key: &str) -> OwnedRwLockWriteGuard<()> {
        self.lock_for(key).await.write_owned().await
    }

    /// Takes the same lock as [`lock`](Self::lock) in shared mode, for reading.
    pub(crate) async fn lock_shared(&self, key: &str) -> OwnedRwLockReadGuard<()> {
        self.lock_for(key).await.read_owned().await
    }

    async fn lock_for(&self, key: &str) -> Arc<RwLock<()>> {
        let mut locks = self.locks.lock().await;
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(key).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(key.to_owned(), Arc::downgrade(&lock));
        lock
    }
}
