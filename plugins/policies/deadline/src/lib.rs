mod gang;
mod history;
mod pace;
mod pursuit;
mod quotes;
mod rule;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use schedhost_sdk::{
    JobId,
    acquisition::{Buyer, Job, Marketplace, Rental, Span},
};
use serde::Deserialize;

use crate::{pursuit::Pursuit, rule::Rule};

/// The settings, and the same keys in a job's `params.deadline`.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Terms {
    rule: Option<Rule>,
    /// The least that a move to new machines is taken to cost.
    changeover: Option<Span>,
    /// The most work that a revocation undoes.
    checkpoint_gap: Option<Span>,
    /// How long before the deadline it aims to end.
    margin: Option<Span>,
    /// The time between two looks at the market.
    tick: Option<Span>,
}

impl Terms {
    fn of(job: &Job, settings: Self) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Params {
            #[serde(default)]
            deadline: Terms,
        }
        let own = job.read_params::<Params>()?.deadline;
        Ok(Self {
            rule: settings.rule.or(own.rule),
            changeover: settings.changeover.or(own.changeover),
            checkpoint_gap: settings.checkpoint_gap.or(own.checkpoint_gap),
            margin: settings.margin.or(own.margin),
            tick: settings.tick.or(own.tick),
        })
    }
}

#[derive(Deserialize)]
#[serde(from = "Terms")]
struct Deadline {
    settings: Terms,
    pursuits: BTreeMap<JobId, Pursuit>,
}

impl From<Terms> for Deadline {
    fn from(settings: Terms) -> Self {
        Self { settings, pursuits: BTreeMap::new() }
    }
}

impl Buyer for Deadline {
    fn acquire(&mut self, market: &mut Marketplace) {
        market.release_where(Rental::is_idle);
        let mut jobs: Vec<_> = market.jobs().cloned().collect();
        // Where the budget cannot house them all, the most urgent ask first.
        jobs.sort_by_key(|job| {
            (-i64::from(job.priority), job.progress.deadline.unwrap_or(u64::MAX))
        });
        let mut known = std::mem::take(&mut self.pursuits);
        for job in jobs {
            let new = || Terms::of(&job, self.settings).map(Pursuit::new);
            match known.remove(&job.id).map_or_else(new, Ok) {
                Ok(mut pursuit) => {
                    pursuit.step(market, &job);
                    self.pursuits.insert(job.id, pursuit);
                }
                Err(problem) if job.started.is_none() => market.give_up(job.id, problem),
                Err(problem) => market.warn(job.id, "params", problem),
            }
        }
    }
}

schedhost_sdk::export_acquisition!(Deadline);
