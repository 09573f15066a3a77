//! An acquisition policy that runs each job on spot machines as far as its deadline allows, and on
//! demand otherwise.

mod controller;
mod gang;
mod history;
mod quotes;
mod rule;
#[cfg(test)]
mod tests;
mod timings;

use std::collections::BTreeMap;

use schedhost_sdk::{
    JobId,
    acquisition::{Buyer, Job, Marketplace, Rental, Span},
};
use serde::Deserialize;

use crate::{controller::JobController, rule::Rule};

/// The policy's settings. A job may give the same keys in its `params.deadline`.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Terms {
    rule: Option<Rule>,
    /// The least time that a move to new machines is assumed to take.
    changeover: Option<Span>,
    /// The most work that a revocation undoes.
    checkpoint_gap: Option<Span>,
    /// How long before its deadline a job aims to end.
    margin: Option<Span>,
    /// The time between two checks of the market.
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
    controllers: BTreeMap<JobId, JobController>,
}

impl From<Terms> for Deadline {
    fn from(settings: Terms) -> Self {
        Self { settings, controllers: BTreeMap::new() }
    }
}

impl Buyer for Deadline {
    fn acquire(&mut self, market: &mut Marketplace) {
        market.release_where(Rental::is_idle);
        let mut jobs: Vec<_> = market.jobs().cloned().collect();
        // The most urgent jobs ask first, because the budget may not cover all jobs.
        jobs.sort_by_key(|job| {
            (-i64::from(job.priority), job.progress.deadline.unwrap_or(u64::MAX))
        });
        let mut known = std::mem::take(&mut self.controllers);
        for job in jobs {
            let new = || Terms::of(&job, self.settings).map(JobController::new);
            match known.remove(&job.id).map_or_else(new, Ok) {
                Ok(mut controller) => {
                    controller.step(market, &job);
                    self.controllers.insert(job.id, controller);
                }
                Err(problem) if job.started.is_none() => market.give_up(job.id, problem),
                Err(problem) => market.warn(job.id, "params", problem),
            }
        }
    }
}

schedhost_sdk::export_acquisition!(Deadline);
