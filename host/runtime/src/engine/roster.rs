//! The fleet on record, and its connections. A machine is connected only once something needs it.

use std::{collections::BTreeMap, fs, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use schedhost_core::{CloudSpec, Input, MachineRules, Rental, RentalStage, Scheduler, Stage};
use schedhost_fleet::{Access, Login, Machine, MachineEvent, MachineSpec};
use schedhost_ssh::{Answers, Question};
use schedhost_store::settings::MachineOrigin;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Message, Services,
    configured_machines::{self, ConfiguredMachine},
};
use crate::protocol::{DEFAULT_MACHINE, MOCK_MACHINE, MachineStatus};

const SLOWEST_RENEWAL: Duration = Duration::from_secs(30);

struct Connected {
    machine: Arc<Machine>,
    question: Option<Question>,
    _upkeep: AbortOnDropHandle<()>,
    /// Reports the hardware of a new rental, again and again until the core has accepted it.
    inspection: Option<AbortOnDropHandle<()>>,
}

pub(super) struct Roster {
    services: Arc<Services>,
    entries: BTreeMap<String, ConfiguredMachine>,
    /// Not stored: their records say it all.
    rented: BTreeMap<String, MachineSpec>,
    connected: BTreeMap<String, Connected>,
    pub passwords: BTreeMap<String, String>,
    pub answers: Answers,
}

impl Roster {
    pub fn load(services: Arc<Services>) -> Result<Self> {
        let entries = configured_machines::load(&services.store)?;
        Ok(Self {
            services,
            entries,
            rented: BTreeMap::new(),
            connected: BTreeMap::new(),
            passwords: BTreeMap::new(),
            answers: Answers::default(),
        })
    }

    pub fn register_machines(&self, scheduler: &mut Scheduler) {
        for (name, ConfiguredMachine { spec, origin }) in &self.entries {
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

    /// Replaces the machines that `project` gave before. Other projects' stay.
    pub fn configure(
        &mut self,
        project: PathBuf,
        machines: BTreeMap<String, MachineSpec>,
        scheduler: &mut Scheduler,
    ) -> Result<()> {
        let own = MachineOrigin::Project(project);
        let mut entries = self.entries.clone();
        entries.retain(|_, entry| {
            matches!(entry.origin, MachineOrigin::Project(_)) && entry.origin != own
        });
        entries.extend(
            machines
                .into_iter()
                .map(|(name, spec)| (name, ConfiguredMachine { spec, origin: own.clone() })),
        );
        let here = |origin| ConfiguredMachine { spec: MachineSpec::new(Access::Local), origin };
        if entries.is_empty() {
            entries.insert(DEFAULT_MACHINE.into(), here(MachineOrigin::Default));
        }
        entries.entry(MOCK_MACHINE.into()).or_insert_with(|| here(MachineOrigin::Mock));

        let members = scheduler.jobs().flat_map(|job| &job.members);
        for member in members.filter(|member| member.stage != Stage::Released) {
            let name = &member.placement.machine;
            let Some(old) = self.entries.get(name) else { continue };
            let new = entries
                .entry(name.clone())
                .or_insert(ConfiguredMachine { origin: MachineOrigin::Retired, ..old.clone() });
            if !member.lost && !new.spec.is_same_place(&old.spec) {
                bail!(
                    "the address or workdir of {name} changed while job {} is on it; \
                     let the job end or kill it, or give the machine a new name",
                    member.id.job
                );
            }
        }
        if entries == self.entries {
            return Ok(());
        }
        configured_machines::save(&self.services.store, &entries)?;
        for (name, old) in std::mem::replace(&mut self.entries, entries) {
            let new = self.entries.get(&name);
            if new.is_none() {
                self.connected.remove(&name);
                scheduler.retire(&name);
            }
            if new.is_none_or(|new| new.spec != old.spec) {
                scheduler.handle(Input::MachineChanged(name));
            }
        }
        self.register_machines(scheduler);
        self.update_logins();
        Ok(())
    }

    /// Keeps a rental connected, from when its provider tells the way until it is destroyed.
    pub fn rent(&mut self, rental: &Rental, clouds: &BTreeMap<String, CloudSpec>) {
        let (name, Some(access)) = (rental.machine(), self.services.state.access_to(rental)) else {
            return;
        };
        if matches!(rental.stage, RentalStage::Releasing | RentalStage::Ended) {
            self.rented.remove(&name);
            self.connected.remove(&name);
            fs::remove_file(access.known_hosts).ok();
            return;
        }
        let rules =
            clouds.get(&rental.cloud_offer.cloud).map(|spec| spec.rules).unwrap_or_default();
        let (expiry, every) = (rental.lease.map(|lease| lease.expiry), rules.unattended / 5);
        let spec = MachineSpec {
            address: rental.instance.as_ref().and_then(|instance| instance.address.clone()),
            ..MachineSpec::rented(access, expiry, every.min(SLOWEST_RENEWAL))
        };
        self.rented.insert(name.clone(), spec.clone());
        let Some(machine) = self.machine(&name) else { return };
        machine.configure(spec, Login::default());
        if rental.stage == RentalStage::Starting {
            machine.retry_now();
        } else if let Some(connected) = self.connected.get_mut(&name) {
            connected.inspection = None;
        }
    }

    /// Passes the present specs, passwords and answers on to the connections.
    pub fn update_logins(&self) {
        for (name, Connected { machine, .. }) in &self.connected {
            if let Some(entry) = self.entries.get(name) {
                machine.configure(entry.spec.clone(), self.login(name));
            }
        }
    }

    /// The machine, which is connected from now on.
    pub fn machine(&mut self, name: &str) -> Option<Arc<Machine>> {
        if !self.connected.contains_key(name) {
            let owned = self.entries.get(name).map(|entry| &entry.spec);
            let spec = owned.or(self.rented.get(name))?.clone();
            let (inbox, sender) = (self.services.inbox.clone(), name.to_owned());
            let tell = move |news| drop(inbox.send(Message::MachineEvent(sender.clone(), news)));
            let machine =
                Arc::new(Machine::new(name, &self.services.installation, spec.clone(), tell));
            machine.configure(spec, self.login(name));
            let kept = machine.clone();
            let upkeep = AbortOnDropHandle::new(tokio::spawn(async move { kept.maintain().await }));
            let connected =
                Connected { machine, question: None, _upkeep: upkeep, inspection: None };
            self.connected.insert(name.to_owned(), connected);
        }
        self.connected.get(name).map(|connected| connected.machine.clone())
    }

    /// Connects the machine, or tries it again now if it is down.
    pub fn wake(&mut self, name: &str, scheduler: &mut Scheduler) {
        match self.connected.get_mut(name) {
            Some(connected) if scheduler.is_down(name) => {
                connected.question = None;
                connected.machine.retry_now();
                scheduler.handle(Input::MachineRetried(name.to_owned()));
            }
            _ => drop(self.machine(name)),
        }
    }

    /// Whether it is one of the user's own.
    pub fn owns(&self, name: &str) -> bool {
        self.entries.get(name).is_some_and(|entry| entry.origin != MachineOrigin::Retired)
    }

    /// The machines that wait for a password or an answer.
    pub fn asking(&self) -> Vec<String> {
        self.connected
            .iter()
            .filter(|(_, c)| c.question.is_some())
            .map(|(name, _)| name.clone())
            .collect()
    }

    pub fn connected(&self) -> Vec<Arc<Machine>> {
        self.connected.values().map(|connected| connected.machine.clone()).collect()
    }

    pub fn hear(&mut self, name: String, news: MachineEvent, scheduler: &mut Scheduler) {
        if let Some(connected) = self.connected.get_mut(&name) {
            match &news {
                MachineEvent::Up(_) => connected.question = None,
                MachineEvent::Down { question, .. } => {
                    connected.question.clone_from(question);
                    connected.inspection = None;
                }
                _ => {}
            }
        }
        let input = match news {
            MachineEvent::Up(_) if let Some(period) = scheduler.inspection_period(&name) => {
                return self.inspect(name, period);
            }
            MachineEvent::Up(capacity) => Input::MachineUp(name, capacity),
            MachineEvent::Down { why, .. } => Input::MachineDown(name, why),
            MachineEvent::DevicesInUse(users) => Input::DevicesInUse(name, users),
            MachineEvent::Contact(contact) => Input::Contact(name, contact),
        };
        scheduler.handle(input);
    }

    fn inspect(&mut self, name: String, period: Duration) {
        let Some(connected) = self.connected.get_mut(&name) else { return };
        let (machine, inbox) = (connected.machine.clone(), self.services.inbox.clone());
        let report = async move {
            loop {
                let input = Input::MachineInspected(name.clone(), machine.hardware().await);
                inbox.send(Message::Input(input)).ok();
                sleep(period).await;
            }
        };
        connected.inspection = Some(AbortOnDropHandle::new(tokio::spawn(report)));
    }

    pub fn statuses(&self, scheduler: &Scheduler) -> Vec<MachineStatus> {
        let status = |view: &schedhost_core::MachineView| {
            Some(MachineStatus {
                view: view.clone(),
                spec: self.entries.get(&view.name)?.spec.clone(),
                question: self
                    .connected
                    .get(&view.name)
                    .and_then(|connected| connected.question.clone()),
            })
        };
        scheduler.machines().filter(|view| !view.reserved).filter_map(status).collect()
    }

    fn login(&self, name: &str) -> Login {
        Login { password: self.passwords.get(name).cloned(), answers: self.answers.clone() }
    }
}
