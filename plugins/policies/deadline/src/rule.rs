//! The rules that choose what a job should run on, given its progress. Times are in milliseconds.

use schedhost_sdk::acquisition::{MINUTE, hours};

use crate::history::History;

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    #[default]
    Reserve,
    /// This rule and `Greedy` come from Wu et al., "Can't Be Late", NSDI 2024.
    #[serde(alias = "uniform_progress")]
    UniformProgress,
    Greedy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Mode {
    #[default]
    Idle,
    Spot,
    OnDemand,
}

/// The progress of a job that is idle or on demand. The rules never move a job off spot.
pub struct JobState<'a> {
    pub mode: Mode,
    /// The time since the job was submitted.
    pub elapsed: f64,
    /// The time from the job's submission to its deadline.
    pub allowed: f64,
    pub work: f64,
    /// The work that a move now would leave to do.
    pub left: f64,
    pub changeover: f64,
    /// The time until the next decision.
    pub tick: f64,
    /// The work that one revocation may undo.
    pub exposure: f64,
    /// The spot price as a share of the on-demand price.
    pub discount: f64,
    pub history: &'a History,
}

impl JobState<'_> {
    pub fn slack(&self) -> f64 {
        self.allowed - self.elapsed - self.left
    }

    /// Returns the slack that it takes to try spot, lose it, and still finish on demand in time.
    fn safety_margin(&self) -> f64 {
        2.0 * self.changeover + self.exposure
    }

    /// Returns whether the job can do without on-demand until the next decision and be in time.
    fn is_safe(&self) -> bool {
        let idling = if self.history.is_up() { 0.0 } else { self.changeover + self.tick };
        self.slack() >= self.safety_margin().max(idling)
    }

    /// Returns whether the job would be behind uniform progress after idling for `ahead`.
    fn lags(&self, ahead: f64) -> bool {
        (self.work - self.left) * self.allowed < (self.elapsed + ahead) * self.work
    }

    /// Returns the slack to keep for later moves to spot and back. It grows with the work left,
    /// with the time that a move takes, and with how often spot becomes unavailable.
    fn reserve(&self) -> f64 {
        let slowness = self.changeover / (12 * MINUTE) as f64;
        let losses = 5.0 * self.history.losses_per_hour();
        0.3 * self.left * slowness.sqrt() * losses.sqrt().sqrt()
    }

    /// Returns whether to go on waiting for spot. Most outages are short, and waiting one out saves
    /// two moves, so the first minutes of an outage may use most of the reserve.
    fn can_wait(&self) -> bool {
        let is_young = (self.history.age() as f64) < 5.0 * self.changeover;
        let overshoot = (self.tick - self.changeover).max(0.0);
        self.slack() - overshoot
            >= self.safety_margin() + self.reserve() * if is_young { 0.25 } else { 1.0 }
    }

    /// Returns whether to leave on-demand for spot. Spot that has lasted is likely to last, so it
    /// must first stay available for a while. That time is longer if slack is scarce, if earlier
    /// periods were short, or if spot saves little.
    fn trusts_spot(&self) -> bool {
        let break_even = self.changeover * (1.0 + self.discount) / (1.0 - self.discount);
        let scarcity = (self.safety_margin() + self.reserve()) / self.slack().max(1.0);
        let brevity = 2.0 / hours(self.history.mean_uptime());
        let required_uptime = 0.6 * break_even * (scarcity * brevity).sqrt() + self.exposure;
        let required_uptime = required_uptime.max(self.history.retry_delay() as f64);
        self.history.age() as f64 >= required_uptime
            && self.left > 1.55 * break_even + self.exposure
    }
}

impl Rule {
    pub fn decide(self, job: &JobState) -> Mode {
        let is_up = job.history.is_up();
        let is_on_demand = job.mode == Mode::OnDemand;
        let needs_on_demand = match self {
            _ if !job.is_safe() => true,
            Self::Greedy => is_on_demand,
            Self::UniformProgress if is_on_demand => !is_up || job.lags(2.0 * job.changeover),
            Self::UniformProgress => !is_up && job.lags(0.0),
            Self::Reserve if job.discount >= 1.0 => true,
            Self::Reserve if is_on_demand => !(is_up && job.trusts_spot()),
            Self::Reserve => !is_up && !job.can_wait(),
        };
        match (needs_on_demand, is_up) {
            (true, _) => Mode::OnDemand,
            (false, true) => Mode::Spot,
            (false, false) => Mode::Idle,
        }
    }
}
