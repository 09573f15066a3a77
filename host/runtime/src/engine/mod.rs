//! The thread that owns the scheduler. Its loop follows the principle "record, then act": it takes
//! inputs, consults the policies, flushes the records, and only then starts the actions.

mod actions;
mod archiving;
mod clouds;
mod configured_machines;
mod garbage;
mod gather;
mod hints;
mod machine_registry;
mod policy;
mod policy_thread;
mod requests;
mod secrets;

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, mpsc},
    time::Duration,
};

use actions::MemberTask;
use anyhow::{Result, ensure};
use archiving::Archiving;
pub(crate) use clouds::Cloud;
use clouds::Clouds;
use machine_registry::MachineRegistry;
pub(crate) use policy::Policy;
use policy::PolicySupervisor;
use schedhost_core::{Effects, Event, EventKind, Input, JobId, Level, MemberId, Scheduler, Span};
use schedhost_fleet::MachineEvent;
use schedhost_sandbox::{AcquisitionPlugin, PlacementPlugin};
use schedhost_snapshot::BlobStore;
use schedhost_store::{Store, settings::INSTALLATION};
use secrets::SecretKeeper;
pub use secrets::current_environment;
use tokio::sync::{mpsc::UnboundedSender, oneshot, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    DaemonMode, Plugins, StateFolder, now,
    protocol::{SessionCredentials, Update},
};

/// The most waiting messages that are handled along with the first one, so that they share a flush.
const MAX_BATCH: usize = 1000;
/// How often the engine checks for the answer of a policy that is late.
const LATE_ANSWER_POLL: Duration = Duration::from_millis(20);
const MAX_IDLE_WAIT: Duration = Duration::from_secs(60);

/// A function that runs on the engine's thread between steps. The closure that it returns runs once
/// the function's effects are durable.
type Call = Box<dyn FnOnce(&mut Engine) -> Box<dyn FnOnce()> + Send>;

enum Message {
    Input(Input),
    Event(JobId, Event),
    MachineEvent(String, MachineEvent),
    Call(Call),
    Quit,
}

/// The state that the engine's tasks and the server share.
pub(crate) struct Services {
    pub state: StateFolder,
    pub store: Store,
    pub blob_store: BlobStore,
    pub plugins: Plugins,
    /// An id that distinguishes this state folder from every other.
    pub installation: String,
    /// Whether the scheduler has unfinished work, which keeps a background daemon running.
    pub busy: watch::Sender<bool>,
    /// Clean-up tasks, for which the daemon waits briefly when it shuts down.
    pub background_tasks: TaskTracker,
    /// Tasks that are delivering signals to machines.
    pub signals: TaskTracker,
    /// Tasks that work on the state folder's files. They must end before the next daemon repeats
    /// their work.
    pub file_work: TaskTracker,
    pub status_queries: crate::member::SharedStatusQueries,
    quitting: CancellationToken,
    inbox: mpsc::Sender<Message>,
}

impl Services {
    pub fn input(&self, input: Input) {
        self.send(Message::Input(input));
    }

    pub fn note(&self, job: JobId, level: Level, text: String) {
        self.send(Message::Event(job, Event { at: now(), what: EventKind::Note(level, text) }));
    }

    pub fn span(&self, span: Span) {
        self.send(Message::Event(
            span.member.job,
            Event { at: now(), what: EventKind::Span(span) },
        ));
    }

    /// Runs `call` on the engine's thread, and returns its result once its effects are durable.
    /// Returns `None` if the engine has exited.
    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.send(Message::Call(Box::new(|engine| {
            let value = call(engine);
            Box::new(|| {
                reply.send(value).ok();
            })
        })));
        answer.await.ok()
    }

    /// Starts a background task, which is cancelled if it has not finished when the engine quits.
    fn spawn_background(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.background_tasks.spawn(self.quitting.clone().run_until_cancelled_owned(work));
    }

    pub fn quit(&self) {
        self.quitting.cancel();
        self.send(Message::Quit);
    }

    /// Sends a message to the engine. The message is dropped if the engine has exited, which is
    /// safe because the next engine finds out the same things again.
    fn send(&self, message: Message) {
        self.inbox.send(message).ok();
    }
}

pub(crate) struct Engine {
    services: Arc<Services>,
    inbox: mpsc::Receiver<Message>,
    daemon_mode: DaemonMode,
    scheduler: Scheduler,
    placement_policy: PolicySupervisor<PlacementPlugin>,
    acquisition_policy: PolicySupervisor<AcquisitionPlugin>,
    clouds: Clouds,
    machine_registry: MachineRegistry,
    secrets: SecretKeeper,
    archiving: Archiving,
    members: HashMap<MemberId, MemberTask>,
    /// Events that tasks have reported, which the next step stores.
    events: Vec<(JobId, Event)>,
    watchers: Vec<(BTreeSet<JobId>, UnboundedSender<Update>)>,
}

impl Engine {
    /// Restores the state that the last daemon stored. It must be called within a tokio runtime.
    pub fn recover(
        state: StateFolder,
        store: Store,
        daemon_mode: DaemonMode,
        credentials: SessionCredentials,
    ) -> Result<Self> {
        let installation = match store.setting(INSTALLATION)? {
            Some(installation) => installation,
            None => {
                let installation = format!("{:032x}", fastrand::u128(..));
                store.put_setting(INSTALLATION, &installation)?;
                installation
            }
        };
        let blob_store = state.blob_store()?;
        let (sender, inbox) = mpsc::channel();
        let services = Arc::new(Services {
            plugins: Plugins::new(blob_store.clone())?,
            busy: watch::Sender::new(true),
            background_tasks: tracker(),
            signals: tracker(),
            file_work: tracker(),
            status_queries: Default::default(),
            quitting: CancellationToken::new(),
            inbox: sender,
            state,
            store,
            blob_store,
            installation,
        });
        let jobs = services.store.unfinalized_jobs()?;
        let mut scheduler = Scheduler::new(now(), services.store.last_job_id()?);
        let mut engine = Self {
            clouds: Clouds::load(services.clone(), &mut scheduler)?,
            scheduler,
            placement_policy: PolicySupervisor::load(&services)?,
            acquisition_policy: PolicySupervisor::load(&services)?,
            machine_registry: MachineRegistry::load(services.clone())?,
            secrets: SecretKeeper::default(),
            archiving: Archiving::default(),
            members: HashMap::new(),
            events: Vec::new(),
            watchers: Vec::new(),
            services,
            inbox,
            daemon_mode,
        };
        engine.machine_registry.register_machines(&mut engine.scheduler);
        for rental in engine.scheduler.rentals() {
            engine.machine_registry.sync_rental(rental, engine.clouds.specs());
        }
        let ids: Vec<_> = jobs.iter().map(|job| job.id).collect();
        for job in jobs {
            engine.scheduler.restore(job);
        }
        engine.add_credentials(credentials);
        engine.adopt(&ids);
        if engine.scheduler.rentals().next().is_some() {
            engine.back_up_files();
        }
        engine.collect_garbage()?;
        Ok(engine)
    }

    pub fn services(&self) -> Arc<Services> {
        self.services.clone()
    }

    /// Runs until told to quit, and returns the session credentials for the next daemon. An error
    /// means that records could not be stored, in which case none of their actions were started.
    pub fn run(mut self) -> Result<SessionCredentials> {
        let outcome = self.serve();
        if let Err(error) = &outcome {
            self.halt(format!("the scheduler failed: {error:#}"));
        }
        outcome.map(|()| self.session_credentials())
    }

    fn serve(&mut self) -> Result<()> {
        loop {
            self.step()?;
            let first = self.inbox.recv_timeout(self.time_until_next_wake());
            if first.is_err() && !self.services.state.is_gone() {
                self.collect_garbage()?;
            }
            let messages: Vec<_> =
                first.into_iter().chain(self.inbox.try_iter().take(MAX_BATCH)).collect();
            self.scheduler.tick(now());
            for message in messages {
                match message {
                    Message::Input(input) => self.scheduler.handle(input),
                    Message::Event(job, event) => self.events.push((job, event)),
                    Message::MachineEvent(machine, event) => {
                        self.machine_registry.handle_event(machine, event, &mut self.scheduler);
                    }
                    Message::Call(call) => {
                        self.step()?;
                        let reply = call(self);
                        self.step()?;
                        reply();
                    }
                    Message::Quit => {
                        self.step()?;
                        return Ok(self.services.store.flush()?);
                    }
                }
            }
        }
    }

    /// Returns how long the engine may wait for a message before it has other work to do.
    fn time_until_next_wake(&self) -> Duration {
        if self.placement_policy.is_late() || self.acquisition_policy.is_late() {
            return LATE_ANSWER_POLL;
        }
        let due = [
            self.scheduler.next_wake(),
            self.placement_policy.retry_at(),
            self.acquisition_policy.retry_at(),
        ];
        due.into_iter()
            .flatten()
            .min()
            .map_or(MAX_IDLE_WAIT, |due| due.since(now()).min(MAX_IDLE_WAIT))
    }

    fn step(&mut self) -> Result<()> {
        let state = &self.services.state;
        ensure!(!state.is_gone(), "its state folder {} was removed", state.path().display());
        // Owned machines are filled before anything is rented.
        let scheduler = &mut self.scheduler;
        let plugins = &self.services.plugins;
        self.placement_policy.consult(scheduler, plugins);
        loop {
            if !self.acquisition_policy.consult(scheduler, plugins) {
                break;
            }
            if !self.placement_policy.consult(scheduler, plugins) {
                break;
            }
        }
        let mut effects = self.scheduler.take_effects();
        effects.events.splice(..0, self.events.drain(..));
        effects.events.extend(hints::for_new_failures(&self.services, &effects.jobs));
        let numbers = self.services.store.commit(&effects)?;
        if !effects.rentals.is_empty() {
            self.back_up_files();
        }
        self.publish(&effects, numbers);
        self.act(effects);
        self.archiving.start_if_due(&self.services);
        let busy = self.scheduler.has_work();
        self.services.busy.send_if_modified(|known| std::mem::replace(known, busy) != busy);
        Ok(())
    }

    /// Backs up the files that are needed to log in to rented machines and to destroy them.
    fn back_up_files(&self) {
        let clouds = self.clouds.specs().values().map(|spec| &spec.plugin);
        let plugins =
            clouds.chain([&self.placement_policy.plugin, &self.acquisition_policy.plugin]);
        self.services.state.back_up_files(plugins.filter_map(|plugin| plugin.blob.as_deref()));
    }

    /// Sends the updates of one step to the watchers, and drops those that have disconnected. A
    /// job's record is sent last, so a watcher that sees the job end has had all of its events.
    fn publish(&mut self, effects: &Effects, numbers: Vec<u64>) {
        self.watchers.retain(|(ids, updates)| {
            let events =
                effects.events.iter().zip(&numbers).filter(|((id, _), _)| ids.contains(id));
            let events =
                events.map(|((id, event), &number)| Update::Event(*id, number, event.clone()));
            let rounds = effects.rounds.iter().filter(|(id, _)| ids.contains(id));
            let rounds = rounds.map(|(id, round)| Update::Round(*id, round.clone()));
            let jobs = effects.jobs.iter().filter(|job| ids.contains(&job.id));
            let jobs = jobs.map(|job| Update::Job(Box::new(job.clone())));
            let rentals = effects.rentals.iter();
            let rentals =
                rentals.filter(|rental| rental.assignments.iter().any(|s| ids.contains(&s.job)));
            let rentals = rentals.map(|rental| Update::Rental(Box::new(rental.clone())));
            events
                .chain(rounds)
                .chain(rentals)
                .chain(jobs)
                .all(|update| updates.send(update).is_ok())
        });
    }

    pub fn halt(&mut self, reason: String) {
        for (_, updates) in self.watchers.drain(..) {
            updates.send(Update::Halted(reason.clone())).ok();
        }
    }
}

/// Returns a tracker that can be waited on at any time. A closed tracker still accepts tasks.
fn tracker() -> TaskTracker {
    let tracker = TaskTracker::new();
    tracker.close();
    tracker
}
