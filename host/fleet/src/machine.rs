//! One machine: keeping it connected, and running commands on whichever connection is current.

mod landing;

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

use landing::land;
use schedhost_core::{Capacity, Contact};
use schedhost_ssh::Question;
use tokio::{
    sync::{Mutex, Notify, OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock, watch},
    time::{sleep, timeout},
};

use crate::{
    Access, Error, LeaseTerms, Login, MachineSpec,
    direct::Direct,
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
/// After a refusal, since servers ban clients that keep failing to log in.
const REFUSED_RETRY: Duration = Duration::from_secs(300);
const TIDY: Duration = Duration::from_secs(6 * 3600);
const GPU_CHECK: Duration = Duration::from_secs(5);

/// What a machine has to tell.
#[derive(Debug)]
pub enum MachineEvent {
    Up(Capacity),
    Down {
        why: String,
        question: Option<Question>,
    },
    DevicesInUse(BTreeMap<u32, String>),
    /// Its lease was renewed. A connection's first comes before `Up`.
    Contact(Contact),
}

pub struct Machine {
    name: String,
    /// Tells this state folder's files and processes from any other's.
    pub(crate) own: String,
    settings: watch::Sender<(MachineSpec, Login)>,
    lease: watch::Sender<Option<LeaseTerms>>,
    current: watch::Sender<Option<(Arc<Session>, Arc<Facts>)>>,
    retry_now: Notify,
    lease_renewed: Notify,
    tell: Box<dyn Fn(MachineEvent) + Send + Sync>,
    pub(crate) monitor: Monitor,
    locks: Mutex<HashMap<String, Weak<RwLock<()>>>>,
    pub(crate) retirement: Retirement,
    /// Counts the members that have been stopped.
    pub(crate) stops: AtomicU32,
    pub(crate) port_cursor: AtomicU32,
}

impl Machine {
    /// Nothing connects until [`maintain`](Self::maintain) runs.
    pub fn new(
        name: &str,
        installation: &str,
        spec: MachineSpec,
        tell: impl Fn(MachineEvent) + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: name.to_owned(),
            own: blake3::hash(format!("{installation}/{name}").as_bytes()).to_hex()[..12]
                .to_owned(),
            lease: watch::Sender::new(spec.lease),
            settings: watch::Sender::new((spec, Login::default())),
            current: watch::Sender::new(None),
            retry_now: Notify::new(),
            lease_renewed: Notify::new(),
            tell: Box::new(tell),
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

    /// A changed spec takes effect through a new connection, unless only its lease changed.
    pub fn configure(&self, spec: MachineSpec, login: Login) {
        let lease = spec.lease;
        self.lease.send_if_modified(|known| std::mem::replace(known, lease) != lease);
        self.settings.send_if_modified(|settings| {
            let (old, _) = std::mem::replace(settings, (spec, login));
            MachineSpec { lease, ..old } != settings.0
        });
    }

    /// Has a rented machine's traffic counted now, since it may be destroyed before the next renewal.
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

    /// Tries it now, and returns once it is connected and has said so.
    pub async fn reconnect(&self) {
        self.retry_now();
        self.connection().await;
    }

    /// Keeps the machine connected and watched, until dropped.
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
                (self.tell)(MachineEvent::Down { why, question });
                // Its watchdog must not take a short break in the link for the host's absence.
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
            session.give_up("disconnected");
        }
    }

    /// Uses a connection until it is lost, and says how that happened.
    async fn serve(&self, session: Arc<Session>, spec: &MachineSpec) -> String {
        let watch = async {
            let facts = Arc::new(probe::probe(&session, spec, &self.own).await?);
            let tidy = sh!("workdir={} kit={}\n", facts.workdir, facts.kit)
                + include_str!("../sh/tidy.sh");
            session.run(Lane::Quick, &tidy).await.ok();
            self.check_devices_with(&session, &facts).await;
            (self.tell)(MachineEvent::Up(facts.capacity.clone()));
            self.current.send_replace(Some((session.clone(), facts.clone())));
            let clean = async {
                loop {
                    session.run(Lane::Slow, &sh!("remove {}/trash/*", facts.workdir)).await.ok();
                    sleep(TIDY).await;
                    session.run(Lane::Quick, &tidy).await.ok();
                }
            };
            let check_devices = async {
                loop {
                    sleep(GPU_CHECK).await;
                    self.check_devices_with(&session, &facts).await;
                }
            };
            let bell = facts.bell();
            tokio::select! {
                setback = self.monitor.run(&session, &bell) => Err(setback),
                why = session.broken() => Ok(why),
                never = clean => never,
                never = check_devices, if !facts.uuids.is_empty() => never,
            }
        };
        let tell_of_renewal = |news| {
            (self.tell)(news);
            self.lease_renewed.notify_waiters();
        };
        let mut renewer = Renewer::new(&session, self.lease.subscribe(), &tell_of_renewal);
        let attend = async {
            renewer.renew().await?;
            tokio::select! {
                setback = renewer.run() => Err(setback),
                outcome = watch => outcome,
            }
        };
        match attend.await {
            Ok(why) | Err(TryError::Link(why)) => why,
            Err(TryError::Failed(error)) => format!("cannot work in {}: {error}", spec.workdir),
        }
    }

    /// Looks now at who uses the GPUs, if the machine is connected.
    pub async fn check_devices(&self) {
        let current = self.current.borrow().clone();
        if let Some((session, facts)) = current {
            self.check_devices_with(&session, &facts).await;
        }
    }

    async fn check_devices_with(&self, session: &Session, facts: &Facts) {
        let stops = self.stops.load(Ordering::SeqCst);
        // A member that was stopped meanwhile would pass for somebody else's process.
        if !facts.uuids.is_empty()
            && let Ok(users) = probe::gpu_users(session, facts, &self.spec()).await
            && stops == self.stops.load(Ordering::SeqCst)
        {
            (self.tell)(MachineEvent::DevicesInUse(users));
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

    /// Repeats `step` on each new connection until one sees it through.
    pub(crate) async fn persist<T, F>(&self, step: impl Fn(Arc<Session>) -> F) -> Result<T, Error>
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
        let output = self.persist(|session| async move { session.run(lane, script).await }).await?;
        Ok(String::from_utf8_lossy(&output).into_owned())
    }

    pub(crate) async fn feed_bytes(&self, script: &str, bytes: &[u8]) -> Result<(), Error> {
        self.persist(|session| async move { session.feed(script, bytes, bytes.len() as u64).await })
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
        self.persist(|session| async move {
            let mut file = File::open(path).map_err(Error::at(path))?;
            file.seek(SeekFrom::Start(offset)).map_err(Error::at(path))?;
            session.feed(&script(), Direct(&file), length).await
        })
        .await
    }

    /// Replaces the file `remote`, whole or not at all.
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
        self.persist(|session| async move { land(&session, script, path, limit).await }).await
    }

    /// Keeps this host's other members away from something on the machine.
    pub(crate) async fn lock(&self, key: &str) -> OwnedRwLockWriteGuard<()> {
        self.lock_for(key).await.write_owned().await
    }

    /// The same for one that only reads it, as others may meanwhile.
    pub(crate) async fn share(&self, key: &str) -> OwnedRwLockReadGuard<()> {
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
