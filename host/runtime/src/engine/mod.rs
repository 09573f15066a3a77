//! The thread that owns the scheduler. Its loop is the principle "record, then act": take inputs,
//! consult the policy, flush the records, and only then start the actions.

mod actions;
mod archiving;
mod clouds;
mod configured_machines;
mod desk;
mod garbage;
mod gather;
mod hints;
mod policy;
mod requests;
mod roster;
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
pub(crate) use policy::Adviser;
use policy::Seat;
use roster::Roster;
use schedhost_core::{Effects, Event, Happening, Input, JobId, Level, MemberId, Scheduler, Span};
use schedhost_fleet::News;
use schedhost_sandbox::{Buyer, Policy};
use schedhost_snapshot::Vault;
use schedhost_store::{Store, settings::INSTALLATION};
use secrets::SecretKeeper;
pub use secrets::environment_here;
use tokio::sync::{mpsc::UnboundedSender, oneshot, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Plugins, StateFolder, Tenure, now,
    protocol::{Memory, Update},
};

/// How many messages share one flush, at most.
const BATCH: usize = 1000;
/// How often a policy's late answer is looked for.
const LATE_WAKE: Duration = Duration::from_millis(20);
const IDLE_WAKE: Duration = Duration::from_secs(60);

/// Runs between steps. What it gives back runs once its effects are durable.
type Call = Box<dyn FnOnce(&mut Engine) -> Box<dyn FnOnce()> + Send>;

enum Message {
    Input(Input),
    Event(JobId, Event),
    News(String, News),
    Call(Call),
    Quit,
}

/// What the engine's tasks and the server share.
pub(crate) struct Services {
    pub state: StateFolder,
    pub store: Store,
    pub vault: Vault,
    pub plugins: Plugins,
    /// Tells this state folder from every other.
    pub installation: String,
    /// Whether there is anything to stay for.
    pub busy: watch::Sender<bool>,
    /// Clean-up that is worth a short wait on the way out.
    pub chores: TaskTracker,
    /// Signals on their way to machines.
    pub signals: TaskTracker,
    /// Work on the state folder's files, which must be over before the next holder repeats it.
    pub file_work: TaskTracker,
    pub inquiries: crate::member::Inquiries,
    quitting: CancellationToken,
    inbox: mpsc::Sender<Message>,
}

impl Services {
    pub fn input(&self, input: Input) {
        self.send(Message::Input(input));
    }

    pub fn note(&self, job: JobId, level: Level, text: String) {
        self.send(Message::Event(job, Event { at: now(), what: Happening::Note(level, text) }));
    }

    pub fn span(&self, span: Span) {
        self.send(Message::Event(
            span.member.job,
            Event { at: now(), what: Happening::Span(span) },
        ));
    }

    /// Runs `call` on the engine's thread, and answers once what it did is durable. None if the
    /// engine has gone.
    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.send(Message::Call(Box::new(|engine| {
            let value = call(engine);
            Box::new(|| drop(reply.send(value)))
        })));
        answer.await.ok()
    }

    /// Starts work that is dropped if it is still not done when the engine quits.
    fn chore(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.chores.spawn(self.quitting.clone().run_until_cancelled_owned(work));
    }

    pub fn quit(&self) {
        self.quitting.cancel();
        self.send(Message::Quit);
    }

    /// With the engine gone, the next one learns the same things afresh.
    fn send(&self, message: Message) {
        self.inbox.send(message).ok();
    }
}

pub(crate) struct Engine {
    services: Arc<Services>,
    inbox: mpsc::Receiver<Message>,
    tenure: Tenure,
    scheduler: Scheduler,
    policy: Seat<Policy>,
    buyer: Seat<Buyer>,
    clouds: Clouds,
    roster: Roster,
    secrets: SecretKeeper,
    archiving: Archiving,
    members: HashMap<MemberId, MemberTask>,
    /// Events from tasks, to be stored with the next step.
    events: Vec<(JobId, Event)>,
    watchers: Vec<(BTreeSet<JobId>, UnboundedSender<Update>)>,
}

impl Engine {
    /// Picks up where the last holder left off. It must be called within a tokio runtime.
    pub fn recover(
        state: StateFolder,
        store: Store,
        tenure: Tenure,
        memory: Memory,
    ) -> Result<Self> {
        let installation = match store.setting(INSTALLATION)? {
            Some(installation) => installation,
            None => {
                let installation = format!("{:032x}", fastrand::u128(..));
                store.put_setting(INSTALLATION, &installation)?;
                installation
            }
        };
        let (vault, (sender, inbox)) = (state.vault()?, mpsc::channel());
        let services = Arc::new(Services {
            plugins: Plugins::new(vault.clone())?,
            busy: watch::Sender::new(true),
            chores: tracker(),
            signals: tracker(),
            file_work: tracker(),
            inquiries: Default::default(),
            quitting: CancellationToken::new(),
            inbox: sender,
            state,
            store,
            vault,
            installation,
        });
        let jobs = services.store.unsettled_jobs()?;
        let mut scheduler = Scheduler::new(now(), services.store.last_job_id()?);
        let mut engine = Self {
            clouds: Clouds::load(services.clone(), &mut scheduler)?,
            scheduler,
            policy: Seat::load(&services)?,
            buyer: Seat::load(&services)?,
            roster: Roster::load(services.clone())?,
            secrets: SecretKeeper::default(),
            archiving: Archiving::default(),
            members: HashMap::new(),
            events: Vec::new(),
            watchers: Vec::new(),
            services,
            inbox,
            tenure,
        };
        engine.roster.enrol_all(&mut engine.scheduler);
        for rental in engine.scheduler.rentals() {
            engine.roster.rent(rental, engine.clouds.specs());
        }
        let ids: Vec<_> = jobs.iter().map(|job| job.id).collect();
        jobs.into_iter().for_each(|job| engine.scheduler.restore(job));
        engine.remember(memory);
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

    /// Runs until told to quit, and gives what the next holder should know. An error means that
    /// records could not be stored; nothing has been done on their strength.
    pub fn run(mut self) -> Result<Memory> {
        let outcome = self.serve();
        if let Err(error) = &outcome {
            self.halt(format!("the scheduler failed: {error:#}"));
        }
        outcome.map(|()| self.memory())
    }

    fn serve(&mut self) -> Result<()> {
        loop {
            self.step()?;
            let first = self.inbox.recv_timeout(self.rest());
            if first.is_err() && !self.services.state.is_gone() {
                self.collect_garbage()?;
            }
            let messages: Vec<_> =
                first.into_iter().chain(self.inbox.try_iter().take(BATCH)).collect();
            self.scheduler.tick(now());
            for message in messages {
                match message {
                    Message::Input(input) => self.scheduler.handle(input),
                    Message::Event(job, event) => self.events.push((job, event)),
                    Message::News(machine, news) => {
                        self.roster.hear(machine, news, &mut self.scheduler);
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

    /// How long nothing needs doing, unless a message comes.
    fn rest(&self) -> Duration {
        if self.policy.is_late() || self.buyer.is_late() {
            return LATE_WAKE;
        }
        let due = [self.scheduler.next_wake(), self.policy.retry_at(), self.buyer.retry_at()];
        due.into_iter().flatten().min().map_or(IDLE_WAKE, |due| due.since(now()).min(IDLE_WAKE))
    }

    fn step(&mut self) -> Result<()> {
        let state = &self.services.state;
        ensure!(!state.is_gone(), "its state folder {} was removed", state.path().display());
        // Owned machines are filled before anything is rented.
        let (scheduler, plugins) = (&mut self.scheduler, &self.services.plugins);
        self.policy.consult(scheduler, plugins);
        while self.buyer.consult(scheduler, plugins) && self.policy.consult(scheduler, plugins) {}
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

    /// Backs up the files that it takes to log in to rented machines and to destroy them.
    fn back_up_files(&self) {
        let clouds = self.clouds.specs().values().map(|spec| &spec.plugin);
        let plugins = clouds.chain([&self.policy.plugin, &self.buyer.plugin]);
        self.services.state.back_up_files(plugins.filter_map(|plugin| plugin.blob.as_deref()));
    }

    /// A job's record comes last, so a watcher that sees it end has had all its events.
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
                rentals.filter(|rental| rental.stays.iter().any(|s| ids.contains(&s.job)));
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

/// A tracker that can be waited on at any time: a closed one still takes tasks.
fn tracker() -> TaskTracker {
    let tracker = TaskTracker::new();
    tracker.close();
    tracker
}
