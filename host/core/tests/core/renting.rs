//! Rentals under seeded crashes, lost replies and revocations. The provider's ledger is the judge.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use fastrand::Rng;
use itertools::Itertools;
use schedhost_core::{
    Action, Budget, Capacity, CloudRequest, CloudRules, Contact, Exit, Input, InstanceStatus, Job,
    JobId, JobSpec, MemberId, Move, OnLoss, Plan, PlannedProcess, Rental, RentalId, RentalStage,
    Role, Scheduler, Site, Stage, State, Submission, Timestamp, Veto,
};

use crate::{
    gang,
    provider::{CLOUD, PRICE, Provider, Spender},
};

const STEP: Duration = Duration::from_secs(5);
const RUN_TIME: Duration = Duration::from_secs(120);

struct Bazaar {
    scheduler: Scheduler,
    spender: Spender,
    provider: Provider,
    budget: Budget,
    rng: Rng,
    now: Timestamp,
    jobs: BTreeMap<JobId, Job>,
    rentals: BTreeMap<RentalId, Rental>,
    requests: Vec<CloudRequest>,
    actions: Vec<Action>,
    logged_in: BTreeSet<String>,
}

fn renter(slots: u32) -> JobSpec {
    let mut spec = JobSpec { rents_all: true, ..gang(slots) };
    (spec.roles[0].wish.clouds, spec.roles[0].wish.spot) = (vec![CLOUD.into()], true);
    spec
}

impl Bazaar {
    fn new(seed: u64, budget: Budget) -> Self {
        let mut bazaar = Self {
            scheduler: Scheduler::default(),
            spender: Spender::default(),
            provider: Provider::default(),
            budget,
            rng: Rng::with_seed(seed),
            now: Timestamp(0),
            jobs: BTreeMap::new(),
            rentals: BTreeMap::new(),
            requests: Vec::new(),
            actions: Vec::new(),
            logged_in: BTreeSet::new(),
        };
        bazaar.provider.make("theirs", None);
        bazaar.restart();
        bazaar
    }

    /// Kills the host. A call that was under way may or may not be heard.
    fn restart(&mut self) {
        for CloudRequest { call, .. } in std::mem::take(&mut self.requests) {
            if self.rng.bool() {
                self.provider.answer(call, self.now, &mut self.rng).ok();
            }
        }
        (self.spender, self.actions, self.logged_in) = Default::default();
        self.scheduler = Scheduler::new(self.now, self.jobs.len() as u64);
        self.scheduler.label_rentals("schedhost-me-".into());
        self.scheduler.open_cloud(CLOUD, CloudRules::default());
        self.scheduler.set_budget(self.budget);
        self.rentals.values().for_each(|rental| self.scheduler.restore_rental(rental.clone()));
        let unsettled = self.jobs.values().filter(|job| !job.is_settled());
        unsettled.for_each(|job| self.scheduler.restore(job.clone()));
        self.step();
    }

    fn submit(&mut self, spec: JobSpec) {
        let submission = Submission { specs: vec![spec], max_parallel: None, after: Vec::new() };
        self.scheduler.submit(vec![submission], |_| None);
        self.step();
    }

    fn step(&mut self) {
        while let Some((funds, tidings)) = self.scheduler.take_tidings() {
            self.scheduler.acquire(self.spender.decide(funds, tidings)).unwrap();
        }
        let effects = self.scheduler.take_effects();
        self.jobs.extend(effects.jobs.into_iter().map(|job| (job.id, job)));
        self.rentals.extend(effects.rentals.into_iter().map(|rental| (rental.id, rental)));
        self.requests.extend(effects.requests);
        self.actions.extend(effects.actions);
    }

    fn tell(&mut self, input: Input) {
        self.scheduler.handle(input);
        self.step();
    }

    fn pass_unattended(&mut self) {
        self.now = self.now + STEP;
        self.provider.pass(self.now, STEP);
    }

    /// What was asked before is answered now, so a crash in between finds it under way.
    fn pass(&mut self) {
        for CloudRequest { cloud, subject, call } in std::mem::take(&mut self.requests) {
            let answer = self.provider.answer(call, self.now, &mut self.rng);
            self.tell(Input::CloudAnswered { cloud, subject, answer });
        }
        self.pass_unattended();
        self.scheduler.tick(self.now);
        self.step();
        self.connect();
        for action in std::mem::take(&mut self.actions) {
            self.carry_out(action);
        }
        let members = self.jobs.values().flat_map(|job| &job.members);
        let done = members.filter(|m| m.stage == Stage::Running && self.is_in_reach(m.id));
        let done = done.filter(|member| member.launched.unwrap() + RUN_TIME <= self.now);
        for member in done.map(|member| member.id).collect_vec() {
            let exit = Exit { code: Some(0), at: self.now, last_words: None };
            self.tell(Input::Exited { member, process: 0, exit });
        }
    }

    fn connect(&mut self) {
        for rental in self.scheduler.rentals().cloned().collect_vec() {
            let Some(instance) = rental.instance.as_ref().filter(|i| !i.routes.is_empty()) else {
                continue;
            };
            let (name, id) = (rental.machine(), instance.id.parse::<usize>().unwrap());
            if self.provider.machines[id].status != InstanceStatus::Running {
                self.logged_in.remove(&name);
                self.tell(Input::MachineDown(name, "no route".into()));
            } else if rental.stage != RentalStage::Releasing {
                self.tell(Input::Contact(name.clone(), Contact::default()));
                if self.logged_in.insert(name.clone()) {
                    self.tell(Input::MachineUp(name, Capacity::default()));
                }
            }
        }
    }

    fn is_in_reach(&self, id: MemberId) -> bool {
        self.logged_in.contains(&self.jobs[&id.job].members[id.index].placement.machine)
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Prepare(id) | Action::Stop(id, _) if !self.is_in_reach(id) => {
                self.actions.push(action);
            }
            Action::Prepare(id) => self.tell(Input::Prepared(id, Site::default())),
            Action::Stop(id, _) => self.tell(Input::Released(id, Ok(()))),
            Action::Plan(allocation) => {
                let slots = allocation.seats.iter().map(|seat| seat.placement.slot);
                let process = |slot| PlannedProcess { slot, rank: slot, ..Default::default() };
                let plan = Plan { processes: slots.map(process).collect(), needs_peers: false };
                let members = allocation.seats.iter().map(|seat| seat.member).collect();
                self.tell(Input::Planned(members, Ok(plan)));
            }
            _ => {}
        }
    }

    fn finish(&mut self) {
        for _ in 0..5000 {
            if !self.scheduler.has_work() && self.provider.is_quiet() {
                return;
            }
            self.pass();
        }
        panic!("it never ends: {:#?}", self.scheduler.accounts());
    }
}

#[test]
fn whatever_happens_nothing_is_left_and_the_budget_holds() {
    let mut successes = 0;
    for seed in 0..150 {
        let total = [8.0, 20.0, 500.0][seed as usize % 3];
        let budget = Budget { total: Some(total), per_hour: Some(PRICE * 3.0), machines: Some(3) };
        let mut bazaar = Bazaar::new(seed, budget);
        bazaar.provider.odds = Some(6);
        (1..=2).for_each(|slots| bazaar.submit(renter(slots)));
        for _ in 0..120 {
            match bazaar.rng.u32(..60) {
                0..3 => bazaar.restart(),
                3 => {
                    (0..bazaar.rng.u32(..400)).for_each(|_| bazaar.pass_unattended());
                    bazaar.restart();
                }
                fate @ 4..7 => {
                    let ours = bazaar.provider.machines.iter_mut().skip(1);
                    let running = ours.filter(|m| m.status == InstanceStatus::Running).last();
                    let status = [InstanceStatus::Stopped, InstanceStatus::Gone];
                    running.into_iter().for_each(|m| m.status = status[fate as usize % 2].clone());
                }
                _ => bazaar.pass(),
            }
            let ordered = bazaar.scheduler.rentals().filter(|rental| rental.lease.is_some());
            assert!(ordered.count() <= 3, "seed {seed}");
        }
        bazaar.provider.odds = None;
        bazaar.finish();
        // The next command finds what turned up after the last host had left.
        bazaar.restart();
        (0..10).for_each(|_| bazaar.pass());

        let Bazaar { provider, jobs, rentals, .. } = &bazaar;
        let left = provider.machines.iter().filter(|m| m.status != InstanceStatus::Gone);
        assert_eq!(left.map(|m| m.label.as_str()).collect_vec(), ["theirs"], "seed {seed}");
        assert!(provider.orders.iter().all_unique(), "seed {seed}: an order was sent twice");
        assert!(provider.bill <= total, "seed {seed}: the bill is {}", provider.bill);
        assert!(rentals.values().all(|rental| rental.stage == RentalStage::Ended), "seed {seed}");
        for job in jobs.values() {
            let reason = job.ending.as_ref().unwrap().reason.as_deref().unwrap_or("budget");
            assert!(
                reason.contains("budget") || reason.contains("after machine"),
                "seed {seed}: {reason}"
            );
            successes += u32::from(job.state() == State::Succeeded);
        }
    }
    assert!(successes > 100, "only {successes} jobs succeeded");
}

#[test]
fn an_exit_on_a_rental_counts_only_once_its_provider_has_been_asked() {
    for (code, is_revoked) in [(0, false), (1, false), (0, true), (1, true), (143, true)] {
        let (mut bazaar, mut spec) = (Bazaar::new(0, Budget::default()), renter(1));
        let role = Role { on_loss: OnLoss::Replace, ..spec.roles.remove(0) };
        spec.roles = vec![Role { leads: true, ..role.clone() }, role];
        bazaar.submit(spec);
        while bazaar.jobs[&JobId(1)].attempts.first().is_none_or(|it| it.launched.is_none()) {
            bazaar.pass();
        }
        (0..2).for_each(|_| bazaar.pass());
        if is_revoked {
            let home = bazaar.scheduler.rentals().find(|rental| rental.stays[0].slot == 0).unwrap();
            let id: usize = home.instance.as_ref().unwrap().id.parse().unwrap();
            bazaar.provider.machines[id].status = InstanceStatus::Gone;
        }
        let exit = Exit { code: Some(code), at: bazaar.now, last_words: None };
        bazaar.tell(Input::Exited { member: crate::member(1, 0), process: 0, exit });
        bazaar.restart();
        bazaar.finish();

        let job = &bazaar.jobs[&JobId(1)];
        let slots = job.members.iter().map(|member| member.slot()).collect_vec();
        let expected = if is_revoked { (vec![0, 1, 0], 0) } else { (vec![0, 1], code) };
        assert_eq!((slots, job.ending.as_ref().unwrap().exit_code.unwrap()), expected);
        assert_eq!(job.attempts.len(), 1);
    }
}

#[test]
fn a_move_that_is_unsound_or_beyond_the_budget_is_vetoed_and_rents_nothing() {
    let mut bazaar = Bazaar::new(0, Budget { per_hour: Some(PRICE / 2.0), ..Budget::default() });
    let submission = Submission { specs: vec![renter(2)], max_parallel: None, after: Vec::new() };
    let scheduler = &mut bazaar.scheduler;
    scheduler.submit(vec![submission], |_| None);
    scheduler.acquire(vec![Move::Search(0)]).unwrap();
    for CloudRequest { cloud, subject, call } in scheduler.take_effects().requests {
        let answer = bazaar.provider.answer(call, bazaar.now, &mut bazaar.rng);
        scheduler.handle(Input::CloudAnswered { cloud, subject, answer });
    }
    let rent = |scheduler: &mut Scheduler, offer: &str, job, slots: &[u32]| {
        let (cloud, offer, slots) = (CLOUD.into(), offer.into(), slots.to_vec());
        scheduler.acquire(vec![Move::Rent { cloud, offer, job: JobId(job), slots, bid: None }])
    };
    assert!(matches!(rent(scheduler, "0", 1, &[0]), Err(Veto::OverBudget(_))));
    scheduler.set_budget(Budget::default());
    assert!(matches!(rent(scheduler, "9", 1, &[0]), Err(Veto::UnknownId(_))));
    assert!(matches!(rent(scheduler, "0", 2, &[0]), Err(Veto::UnknownId(_))));
    assert!(matches!(rent(scheduler, "0", 1, &[0, 0]), Err(Veto::WrongSlots { .. })));
    assert!(matches!(rent(scheduler, "0", 1, &[0, 1]), Err(Veto::Unsuitable { .. })));
    assert!(scheduler.take_effects().requests.is_empty());
    rent(scheduler, "0", 1, &[0]).unwrap();
    assert!(matches!(rent(scheduler, "1", 1, &[0]), Err(Veto::WrongSlots { .. })));
    assert_eq!(scheduler.take_effects().requests.len(), 1);
}
