//! One job with a deadline, on a recorded spot market, under an acquisition policy.
//!
//! The accounting is that of Wu et al., "Can't Be Late" (NSDI 2024). Spot can be had in a tick if
//! there is enough for the whole gang. Each move costs a changeover in which no work is done, no
//! work is ever lost, and every tick that a machine is held in is billed whole.

mod cloud;
mod scenario;

use std::time::Duration;

use itertools::Itertools;
use schedhost_core::{AcquisitionDecision, AcquisitionError, Input, Job, JobId, Timestamp, brief};
use schedhost_sandbox::{AcquisitionPlugin, PlacementPlugin};

use self::cloud::Cloud;
pub use self::scenario::{MAX_INSTANCES, Misfit, Scenario};
use crate::{Delays, World};

/// How often a policy may be called in one tick, beyond once for each of its seconds.
const SPARE_CALLS: u64 = 1000;

/// What came of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bill {
    /// Dollars, for all instances.
    pub cost: f64,
    /// Summed over the instances.
    pub spot_ticks: u64,
    pub on_demand_ticks: u64,
    /// From the start of the window. A job that is hopelessly late is not followed to its end.
    pub finished: Option<Duration>,
    pub met_deadline: bool,
    /// How often the gang was put on new machines, the first time included.
    pub changeovers: u32,
    pub revocations: u32,
    /// The policy's warnings, and why it gave up, if it did.
    pub remarks: Vec<String>,
}

/// Why a simulation could not go on. Each reads on from the policy's name.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    World(#[from] crate::Error),
    #[error("was overruled: {0}")]
    Vetoed(#[from] AcquisitionError),
    #[error("never comes to rest: it was called {0} times within {span}", span = brief(*.1))]
    Restless(u64, Duration),
}

/// Runs a scenario that has passed its [`check`](Scenario::check). There are no owned machines,
/// so any placement policy will do. An error comes with its time.
pub fn run(
    scenario: &Scenario,
    placement: PlacementPlugin,
    buyer: AcquisitionPlugin,
) -> Result<Bill, (Duration, Error)> {
    let (start, resume) = (scenario.changeover, scenario.changeover);
    let mut world =
        World::new(Timestamp(0), placement, Delays { start, resume, ..Delays::default() });
    let cloud = Cloud::open(scenario, &mut world.scheduler);
    let job = world.submit(scenario.job(), scenario.work);
    let mut run = Run { scenario, world, cloud, buyer, job, calls: 0, bill: Bill::default() };
    match run.until_over() {
        Ok(()) => Ok(run.into_bill()),
        Err(error) => Err((run.world.now().since(Timestamp(0)), error)),
    }
}

struct Run<'a> {
    scenario: &'a Scenario<'a>,
    world: World,
    cloud: Cloud<'a>,
    buyer: AcquisitionPlugin,
    job: JobId,
    /// In this tick.
    calls: u64,
    bill: Bill,
}

impl Run<'_> {
    fn until_over(&mut self) -> Result<(), Error> {
        for tick in 0..self.scenario.horizon() {
            self.begin_tick(tick)?;
            let end = self.scenario.start_of(tick + 1);
            while let Some(time) = self.world.next_event().filter(|&time| time < end) {
                self.world.pass_time(time.max(self.world.now()));
                self.settle()?;
            }
            if self.world.is_done() && self.cloud.is_empty() {
                break;
            }
        }
        Ok(())
    }

    /// Work that ends just now counts, then spot is taken back, and only then is the policy asked.
    fn begin_tick(&mut self, tick: u32) -> Result<(), Error> {
        let now = self.scenario.start_of(tick);
        self.calls = 0;
        self.world.pass_time(now);
        self.answer_requests()?;
        let members = self.world.scheduler.job(self.job).into_iter().flat_map(Job::active_members);
        let working = members.filter(|m| m.launched.is_some()).map(|m| m.id).min();
        if let Some(member) = working {
            self.world.scheduler.handle(Input::Checkpointed(member, now));
        }
        let revoked = self.cloud.revoke(now);
        self.bill.revocations += u32::from(!revoked.is_empty());
        self.world.lose(revoked);
        self.settle()
    }

    fn settle(&mut self) -> Result<(), Error> {
        loop {
            self.answer_requests()?;
            let Some((funds, tidings)) = self.world.scheduler.take_acquisition_changes() else {
                return Ok(());
            };
            self.calls += 1;
            if self.calls > SPARE_CALLS + self.scenario.tick.as_secs() {
                return Err(Error::Restless(self.calls, self.scenario.tick));
            }
            let moves = self.buyer.decide(self.world.now(), funds, &tidings);
            let moves = moves.map_err(crate::Error::Plugin)?;
            self.bill.remarks.extend(moves.iter().filter_map(|step| match step {
                AcquisitionDecision::Warn(_, text) => Some(text.clone()),
                AcquisitionDecision::GiveUp(_, why) => Some(format!("it was given up: {why}")),
                _ => None,
            }));
            self.world.scheduler.acquire(moves)?;
        }
    }

    fn answer_requests(&mut self) -> Result<(), Error> {
        loop {
            self.world.settle()?;
            if let Some(job) = self.world.scheduler.job(self.job) {
                self.bill.changeovers = job.attempts.len() as u32;
            }
            let requests = self.world.take_requests();
            if requests.is_empty() {
                return Ok(());
            }
            for request in requests {
                self.cloud.answer(request, &mut self.world);
            }
        }
    }

    fn into_bill(self) -> Bill {
        let Scenario { spot_price, on_demand_price, tick, .. } = *self.scenario;
        let ticks =
            |spot| self.cloud.ticks_held(spot, self.scenario.start_of(self.scenario.horizon()));
        let (spot_ticks, on_demand_ticks) = (ticks(true), ticks(false));
        let per_hour = spot_ticks as f64 * spot_price + on_demand_ticks as f64 * on_demand_price;
        let finished = self.world.records().get(&self.job).and_then(|record| record.finished);
        let finished = finished.map(|time| time.since(Timestamp(0)));
        Bill {
            cost: per_hour * tick.as_secs_f64() / 3600.0,
            spot_ticks,
            on_demand_ticks,
            finished,
            met_deadline: finished.is_some_and(|time| time <= self.scenario.whole_deadline()),
            remarks: self.bill.remarks.into_iter().unique().collect(),
            ..self.bill
        }
    }
}
