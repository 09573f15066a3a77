//! Keeps one machine connected, and holds what its members share.

pub(crate) mod deliveries;
mod gpu_claims;
mod housekeeping;
mod locks;
mod ports;
mod retirement;

use std::{
    collections::BTreeMap,
    convert::Infallible,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use deliveries::Deliveries;
use gpu_claims::GpuClaims;
use locks::Locks;
use ports::PortAllocator;
use retirement::Retirement;
use schedhost_core::{Capacity, Contact, Hardware};
use schedhost_protocol::{Event, gpu_claims::WatchGpuClaims, machine::CheckGpus};
use schedhost_ssh::Question;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use crate::{
    Error, Login, MachineSpec, Watch, bootstrap,
    error::TryError,
    lease::Lease,
    link::{Connection, Link},
    monitor::Monitor,
    probe::{self, gpu_users::GpuUsers, hardware},
    session::Session,
    transport::{Capabilities, Transport},
    usage::{LiveUsage, Samplings},
};

const FIRST_RETRY: Duration = Duration::from_millis(250);
const SLOWEST_RETRY: Duration = Duration::from_secs(15);
/// The pause after a refused login. It is long because servers ban clients that keep failing.
const REFUSED_RETRY: Duration = Duration::from_secs(300);
/// A machine counts as down once this many of its agents in a row have ended soon after starting.
const MAX_AGENT_RESTARTS: usize = 20;
const AGENT_RESTART_PAUSE: Duration = Duration::from_millis(50);
/// The shortest pause between two reports of who uses the GPUs, whatever the agent sends.
const GPU_REPORT_PAUSE: Duration = Duration::from_secs(1);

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
    owner_id: String,
    scheduler_id: String,
    settings: watch::Sender<(MachineSpec, Login)>,
    on_event: Box<dyn Fn(MachineEvent) + Send + Sync>,
    retry_now: Notify,
    link: Link,
    lease: Lease,
    monitor: Monitor,
    samplings: Samplings,
    gpu_users: GpuUsers,
    gpu_claims: GpuClaims,
    locks: Locks,
    deliveries: Deliveries,
    ports: PortAllocator,
    retirement: Retirement,
}

/// Why a connection could not be made, or has ended.
struct Disconnection {
    why: String,
    question: Option<Question>,
    /// Whether the server refused the login, and would do so again.
    is_refused: bool,
}

impl Machine {
    /// Creates the machine. Nothing connects until [`maintain`](Self::maintain) runs.
    pub fn new(
        name: &str,
        installation: &str,
        spec: MachineSpec,
        on_event: impl Fn(MachineEvent) + Send + Sync + 'static,
    ) -> Self {
        let owner_hash = blake3::hash(format!("{installation}/{name}").as_bytes());
        Self {
            name: name.to_owned(),
            owner_id: owner_hash.to_hex()[..12].to_owned(),
            scheduler_id: blake3::hash(installation.as_bytes()).to_hex()[..16].to_owned(),
            lease: Lease::new(spec.lease),
            settings: watch::Sender::new((spec, Login::default())),
            on_event: Box::new(on_event),
            retry_now: Notify::new(),
            link: Link::new(name),
            monitor: Monitor::default(),
            samplings: Samplings::default(),
            gpu_users: GpuUsers::default(),
            gpu_claims: GpuClaims::default(),
            locks: Locks::default(),
            deliveries: Deliveries::default(),
            ports: PortAllocator::new(),
            retirement: Retirement::default(),
        }
    }

    /// Tells the scheduler from that of a copied project, which has the same installation id.
    pub fn with_state_folder(self, path: &Path) -> Self {
        let hash = blake3::hash(format!("{}/{}", self.scheduler_id, path.display()).as_bytes());
        Self { scheduler_id: hash.to_hex()[..16].to_owned(), ..self }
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
        self.lease.set_terms(lease);
        self.settings.send_if_modified(|settings| {
            let (old, _) = std::mem::replace(settings, (spec, login));
            MachineSpec { lease, ..old } != settings.0
        });
    }

    /// Renews a rental's lease now to count its traffic, since the machine may be destroyed before
    /// the next regular renewal.
    pub async fn count_traffic(&self) {
        self.lease.renew_now().await;
    }

    /// Cuts short the wait before the next try to connect.
    pub fn retry_now(&self) {
        self.retry_now.notify_one();
    }

    /// Tries to connect now, and returns once the machine is connected and has reported `Up`.
    pub async fn reconnect(&self) {
        self.retry_now();
        self.link.connection().await;
    }

    /// Checks now who uses the GPUs, if the machine is connected.
    pub async fn check_devices(&self) {
        if let Some(connection) = self.link.current() {
            self.check_gpus(&connection).await;
        }
    }

    /// Waits for a connection, and reads the hardware anew instead of using the probe's facts.
    pub async fn hardware(&self) -> Hardware {
        hardware::read(&self.link).await
    }

    /// Returns what the running members on this machine use.
    pub fn usage(&self) -> Vec<LiveUsage> {
        self.samplings.list()
    }

    /// Keeps the machine connected and monitored until the future is dropped.
    pub async fn maintain(&self) {
        let mut settings = self.settings.subscribe();
        let mut pause = FIRST_RETRY;
        loop {
            let (spec, login) = settings.borrow_and_update().clone();
            let connect_and_pause = async {
                let began = Instant::now();
                let Disconnection { why, question, is_refused } = self.connect(&spec, &login).await;
                self.link.disconnect();
                self.samplings.detach();
                (self.on_event)(MachineEvent::Down { why, question });
                pause = self.next_pause(pause, began.elapsed());
                let wait = if is_refused { REFUSED_RETRY } else { pause };
                timeout(wait, self.retry_now.notified()).await.ok();
            };
            tokio::select! {
                () = connect_and_pause => {}
                _ = settings.changed() => self.link.disconnect(),
            }
        }
    }

    /// Returns the id that tells this state folder's files and processes from those of others.
    pub(crate) fn owner_id(&self) -> &str {
        &self.owner_id
    }

    /// Returns the id on this scheduler's GPU claims, which is the same for all of its machines.
    pub(crate) fn scheduler_id(&self) -> &str {
        &self.scheduler_id
    }

    pub(crate) fn gpu_claims(&self) -> &GpuClaims {
        &self.gpu_claims
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        self.settings.borrow().0.access.capabilities()
    }

    pub(crate) fn link(&self) -> &Link {
        &self.link
    }

    pub(crate) fn samplings(&self) -> &Samplings {
        &self.samplings
    }

    pub(crate) fn deliveries(&self) -> &Deliveries {
        &self.deliveries
    }

    pub(crate) fn locks(&self) -> &Locks {
        &self.locks
    }

    /// Subscribes to the status of the process that has this folder.
    pub(crate) fn watch(&self, process_folder: &str) -> Watch {
        self.monitor.watch(process_folder)
    }

    pub(crate) async fn allocate_ports(&self, count: usize) -> Result<Vec<u16>, Error> {
        self.ports.allocate(&self.link, count).await
    }

    /// Moves the folder of the member with this name among the ended ones.
    pub(crate) async fn retire(&self, folder: &str, member: &str) -> Result<(), Error> {
        self.retirement.retire(&self.link, folder, member, self.spec().keep).await
    }

    /// Returns the pause before the next try to connect, after a try that lasted `lasted`.
    fn next_pause(&self, last_pause: Duration, lasted: Duration) -> Duration {
        if lasted > SLOWEST_RETRY {
            return FIRST_RETRY;
        }
        // The watchdog must not mistake a short loss of connection for the host's absence.
        let slowest = self.lease.period().unwrap_or(SLOWEST_RETRY);
        (last_pause * 2).min(slowest.clamp(FIRST_RETRY, SLOWEST_RETRY))
    }

    /// Connects, and uses the connection until it is lost.
    async fn connect(&self, spec: &MachineSpec, login: &Login) -> Disconnection {
        let transport = match Transport::open(&spec.access, login).await {
            Ok(transport) => transport,
            Err(error) => {
                return Disconnection {
                    why: error.to_string(),
                    question: error.question().cloned(),
                    // A rented machine refuses logins until its provider has set it up.
                    is_refused: !error.is_transient() && !spec.access.is_rented(),
                };
            }
        };
        let Err(error) = self.keep_agent_running(Arc::new(transport), spec).await;
        let why = match error {
            TryError::Link(why) => why,
            TryError::Failed(error) => format!("cannot work in {}: {error}", spec.workdir),
        };
        Disconnection { why, question: None, is_refused: false }
    }

    /// Replaces each agent that dies while its connection lasts. The machine does not count as down
    /// meanwhile, or a job that is being cancelled would lose its grace period and its outputs.
    async fn keep_agent_running(
        &self,
        transport: Arc<Transport>,
        spec: &MachineSpec,
    ) -> Result<Infallible, TryError> {
        let mut has_been_up = false;
        let mut restarts = 0;
        loop {
            let began = Instant::now();
            let Err(error) = self.serve(transport.clone(), spec).await;
            let was_up = self.link.current().is_some();
            has_been_up |= was_up;
            restarts = if was_up && began.elapsed() > SLOWEST_RETRY { 1 } else { restarts + 1 };
            if !has_been_up || !error.is_closed() || restarts > MAX_AGENT_RESTARTS {
                return Err(error);
            }
            self.link.disconnect();
            sleep(AGENT_RESTART_PAUSE).await;
            if transport.is_lost() {
                return Err(error);
            }
            tracing::warn!(machine = self.name, "its agent has ended, and is started again");
        }
    }

    /// Starts the agent and works with it, until it ends or the connection fails.
    async fn serve(
        &self,
        transport: Arc<Transport>,
        spec: &MachineSpec,
    ) -> Result<Infallible, TryError> {
        let agent = bootstrap::start_agent(transport.sh().await?, spec).await?;
        let (session, outbox) = Session::new(transport);
        let session = Arc::new(session);
        let on_contact = |contact| (self.on_event)(MachineEvent::Contact(contact));
        let work = async {
            let mut renewer = self.lease.renewer(&session, &on_contact);
            renewer.renew().await?;
            tokio::select! {
                error = renewer.run() => Err(error),
                outcome = self.probe_and_watch(session.clone(), spec) => outcome,
            }
        };
        tokio::select! {
            biased;
            why = session.run(agent, outbox, |event| self.handle(event)) => Err(TryError::Link(why)),
            outcome = work => outcome,
        }
    }

    async fn probe_and_watch(
        &self,
        session: Arc<Session>,
        spec: &MachineSpec,
    ) -> Result<Infallible, TryError> {
        let facts = Arc::new(probe::probe(&session, spec, &self.owner_id).await?);
        let connection = Connection { session, facts };
        let Connection { session, facts } = &connection;
        housekeeping::move_to_trash(&connection).await;
        self.check_gpus(&connection).await;
        self.monitor.attach(session);
        self.samplings.attach(session);
        (self.on_event)(MachineEvent::Up(facts.capacity.clone()));
        self.link.connect(connection.clone());
        let report_gpu_users = async {
            let mut changes = self.gpu_users.subscribe();
            loop {
                changes.changed().await.ok();
                self.report_gpu_users(&connection);
                sleep(GPU_REPORT_PAUSE).await;
            }
        };
        let has_gpus = !facts.capacity.devices.is_empty();
        tokio::select! {
            outcome = self.monitor.check_heartbeat(session) => outcome,
            never = housekeeping::run(&connection) => Ok(never),
            never = report_gpu_users, if has_gpus => never,
            never = self.gpu_claims.keep_renewing(session), if has_gpus => Ok(never),
        }
    }

    fn handle(&self, event: Event) {
        match event {
            Event::Status { watch, status, uptime } => self.monitor.update(watch, status, uptime),
            Event::GpuProcesses(processes) => self.gpu_users.update(processes),
            Event::GpuClaims(claims) => self.gpu_users.update_claims(claims),
            Event::Sample { id, sample } => self.samplings.update(id, sample),
        }
    }

    /// Has the agent look at the GPUs. Each list arrives before its reply.
    async fn check_gpus(&self, connection: &Connection) {
        let Connection { session, facts } = connection;
        if facts.capacity.devices.is_empty() {
            return;
        }
        if !facts.uuids.is_empty() {
            session.call(CheckGpus).await.ok();
        }
        if session.call(WatchGpuClaims { scheduler_id: self.scheduler_id.clone() }).await.is_ok() {
            self.report_gpu_users(connection);
        }
    }

    fn report_gpu_users(&self, connection: &Connection) {
        let ignored = self.spec().ignored_gpu_processes;
        let report = |users| (self.on_event)(MachineEvent::DevicesInUse(users));
        self.gpu_users.report(&connection.facts, &ignored, report);
    }
}
