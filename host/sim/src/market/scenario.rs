//! The parameters of a market simulation: the availability trace, the job and the prices.

use std::time::Duration;

use schedhost_core::{
    Checkpoint, JobSpec, Needs, RentalRequirements, Role, Timestamp, WHOLE, format_duration,
};
use serde_json::{Map, json};

pub(super) const CLOUD: &str = "market";
pub const MAX_INSTANCES: u32 = 256;
const MAX_TICKS: u32 = 100_000;

#[derive(Clone, Copy, Debug)]
pub struct Scenario<'a> {
    /// The length of one tick of the trace, which must not be zero.
    pub tick: Duration,
    /// How many spot machines are available in each tick.
    pub counts: &'a [u32],
    /// The tick at which the job is submitted.
    pub start_tick: usize,
    /// How many machines the job needs at once.
    pub instances: u32,
    /// How long the job runs if it is never interrupted.
    pub work: Duration,
    pub deadline: Duration,
    /// The time after each move to other machines that is paid for, and in which no work is done.
    pub changeover: Duration,
    /// The price of one spot instance, in dollars per hour.
    pub spot_price: f64,
    pub on_demand_price: f64,
}

/// Why a scenario cannot be run.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ScenarioError {
    #[error("the {what} is {ticks} ticks long, and the limit is {MAX_TICKS}; shorten it")]
    TooLong { what: &'static str, ticks: u32 },
    #[error("the deadline is shorter than the trace's tick of {}", format_duration(*.0))]
    WithinOneTick(Duration),
    #[error("the deadline is {needs} ticks long, and the trace has only {has}; shorten it")]
    ShortTrace { needs: usize, has: usize },
    #[error(
        "the trace would end before the deadline; with this deadline, start by tick {last} at the \
         latest"
    )]
    LateStart { last: usize },
}

impl Scenario<'_> {
    pub fn check(&self) -> Result<(), ScenarioError> {
        let spans =
            [("deadline", self.deadline), ("work", self.work), ("changeover", self.changeover)];
        for (what, ticks) in spans.map(|(what, span)| (what, self.ticks_in(span))) {
            if ticks > MAX_TICKS {
                return Err(ScenarioError::TooLong { what, ticks });
            }
        }
        let deadline_ticks = self.ticks_in(self.deadline) as usize;
        if deadline_ticks == 0 {
            return Err(ScenarioError::WithinOneTick(self.tick));
        }
        let trace_ticks = self.counts.len();
        match trace_ticks.checked_sub(deadline_ticks) {
            None => Err(ScenarioError::ShortTrace { needs: deadline_ticks, has: trace_ticks }),
            Some(last) if self.start_tick > last => Err(ScenarioError::LateStart { last }),
            Some(_) => Ok(()),
        }
    }

    /// Returns the deadline, rounded down to whole ticks.
    pub fn effective_deadline(&self) -> Duration {
        self.tick * self.ticks_in(self.deadline)
    }

    /// Returns the number of whole ticks in `span`.
    pub fn ticks_in(&self, span: Duration) -> u32 {
        (span.as_millis() / self.tick.as_millis().max(1)).try_into().unwrap_or(u32::MAX)
    }

    pub(super) fn start_of(&self, tick: u32) -> Timestamp {
        Timestamp(0) + self.tick * tick
    }

    /// Returns how many ticks to simulate, which is enough for a job that starts at its deadline.
    pub(super) fn horizon(&self) -> u32 {
        // The extra ticks make up for rounding down, and let the last step be seen.
        self.ticks_in(self.deadline + self.changeover + self.work) + 2
    }

    /// Returns whether the whole gang can get spot machines. None exist after the trace ends.
    pub(super) fn has_spot(&self, now: Timestamp) -> bool {
        let tick = self.start_tick + self.ticks_in(now.since(Timestamp(0))) as usize;
        self.counts.get(tick).is_some_and(|&count| count >= self.instances)
    }

    /// Builds the job. Its params tell a policy what it would otherwise have to measure or guess.
    pub(super) fn job(&self) -> JobSpec {
        let role = Role {
            name: "main".into(),
            slots: self.instances,
            needs: Needs { cpus: WHOLE, gpus: 1, gpu_share: WHOLE, ..Needs::default() },
            requirements: RentalRequirements {
                clouds: vec![CLOUD.into()],
                spot: true,
                ..RentalRequirements::default()
            },
            ..Role::default()
        };
        // No work is lost in this simulation, and the policy needs no margin for finishing early.
        let deadline_params = json!({
            "changeover": self.changeover.as_secs_f64(),
            "tick": self.tick.as_secs_f64(),
            "checkpoint_gap": 0,
            "margin": 0,
        });
        JobSpec {
            name: "simulated".into(),
            roles: vec![role],
            params: Map::from_iter([("deadline".into(), deadline_params)]),
            checkpoint: Some(Checkpoint { path: "checkpoint".into(), every: self.tick }),
            estimate: Some(self.work),
            deadline: Some(self.effective_deadline()),
            ..JobSpec::default()
        }
    }
}
