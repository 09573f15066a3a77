//! The policy's settings.

use schedhost_sdk::acquisition::{Job, MINUTE, SECOND, Span};
use serde::Deserialize;

use crate::rule::Rule;

/// The policy's settings. A job may give the same keys in its `params.deadline`.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub rule: Option<Rule>,
    /// The least time that a move to new machines is assumed to take.
    pub changeover: Option<Span>,
    /// The most work that a revocation undoes.
    pub checkpoint_gap: Option<Span>,
    /// How long before its deadline a job aims to end.
    pub margin: Option<Span>,
    /// The time between two checks of the market.
    tick: Option<Span>,
}

impl Settings {
    pub fn tick(&self) -> u64 {
        self.tick.map_or(MINUTE, |tick| tick.0.max(SECOND))
    }

    /// Fills the keys that these settings leave out from the job's `params.deadline`.
    pub fn for_job(self, job: &Job) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Params {
            #[serde(default)]
            deadline: Settings,
        }
        let own = job.read_params::<Params>()?.deadline;
        Ok(Self {
            rule: self.rule.or(own.rule),
            changeover: self.changeover.or(own.changeover),
            checkpoint_gap: self.checkpoint_gap.or(own.checkpoint_gap),
            margin: self.margin.or(own.margin),
            tick: self.tick.or(own.tick),
        })
    }
}
