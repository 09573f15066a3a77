//! An acquisition policy that runs each job on spot machines as far as its deadline allows, and on
//! demand otherwise.

mod controller;
mod gang;
mod history;
mod mode_chooser;
mod quotes;
mod rule;
mod settings;
#[cfg(test)]
mod tests;
mod timings;

use std::collections::BTreeMap;

use schedhost_sdk::{
    JobId,
    acquisition::{Buyer, Marketplace, Rental},
};
use serde::Deserialize;

use crate::{controller::JobController, settings::Settings};

#[derive(Deserialize)]
#[serde(from = "Settings")]
struct Deadline {
    settings: Settings,
    controllers: BTreeMap<JobId, JobController>,
}

impl From<Settings> for Deadline {
    fn from(settings: Settings) -> Self {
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
            let new = || self.settings.for_job(&job).map(JobController::new);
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
