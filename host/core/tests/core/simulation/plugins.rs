//! Policies that trap, answer late, or ask for what they must not have.

use itertools::Itertools;
use schedhost_core::{
    AcquisitionDecision, Decision, JobId, Placement, RentalId, Scheduler, State, Timestamp,
};

use super::{
    host::{Chore, Host},
    provider::{CLOUD, PRICE},
    world::{Sight, World},
};
use crate::policy::{FirstFit, Spender};

/// A policy, and what the runtime knows of it.
pub struct Seat<P: Policy> {
    running: Option<P>,
    /// Until when it is not started again, or its answer is held back.
    pause: Timestamp,
    late: Option<Vec<P::Answer>>,
}

impl<P: Policy> Default for Seat<P> {
    fn default() -> Self {
        Self { running: None, pause: Timestamp(0), late: None }
    }
}

pub trait Policy: Default {
    type Answer: std::fmt::Debug;

    fn seat(host: &mut Host) -> (&mut Seat<Self>, &mut Scheduler);
    fn start(scheduler: &mut Scheduler) -> Self;
    fn ignore(scheduler: &mut Scheduler);
    /// None if there is nothing to tell it.
    fn answer(&mut self, scheduler: &mut Scheduler) -> Option<Vec<Self::Answer>>;
    fn apply(answer: Vec<Self::Answer>, scheduler: &mut Scheduler) -> Result<(), String>;
    fn nonsense(world: &mut World, job: JobId, slots: Vec<u32>) -> Self::Answer;
}

impl World {
    /// Owned machines are filled before anything is rented.
    pub fn consult_policies(&mut self) {
        self.consult::<FirstFit>();
        while self.provider.is_open() && self.consult::<Spender>() && self.consult::<FirstFit>() {}
    }

    /// Leaves the renting to the test, until the next host.
    pub fn suspend_buyer(&mut self) {
        self.host.buyer.pause = Timestamp(u64::MAX);
    }

    /// Says whether it was told anything.
    fn consult<P: Policy>(&mut self) -> bool {
        let (now, mut has_spoken) = (self.now, false);
        for _ in 0..1000 {
            let (seat, scheduler) = P::seat(&mut self.host);
            if seat.pause > now {
                if seat.running.is_none() {
                    P::ignore(scheduler);
                }
                return has_spoken;
            }
            if let Some(answer) = seat.late.take() {
                seat.running.take_if(|_| P::apply(answer, scheduler).is_err());
                has_spoken = true;
            }
            let policy = seat.running.get_or_insert_with(|| P::start(scheduler));
            let Some(answer) = policy.answer(scheduler) else { return has_spoken };
            has_spoken = true;
            if !answer.is_empty() {
                self.trace(format_args!("? {answer:?}"));
            }
            if self.happens(self.odds.plugin) {
                self.misbehave::<P>(answer);
            } else {
                // A sound answer is refused only if the policy was told something untrue.
                P::apply(answer, &mut self.host.scheduler).unwrap();
            }
        }
        panic!("the policy is told of changes without end");
    }

    fn misbehave<P: Policy>(&mut self, mut answer: Vec<P::Answer>) {
        self.saw(Sight::PluginFaults);
        let pause = self.latency(2);
        self.later(pause, Chore::Wake);
        P::seat(&mut self.host).0.pause = self.now + pause;
        match self.rng.u8(..5) {
            0 => return P::seat(&mut self.host).0.late = Some(answer),
            1 => {}
            2 => self.insist::<P>(),
            _ => {
                for _ in 0..self.rng.u8(1..4) {
                    let (job, slots) = self.target();
                    answer.push(P::nonsense(self, job, slots));
                }
                self.rng.shuffle(&mut answer);
                self.trace(format_args!("? instead {answer:?}"));
                let is_overruled = P::apply(answer, &mut self.host.scheduler).is_err();
                self.tally.count(Sight::OverruledAnswers, is_overruled.into());
            }
        }
        P::seat(&mut self.host).0.running = None;
    }

    /// Tries its luck with each job that waits, however often it is overruled.
    fn insist<P: Policy>(&mut self) {
        let queued = self.host.scheduler.jobs().filter(|job| job.state() == State::Queued);
        let queued = queued.map(|job| (job.id, job.spec.required_slots().collect_vec()));
        for (job, slots) in queued.collect_vec() {
            for count in [slots.len(), 1].repeat(4) {
                let requirements =
                    P::nonsense(self, job, slots.iter().copied().take(count).collect());
                self.trace(format_args!("? instead {requirements:?}"));
                let is_overruled = P::apply(vec![requirements], &mut self.host.scheduler).is_err();
                self.tally.count(Sight::OverruledAnswers, is_overruled.into());
            }
        }
    }

    /// A job and some slots: most often real ones, which get past the first checks.
    fn target(&mut self) -> (JobId, Vec<u32>) {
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

    fn seat(host: &mut Host) -> (&mut Seat<Self>, &mut Scheduler) {
        (&mut host.policy, &mut host.scheduler)
    }

    fn start(scheduler: &mut Scheduler) -> Self {
        scheduler.resync_placement();
        Self::default()
    }

    fn ignore(scheduler: &mut Scheduler) {
        scheduler.take_changes();
    }

    fn answer(&mut self, scheduler: &mut Scheduler) -> Option<Vec<Decision>> {
        Some(Vec::from_iter(self.decide(scheduler.take_changes()?)))
    }

    fn apply(answer: Vec<Decision>, scheduler: &mut Scheduler) -> Result<(), String> {
        let outcome = answer.into_iter().try_for_each(|decision| scheduler.decide(decision));
        outcome.map_err(|refusal| refusal.to_string())
    }

    fn nonsense(world: &mut World, job: JobId, slots: Vec<u32>) -> Decision {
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

impl Policy for Spender {
    type Answer = AcquisitionDecision;

    fn seat(host: &mut Host) -> (&mut Seat<Self>, &mut Scheduler) {
        (&mut host.buyer, &mut host.scheduler)
    }

    fn start(scheduler: &mut Scheduler) -> Self {
        scheduler.resync_acquisition();
        Self::default()
    }

    fn ignore(scheduler: &mut Scheduler) {
        scheduler.release_rentals("is not wanted", |rental| {
            rental.current_assignments().next().is_none()
        });
        scheduler.take_acquisition_changes();
    }

    fn answer(&mut self, scheduler: &mut Scheduler) -> Option<Vec<AcquisitionDecision>> {
        scheduler.take_acquisition_changes().map(|(funds, tidings)| self.decide(funds, tidings))
    }

    fn apply(answer: Vec<AcquisitionDecision>, scheduler: &mut Scheduler) -> Result<(), String> {
        scheduler.acquire(answer).map_err(|veto| veto.to_string())
    }

    fn nonsense(world: &mut World, job: JobId, slots: Vec<u32>) -> AcquisitionDecision {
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
