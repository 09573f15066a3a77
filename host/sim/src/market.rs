//! Simulates one job with a deadline on a recorded spot market, under an acquisition policy.
//!
//! The accounting follows Wu et al., "Can't Be Late" (NSDI 2024). Spot is available in a tick if
//! there are enough machines for the whole gang. Each move costs a changeover in which no work is
//! done, no work is ever lost, and every tick in which a machine is held is billed in full.

mod cloud;
mod scenario;

use std::time::Duration;

use itertools::Itertools;
use schedhost_core::{
    AcquisitionDecision, AcquisitionError, Input, Job, JobId, Timestamp, format_duration,
};
use schedhost_sandbox::{AcquisitionPlugin, PlacementPlugin};

use self::cloud::SpotCloud;
pub use self::scenario::{MAX_INSTANCES, Scenario, ScenarioError};
use crate::{Delays, World};

/// How often a policy may be called in one tick, beyond once for each of its seconds.
const EXTRA_CALLS: u64 = 1000;

/// The cost and the outcome of a market simulation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bill {
    /// The cost of all instances, in dollars.
    pub cost: f64,
    /// The ticks billed at the spot price, summed over the instances.
    pub spot_ticks: u64,
    pub on_demand_ticks: u64,
    /// When the job finished, measured from the start of the window. It is `None` for a job that
    /// is so late that the simulation ends first.
    pub finished: Option<Duration>,
    pub met_deadline: bool,
    /// How often the gang was put on new machines, the first time included.
    pub changeovers: u32,
    pub revocations: u32,
    /// The policy's warnings, and why it gave up, if it did.
    pub remarks: Vec<String>,
}

/// Why a simulation could not continue. Each message is written to follow the policy's name.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    World(#[from] crate::Error),
    #[error("was overruled: {0}")]
    Refused(#[from] AcquisitionError),
    #[error("never becomes idle: it was called {0} times within \
        {span}", span = format_duration(*.1))]
    TooManyCalls(u64, Duration),
}

/// Runs a scenario that has passed its [`check`](Scenario::check). There are no owned machines,
/// so any placement policy will do. An error is returned together with its simulated time.
pub fn run(
    scenario: &Scenario,
    placement: PlacementPlugin,
    acquisition: AcquisitionPlugin,
) -> Result<Bill, (Duration, Error)> {
    let start = scenario.changeover;
    let resume = scenario.changeover;
    let mut world =
        World::new(Timestamp(0), placement, Delays { start, resume, ..Delays::default() });
    let cloud = SpotCloud::open(scenario, &mut world.scheduler);
    let job = world.submit(scenario.job(), scenario.work);
    let mut simulation =
        Simulation { scenario, world, cloud, acquisition, job, calls: 0, bill: Bill::default() };
    match simulation.run_ticks() {
        Ok(()) => Ok(simulation.into_bill()),
        Err(error) => Err((simulation.world.now().since(Timestamp(0)), error)),
    }
}

struct Simulation<'a> {
    scenario: &'a Scenario<'a>,
    world: World,
    cloud: SpotCloud<'a>,
    acquisition: AcquisitionPlugin,
    job: JobId,
    /// The number of calls to the acquisition policy in the current tick.
    calls: u64,
    bill: Bill,
}

impl Simulation<'_> {
    fn run_ticks(&mut self) -> Result<(), Error> {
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

    /// Starts a tick. Work that ends at this instant is counted first, then spot machines are
    /// revoked, and only then is the policy consulted.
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
            let Some((budget, changes)) = self.world.scheduler.take_acquisition_changes() else {
                return Ok(());
            };
            self.calls += 1;
            if self.calls > EXTRA_CALLS + self.scenario.tick.as_secs() {
                return Err(Error::TooManyCalls(self.calls, self.scenario.tick));
            }
            let decisions = self.acquisition.decide(self.world.now(), budget, &changes);
            let decisions = decisions.map_err(crate::Error::Plugin)?;
            self.bill.remarks.extend(decisions.iter().filter_map(|decision| match decision {
                AcquisitionDecision::Warn(_, text) => Some(text.clone()),
                AcquisitionDecision::GiveUp(_, why) => Some(format!("it was given up: {why}")),
                _ => None,
            }));
            self.world.scheduler.acquire(decisions)?;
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
        let spot_ticks = ticks(true);
        let on_demand_ticks = ticks(false);
        let per_hour = spot_ticks as f64 * spot_price + on_demand_ticks as f64 * on_demand_price;
        let finished = self.world.records().get(&self.job).and_then(|record| record.finished);
        let finished = finished.map(|time| time.since(Timestamp(0)));
        Bill {
            cost: per_hour * tick.as_secs_f64() / 3600.0,
            spot_ticks,
            on_demand_ticks,
            finished,
            met_deadline: finished.is_some_and(|time| time <= self.scenario.effective_deadline()),
            remarks: self.bill.remarks.into_iter().unique().collect(),
            ..self.bill
        }
    }
}
