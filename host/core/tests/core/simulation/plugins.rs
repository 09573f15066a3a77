//! Runs the policies, and injects their faults: they trap, answer late or make invalid decisions.

use itertools::Itertools;
use schedhost_core::{
    AcquisitionDecision, Decision, JobId, Placement, RentalId, Scheduler, State, Timestamp,
};

use super::{
    host::{Host, HostEvent},
    provider::{CLOUD, PRICE},
    world::{Counter, World},
};
use crate::policy::{CheapestOffer, FirstFit};

/// A policy, and the state that the runtime keeps about it.
pub struct PolicySupervisor<P: Policy> {
    running: Option<P>,
    /// Until this time, the policy is not restarted and its late answer is held back.
    paused_until: Timestamp,
    late_answer: Option<Vec<P::Answer>>,
}

impl<P: Policy> Default for PolicySupervisor<P> {
    fn default() -> Self {
        Self { running: None, paused_until: Timestamp(0), late_answer: None }
    }
}

pub trait Policy: Default {
    type Answer: std::fmt::Debug;

    fn supervisor(host: &mut Host) -> (&mut PolicySupervisor<Self>, &mut Scheduler);
    fn start(scheduler: &mut Scheduler) -> Self;
    fn discard_changes(scheduler: &mut Scheduler);
    /// Returns the policy's answer to the pending changes, or `None` if there are no changes.
    fn answer(&mut self, scheduler: &mut Scheduler) -> Option<Vec<Self::Answer>>;
    fn apply(answer: Vec<Self::Answer>, scheduler: &mut Scheduler) -> Result<(), String>;
    fn random_answer(world: &mut World, job: JobId, slots: Vec<u32>) -> Self::Answer;
}

impl World {
    /// Consults the placement policy first, so that owned machines are filled before any is rented.
    pub fn consult_policies(&mut self) {
        self.consult::<FirstFit>();
        self.ask_for_full_devices();
        while self.provider.is_open()
            && self.consult::<CheapestOffer>()
            && self.consult::<FirstFit>()
        {}
    }

    /// Asks to start each queued GPU job on a device that is too full for it, which must be refused.
    /// Random answers seldom get past all the other checks to this one.
    fn ask_for_full_devices(&mut self) {
        let scheduler = &mut self.host.scheduler;
        let mut decisions = Vec::new();
        for job in scheduler.jobs().filter(|job| job.state() == State::Queued) {
            let Some(role) = job.spec.role_of(0).filter(|role| role.needs.gpus == 1) else {
                continue;
            };
            for machine in scheduler.machines().filter(|it| it.free_share(0) < role.needs.gpu_share)
            {
                let place =
                    |slot| Placement { slot, machine: machine.name.clone(), devices: vec![0] };
                let placements = job.spec.required_slots().map(place).collect();
                decisions.push(Decision::Start(job.id, placements));
            }
        }
        for decision in decisions {
            scheduler.decide(decision).ok();
        }
    }

    /// Suspends the acquisition policy until the next host starts, so that a test can rent by hand.
    pub fn suspend_acquisition_policy(&mut self) {
        self.host.acquisition_policy.paused_until = Timestamp(u64::MAX);
    }

    /// Consults a policy until no changes are left. Returns whether the policy answered at all.
    fn consult<P: Policy>(&mut self) -> bool {
        let now = self.now;
        let mut has_answered = false;
        for _ in 0..1000 {
            let (supervisor, scheduler) = P::supervisor(&mut self.host);
            if supervisor.paused_until > now {
                if supervisor.running.is_none() {
                    P::discard_changes(scheduler);
                }
                return has_answered;
            }
            if let Some(answer) = supervisor.late_answer.take() {
                if supervisor.running.is_some() && P::apply(answer, scheduler).is_err() {
                    supervisor.running = None;
                }
                has_answered = true;
            }
            let policy = supervisor.running.get_or_insert_with(|| P::start(scheduler));
            let Some(answer) = policy.answer(scheduler) else { return has_answered };
            has_answered = true;
            if !answer.is_empty() {
                self.trace(format_args!("? {answer:?}"));
            }
            if self.draw_chance(self.fault_rates.plugin) {
                self.misbehave::<P>(answer);
            } else {
                // A valid answer is refused only if the policy was told something untrue.
                P::apply(answer, &mut self.host.scheduler).unwrap();
            }
        }
        panic!("the policy is told of changes without end");
    }

    fn misbehave<P: Policy>(&mut self, mut answer: Vec<P::Answer>) {
        self.increment(Counter::PluginFaults);
        let pause = self.draw_latency(2);
        self.schedule_on_host(pause, HostEvent::Wake);
        P::supervisor(&mut self.host).0.paused_until = self.now + pause;
        match self.rng.u8(..5) {
            0 => {
                P::supervisor(&mut self.host).0.late_answer = Some(answer);
                return;
            }
            1 => {}
            2 => self.apply_random_answers::<P>(),
            _ => {
                for _ in 0..self.rng.u8(1..4) {
                    let (job, slots) = self.draw_target();
                    answer.push(P::random_answer(self, job, slots));
                }
                self.rng.shuffle(&mut answer);
                self.trace(format_args!("? instead {answer:?}"));
                let is_refused = P::apply(answer, &mut self.host.scheduler).is_err();
                self.counters.add(Counter::RefusedAnswers, is_refused.into());
            }
        }
        P::supervisor(&mut self.host).0.running = None;
    }

    /// Applies several random decisions for each queued job, however often they are refused.
    fn apply_random_answers<P: Policy>(&mut self) {
        let queued = self.host.scheduler.jobs().filter(|job| job.state() == State::Queued);
        let queued = queued.map(|job| (job.id, job.spec.required_slots().collect_vec()));
        for (job, slots) in queued.collect_vec() {
            for count in [slots.len(), 1].repeat(4) {
                let answer =
                    P::random_answer(self, job, slots.iter().copied().take(count).collect());
                self.trace(format_args!("? instead {answer:?}"));
                let is_refused = P::apply(vec![answer], &mut self.host.scheduler).is_err();
                self.counters.add(Counter::RefusedAnswers, is_refused.into());
            }
        }
    }

    /// Draws a job and some slots. They are usually real ones, which get past the first checks.
    fn draw_target(&mut self) -> (JobId, Vec<u32>) {
        let jobs = self.host.scheduler.jobs().collect_vec();
        match self.rng.choice(jobs).filter(|_| self.rng.u8(..10) > 0) {
            Some(job) if self.rng.bool() => (job.id, job.spec.required_slots().collect()),
            Some(job) => (job.id, vec![self.rng.u32(..=job.spec.slot_count())]),
            None => (JobId(self.rng.u64(..20)), vec![0, 0]),
        }
    }
}

impl Policy for FirstFit {
    type Answer = Decision;

    fn supervisor(host: &mut Host) -> (&mut PolicySupervisor<Self>, &mut Scheduler) {
        (&mut host.placement_policy, &mut host.scheduler)
    }

    fn start(scheduler: &mut Scheduler) -> Self {
        scheduler.resync_placement();
        Self::default()
    }

    fn discard_changes(scheduler: &mut Scheduler) {
        scheduler.take_changes();
    }

    fn answer(&mut self, scheduler: &mut Scheduler) -> Option<Vec<Decision>> {
        Some(Vec::from_iter(self.decide(scheduler.take_changes()?)))
    }

    fn apply(answer: Vec<Decision>, scheduler: &mut Scheduler) -> Result<(), String> {
        let outcome = answer.into_iter().try_for_each(|decision| scheduler.decide(decision));
        outcome.map_err(|error| error.to_string())
    }

    fn random_answer(world: &mut World, job: JobId, slots: Vec<u32>) -> Decision {
        let names = world.host.links.keys().cloned().chain(["nowhere".into()]).collect_vec();
        let spec = world.host.scheduler.job(job).map(|job| job.spec.clone()).unwrap_or_default();
        match world.rng.u8(..6) {
            0..2 => Decision::Preempt(job),
            2 => Decision::WakeAt(Timestamp(0)),
            _ => {
                let place = |slot| {
                    let gpus = spec.role_of(slot).map_or(0, |role| role.needs.gpus);
                    let devices = (0..gpus).map(|_| world.pick(&[0, 0, 0, 1, 7])).collect();
                    Placement { slot, machine: world.pick(&names), devices }
                };
                Decision::Start(job, slots.into_iter().map(place).collect())
            }
        }
    }
}

impl Policy for CheapestOffer {
    type Answer = AcquisitionDecision;

    fn supervisor(host: &mut Host) -> (&mut PolicySupervisor<Self>, &mut Scheduler) {
        (&mut host.acquisition_policy, &mut host.scheduler)
    }

    fn start(scheduler: &mut Scheduler) -> Self {
        scheduler.resync_acquisition();
        Self::default()
    }

    fn discard_changes(scheduler: &mut Scheduler) {
        scheduler.proceed_without_acquisition_policy();
    }

    fn answer(&mut self, scheduler: &mut Scheduler) -> Option<Vec<AcquisitionDecision>> {
        scheduler.take_acquisition_changes().map(|(budget, changes)| self.decide(budget, changes))
    }

    fn apply(answer: Vec<AcquisitionDecision>, scheduler: &mut Scheduler) -> Result<(), String> {
        scheduler.acquire(answer).map_err(|error| error.to_string())
    }

    fn random_answer(world: &mut World, job: JobId, slots: Vec<u32>) -> AcquisitionDecision {
        let rental = RentalId(world.rng.u64(..=world.disk.rentals.len() as u64 + 1));
        match world.rng.u8(..12) {
            0 => AcquisitionDecision::Release(rental),
            1..3 => AcquisitionDecision::Assign { rental, job, slots },
            3 if world.rng.u8(..4) == 0 => AcquisitionDecision::GiveUp(job, "it has a whim".into()),
            3 => AcquisitionDecision::Search(world.rng.u32(..9)),
            4 => AcquisitionDecision::WakeAt(Timestamp(0)),
            _ => {
                let bid = world.pick(&[-1.0, PRICE, PRICE * 3.0, f64::NAN, f64::INFINITY]);
                let offer = world.pick(&["0", "0", "1", "2", "3", "9"]).into();
                AcquisitionDecision::Rent { cloud: CLOUD.into(), offer, job, slots, bid: Some(bid) }
            }
        }
    }
}
