//! The rules themselves: from where a job stands to what it should run on. Times are milliseconds.

use schedhost_sdk::acquisition::{MINUTE, hours};

use crate::history::History;

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    #[default]
    Reserve,
    /// From Wu et al., "Can't Be Late", NSDI 2024, as is `Greedy`.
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

/// Where a job stands that is idle or on demand. One that is on spot stays there.
pub struct Standing<'a> {
    pub mode: Mode,
    /// Since it was submitted.
    pub elapsed: f64,
    /// From its submission to its deadline.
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

impl Standing<'_> {
    pub fn slack(&self) -> f64 {
        self.allowed - self.elapsed - self.left
    }

    /// The slack that it takes to try spot, lose it, and still get to on-demand in time.
    fn net(&self) -> f64 {
        2.0 * self.changeover + self.exposure
    }

    /// Whether it could do without on-demand until the next decision, and still be in time.
    fn is_safe(&self) -> bool {
        let idling = if self.history.is_up() { 0.0 } else { self.changeover + self.tick };
        self.slack() >= self.net().max(idling)
    }

    /// Whether it would be behind an even pace `ahead` from now, if it did no more work.
    fn lags(&self, ahead: f64) -> bool {
        (self.work - self.left) * self.allowed < (self.elapsed + ahead) * self.work
    }

    /// The slack to keep for moving to spot and back in the spells to come: more with more work
    /// left, with slower moves, and in a market that comes and goes often.
    fn reserve(&self) -> f64 {
        let slowness = self.changeover / (12 * MINUTE) as f64;
        let losses = 5.0 * self.history.losses_per_hour();
        0.3 * self.left * slowness.sqrt() * losses.sqrt().sqrt()
    }

    /// Whether to go on waiting for spot. Most gaps are short, and waiting one out saves two
    /// moves, so a gap's first minutes may have most of the reserve.
    fn can_wait(&self) -> bool {
        let is_young = (self.history.age() as f64) < 5.0 * self.changeover;
        let overshoot = (self.tick - self.changeover).max(0.0);
        self.slack() - overshoot >= self.net() + self.reserve() * if is_young { 0.25 } else { 1.0 }
    }

    /// Whether to leave on-demand for spot. A spell that has lasted is likely to last, so it must
    /// first prove itself: for longer if slack is scarce, spells have been short or spot saves little.
    fn trusts_spot(&self) -> bool {
        let break_even = self.changeover * (1.0 + self.discount) / (1.0 - self.discount);
        let scarcity = (self.net() + self.reserve()) / self.slack().max(1.0);
        let brevity = 2.0 / hours(self.history.mean_spell());
        let proof = 0.6 * break_even * (scarcity * brevity).sqrt() + self.exposure;
        let proof = proof.max(self.history.distrust() as f64);
        self.history.age() as f64 >= proof && self.left > 1.55 * break_even + self.exposure
    }
}

impl Rule {
    pub fn decide(self, job: &Standing) -> Mode {
        let (is_up, is_on_demand) = (job.history.is_up(), job.mode == Mode::OnDemand);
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
