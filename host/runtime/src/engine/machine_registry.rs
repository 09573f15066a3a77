//! Tracks the configured and rented machines, and the connections to them. A machine is connected
//! only once something needs it.

use std::{collections::BTreeMap, fs, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use schedhost_core::{CloudSpec, Input, MachineRules, Rental, RentalStage, Scheduler, Stage};
use schedhost_fleet::{Access, LiveUsage, Login, Machine, MachineEvent, MachineSpec};
use schedhost_ssh::{Answers, Question};
use schedhost_store::{Store, settings::MachineOrigin};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{
    configured_machines::{self, ConfiguredMachine},
    error::EngineError,
};
use crate::{
    StateFolder, debug_log,
    reports::{Report, ReportSender},
    tasks::{Panic, TaskGroup, catch_async_panic},
};

/// The name of the local machine, in a fleet that has no other.
pub const DEFAULT_MACHINE: &str = "local";
/// The name of the local machine when it runs `--mock` jobs. No other jobs use this name.
pub const MOCK_MACHINE: &str = "mock";

pub struct MachineStatus {
    pub view: schedhost_core::MachineView,
    pub spec: MachineSpec,
    /// The question that a person must answer before the machine accepts the login.
    pub question: Option<schedhost_ssh::Question>,
    pub usage: Vec<LiveUsage>,
}

const MAX_RENEWAL_PERIOD: Duration = Duration::from_secs(30);
const RESTART_PAUSE_AFTER_PANIC: Duration = Duration::from_secs(5);

struct Connection {
    machine: Arc<Machine>,
    question: Option<Question>,
    _maintenance: AbortOnDropHandle<()>,
    /// The task that reports a new rental's hardware repeatedly, until the core has accepted it.
    inspection: Option<AbortOnDropHandle<()>>,
}

pub(super) struct MachineRegistry {
    store: Store,
    state: StateFolder,
    installation: Arc<str>,
    tasks: TaskGroup,
    reports: ReportSender,
    configured: BTreeMap<String, ConfiguredMachine>,
    /// The rented machines. They are not stored, because the rental records hold all their details.
    rented: BTreeMap<String, MachineSpec>,
    connected: BTreeMap<String, Connection>,
    passwords: BTreeMap<String, String>,
    answers: Answers,
}

impl MachineRegistry {
    pub fn load(
        store: Store,
        state: StateFolder,
        installation: Arc<str>,
        tasks: TaskGroup,
        reports: ReportSender,
    ) -> Result<Self> {
        let configured = configured_machines::load(&store)?;
        Ok(Self {
            store,
            state,
            installation,
            tasks,
            reports,
            configured,
            rented: BTreeMap::new(),
            connected: BTreeMap::new(),
            passwords: BTreeMap::new(),
            answers: Answers::default(),
        })
    }

    pub fn register_machines(&self, scheduler: &mut Scheduler) {
        for (name, ConfiguredMachine { spec, origin }) in &self.configured {
            scheduler.register_machine(
                name,
                MachineRules {
                    lost_after: spec.lost_after,
                    reserved: *origin == MachineOrigin::Mock,
                },
            );
            if *origin == MachineOrigin::Retired {
                scheduler.retire(name);
            }
        }
    }

    /// Replaces the machines that `project` configured earlier, and keeps those of other projects.
    pub fn configure(
        &mut self,
        project: PathBuf,
        machines: BTreeMap<String, MachineSpec>,
        scheduler: &mut Scheduler,
    ) -> Result<(), EngineError> {
        let this_project = MachineOrigin::Project(project);
        let mut configured = self.configured.clone();
        configured.retain(|_, entry| {
            matches!(entry.origin, MachineOrigin::Project(_)) && entry.origin != this_project
        });
        configured.extend(
            machines.into_iter().map(|(name, spec)| {
                (name, ConfiguredMachine { spec, origin: this_project.clone() })
            }),
        );
        let local_machine =
            |origin| ConfiguredMachine { spec: MachineSpec::new(Access::Local), origin };
        if configured.is_empty() {
            configured.insert(DEFAULT_MACHINE.into(), local_machine(MachineOrigin::Default));
        }
        configured.entry(MOCK_MACHINE.into()).or_insert_with(|| local_machine(MachineOrigin::Mock));

        let members = scheduler.jobs().flat_map(|job| &job.members);
        for member in members.filter(|member| member.stage != Stage::Released) {
            let name = &member.placement.machine;
            let Some(old) = self.configured.get(name) else { continue };
            let new = configured
                .entry(name.clone())
                .or_insert(ConfiguredMachine { origin: MachineOrigin::Retired, ..old.clone() });
            if !member.lost && !new.spec.is_same_place(&old.spec) {
                return Err(EngineError::MachineMoved {
                    machine: name.clone(),
                    job: member.id.job,
                });
            }
        }
        if configured == self.configured {
            return Ok(());
        }
        configured_machines::save(&self.store, &configured)?;
        for (name, old) in std::mem::replace(&mut self.configured, configured) {
            let new = self.configured.get(&name);
            if new.is_none() {
                self.connected.remove(&name);
                scheduler.retire(&name);
            }
            if new.is_none_or(|new| new.spec != old.spec) {
                debug_log::handle_input(scheduler, Input::MachineChanged(name));
            }
        }
        self.register_machines(scheduler);
        self.update_logins();
        Ok(())
    }

    /// Keeps a rental connected, from when its provider reports how to reach it until it is
    /// destroyed.
    pub fn sync_rental(&mut self, rental: &Rental, clouds: &BTreeMap<String, CloudSpec>) {
        let name = rental.machine();
        let Some(access) = self.state.access_to(rental) else { return };
        if matches!(rental.stage, RentalStage::Releasing | RentalStage::Ended) {
            self.rented.remove(&name);
            self.connected.remove(&name);
            fs::remove_file(access.known_hosts).ok();
            return;
        }
        let rules =
            clouds.get(&rental.cloud_offer.cloud).map(|spec| spec.rules).unwrap_or_default();
        let expiry = rental.lease.map(|lease| lease.expiry);
        let renewal_period = rules.unattended / 5;
        let spec = MachineSpec {
            address: rental.instance.as_ref().and_then(|instance| instance.address.clone()),
            ..MachineSpec::rented(access, expiry, renewal_period.min(MAX_RENEWAL_PERIOD))
        };
        self.rented.insert(name.clone(), spec.clone());
        let Some(machine) = self.connect(&name) else { return };
        machine.configure(spec, Login::default());
        if rental.stage == RentalStage::Starting {
            machine.retry_now();
        } else if let Some(connected) = self.connected.get_mut(&name) {
            connected.inspection = None;
        }
    }

    /// Adds passwords and answers, and retries the machines that were waiting for one.
    pub fn add_logins(
        &mut self,
        passwords: BTreeMap<String, String>,
        answers: Answers,
        scheduler: &mut Scheduler,
    ) {
        self.passwords.extend(passwords);
        self.answers.extend(answers);
        self.update_logins();
        for name in self.awaiting_input() {
            self.connect_or_retry(&name, scheduler);
        }
    }

    pub fn logins(&self) -> (BTreeMap<String, String>, Answers) {
        (self.passwords.clone(), self.answers.clone())
    }

    /// Passes the current specs, passwords and answers on to the connections.
    fn update_logins(&self) {
        for (name, Connection { machine, .. }) in &self.connected {
            if let Some(entry) = self.configured.get(name) {
                machine.configure(entry.spec.clone(), self.login(name));
            }
        }
    }

    /// Returns the machine with this name, and starts connecting to it if nothing has yet.
    pub fn connect(&mut self, name: &str) -> Option<Arc<Machine>> {
        if !self.connected.contains_key(name) {
            let owned = self.configured.get(name).map(|entry| &entry.spec);
            let spec = owned.or(self.rented.get(name))?.clone();
            let reports = self.reports.clone();
            let machine_name = name.to_owned();
            let report =
                move |event| reports.send(Report::MachineEvent(machine_name.clone(), event));
            let machine = Machine::new(name, &self.installation, spec.clone(), report);
            let machine = Arc::new(machine.with_state_folder(self.state.path()));
            machine.configure(spec, self.login(name));
            let maintenance = self.keep_running(machine.clone(), |machine| async move {
                machine.maintain().await;
            });
            let connected =
                Connection { machine, question: None, _maintenance: maintenance, inspection: None };
            self.connected.insert(name.to_owned(), connected);
        }
        self.connected.get(name).map(|connected| connected.machine.clone())
    }

    /// Connects to the machine, or retries at once if the machine is down.
    pub fn connect_or_retry(&mut self, name: &str, scheduler: &mut Scheduler) {
        match self.connected.get_mut(name) {
            Some(connected) if scheduler.is_down(name) => {
                connected.question = None;
                connected.machine.retry_now();
                debug_log::handle_input(scheduler, Input::MachineRetried(name.to_owned()));
            }
            _ => {
                self.connect(name);
            }
        }
    }

    /// Returns whether `name` is one of the user's own machines, and has not been retired.
    pub fn owns(&self, name: &str) -> bool {
        self.configured.get(name).is_some_and(|entry| entry.origin != MachineOrigin::Retired)
    }

    /// Returns the names of the machines that are waiting for a password or an answer.
    fn awaiting_input(&self) -> Vec<String> {
        self.connected
            .iter()
            .filter(|(_, connected)| connected.question.is_some())
            .map(|(name, _)| name.clone())
            .collect()
    }

    pub fn connected(&self) -> Vec<Arc<Machine>> {
        self.connected.values().map(|connected| connected.machine.clone()).collect()
    }

    pub fn handle_event(&mut self, name: String, event: MachineEvent, scheduler: &mut Scheduler) {
        if let Some(connected) = self.connected.get_mut(&name) {
            match &event {
                MachineEvent::Up(_) => connected.question = None,
                MachineEvent::Down { question, .. } => {
                    connected.question.clone_from(question);
                    connected.inspection = None;
                }
                _ => {}
            }
        }
        let input = match event {
            MachineEvent::Up(_) if let Some(period) = scheduler.inspection_period(&name) => {
                return self.inspect(name, period);
            }
            MachineEvent::Up(capacity) => Input::MachineUp(name, capacity),
            MachineEvent::Down { why, .. } => Input::MachineDown(name, why),
            MachineEvent::DevicesInUse(users) => Input::DevicesInUse(name, users),
            MachineEvent::Contact(contact) => Input::Contact(name, contact),
        };
        debug_log::handle_input(scheduler, input);
    }

    fn inspect(&mut self, name: String, period: Duration) {
        let Some(connected) = self.connected.get(&name) else { return };
        let reports = self.reports.clone();
        let inspection = self.keep_running(connected.machine.clone(), move |machine| {
            let reports = reports.clone();
            async move {
                let hardware = machine.hardware().await;
                reports.input(Input::MachineInspected(machine.name().to_owned(), hardware));
                sleep(period).await;
            }
        });
        self.connected.entry(name).and_modify(|connected| connected.inspection = Some(inspection));
    }

    /// Repeats `work` until the handle is dropped. If it panics, the machine is reported as down.
    fn keep_running<F: Future<Output = ()> + Send + 'static>(
        &self,
        machine: Arc<Machine>,
        work: impl Fn(Arc<Machine>) -> F + Send + 'static,
    ) -> AbortOnDropHandle<()> {
        let _span = debug_log::machine_span(machine.name()).entered();
        let reports = self.reports.clone();
        let repeat = async move {
            loop {
                let run = work(machine.clone());
                if let Err(panic) = catch_async_panic(run).await {
                    reports.input(Input::MachineDown(machine.name().to_owned(), panic.to_string()));
                    sleep(RESTART_PAUSE_AFTER_PANIC).await;
                }
            }
        };
        AbortOnDropHandle::new(self.tasks.spawn(repeat, Panic::log))
    }

    pub fn statuses(&self, scheduler: &Scheduler) -> Vec<MachineStatus> {
        let status = |view: &schedhost_core::MachineView| {
            Some(MachineStatus {
                view: view.clone(),
                spec: self.configured.get(&view.name)?.spec.clone(),
                question: self
                    .connected
                    .get(&view.name)
                    .and_then(|connected| connected.question.clone()),
                usage: self
                    .connected
                    .get(&view.name)
                    .map(|it| it.machine.usage())
                    .unwrap_or_default(),
            })
        };
        scheduler.machines().filter(|view| !view.reserved).filter_map(status).collect()
    }

    fn login(&self, name: &str) -> Login {
        Login { password: self.passwords.get(name).cloned(), answers: self.answers.clone() }
    }
}
