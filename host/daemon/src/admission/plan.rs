//! Describes what a run would rent: its prices, its traffic, its leases and its stopped disks.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, bail};
use itertools::Itertools;
use schedhost_core::{
    ASSUMED_MODEL_BYTES, Budget, CloudRules, Enforcer, JobSpec, Rental, Role, SlotAssignment,
    Traffic, dollars, format_duration,
};

/// What some jobs would rent if there were no owned machines, and nothing else were rented.
pub(super) struct Plan {
    pub specs: Vec<JobSpec>,
    /// For each job, the reason why it could rent nothing, if that is the case.
    pub obstacles: Vec<Option<String>>,
    pub rentals: Vec<Rental>,
    /// The rules of each cloud that the jobs may rent from.
    pub rules: BTreeMap<String, CloudRules>,
    /// Each cloud that refuses searches for now, with its reason. Jobs wait for such a cloud.
    pub busy_clouds: BTreeMap<String, String>,
    pub budget: Budget,
    /// The dollars that the state folder has spent so far.
    pub spent: f64,
}

impl Plan {
    fn spec_of(&self, assignment: &SlotAssignment) -> Option<&JobSpec> {
        self.specs.get(job_index(assignment))
    }

    /// Returns the role that a machine is rented for.
    pub fn role_of(&self, rental: &Rental) -> Option<&Role> {
        let assignment = rental.assignments.first()?;
        self.spec_of(assignment)?.role_of(assignment.slot)
    }

    pub fn is_free(&self) -> bool {
        let Self { obstacles, rentals, .. } = self;
        obstacles.iter().all(Option::is_none)
            && !rentals.is_empty()
            && rentals.iter().all(|rental| rental.price == 0.0)
    }

    /// Fails if a job could rent nothing, and has neither another machine nor a time to wait.
    pub fn check_obstacles(&self) -> Result<()> {
        for (spec, obstacle) in self.specs.iter().zip(&self.obstacles) {
            if let Some(why) =
                obstacle.as_ref().filter(|_| spec.rents_all && spec.max_wait.is_none())
            {
                bail!("nothing was rented for job {}: {}", spec.name, why);
            }
        }
        Ok(())
    }

    pub fn busy_cloud_warnings(&self) -> Vec<String> {
        let warning =
            |(cloud, why)| format!("{cloud} cannot be searched for now, so jobs may wait: {why}");
        self.busy_clouds.iter().map(warning).collect()
    }

    pub fn unused_gpu_warning(&self) -> Option<String> {
        let has_unused_gpus = |rental: &Rental| {
            rental.cloud_offer.offer.gpus > 0
                && self.role_of(rental).is_some_and(|role| role.needs.gpus == 0)
        };
        let warning =
            "a job that asks for no GPU sees none, even of those that it pays for; see --gpus";
        self.rentals.iter().any(has_unused_gpus).then(|| warning.into())
    }

    /// Returns a warning for each job that may outlast its lease. Fails if a job is expected to
    /// outlast it, and would then lose all of its work.
    pub fn check_leases(&self) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for (index, spec) in self.specs.iter().enumerate() {
            let limit = self.planned_limit(index).or_else(|| configured_limit(spec, &self.rules));
            let (Some(needed), Some((available, remedy))) = (spec.run_time(), limit) else {
                continue;
            };
            if needed <= available {
                continue;
            }
            let is_expected = spec.estimate == Some(needed);
            let problem = format!(
                "job {} has `{}` {}, and its machine can run it for only {}",
                spec.name,
                if is_expected { "estimate" } else { "max_run" },
                format_duration(needed),
                format_duration(available)
            );
            let saves = spec.checkpoint.is_some() || spec.local_sgd.is_some();
            if is_expected && spec.rents_all && !saves {
                bail!("nothing was rented: {problem}; {remedy}, or give the job a `checkpoint`");
            }
            warnings.push(format!("{problem}; {remedy}"));
        }
        Ok(warnings.into_iter().unique().collect())
    }

    /// Returns how long a job's planned machines can run it, and how the user can get more time.
    fn planned_limit(&self, index: usize) -> Option<(Duration, String)> {
        let serves_job = |rental: &&Rental| {
            rental.assignments.iter().any(|assignment| job_index(assignment) == index)
        };
        let rentals = self.rentals.iter().filter(serves_job);
        let leases = rentals.filter_map(|rental| Some((rental, rental.lease?)));
        let (rental, lease) = leases.min_by_key(|(_, lease)| lease.wind_down)?;
        let lifetime = lease.expiry.since(rental.times.ordered);
        let remedy = if lease.cut_by_budget {
            "raise `total` in [budget], or rent fewer machines at a time".into()
        } else if rental.cloud_offer.offer.lasts.is_some_and(|lasts| lasts <= lifetime) {
            "its provider offers it for no longer, so ask for another GPU".into()
        } else {
            format!("raise `expiry` in [clouds.{}]", rental.cloud_offer.cloud)
        };
        Some((lease.wind_down.since(rental.times.ordered), remedy))
    }

    /// Returns the sentences that follow the table of rentals.
    pub fn notes(&self) -> Vec<String> {
        let Self { rentals, budget, spent, .. } = self;
        let mut lines = Vec::new();
        if rentals.is_empty() {
            lines.push("Nothing would be rented just now, but machines may be later.".into());
        } else {
            lines.push(self.describe_cost());
            lines.extend(self.describe_model_size());
        }
        if self.specs.iter().any(|spec| !spec.rents_all) {
            lines.push("Your own machines are used first, so it may be less.".into());
        }
        lines.extend(budget.total.map(|total| {
            format!("Of the budget of {}, {} has been spent.", dollars(total), dollars(*spent))
        }));
        lines.push("Keep this computer awake: rounds and replacements need it.".into());
        for (cloud, rules) in &self.rules {
            let own =
                rentals.iter().filter(|rental| rental.cloud_offer.cloud == *cloud).collect_vec();
            lines.extend(describe_absence(cloud, rules.unattended, &own));
        }
        lines
    }

    fn describe_cost(&self) -> String {
        let sum = |figure: fn(&Rental) -> f64| dollars(self.rentals.iter().map(figure).sum());
        format!(
            "That is {} an hour, and about {} for traffic. With stopped disks, {} is reserved up \
             to the expiry.",
            sum(|rental| rental.price),
            sum(Rental::traffic_estimate),
            sum(|rental| rental.reservation(rental.times.ordered)),
        )
    }

    /// Says which model size the traffic estimate assumes, if that is a guess that affects the
    /// cost.
    fn describe_model_size(&self) -> Option<String> {
        let is_guessed = |rental: &Rental| {
            let specs = rental.assignments.iter().filter_map(|assignment| self.spec_of(assignment));
            let mut guesses = specs.filter(|spec| spec.model_bytes.is_none());
            guesses.any(|spec| spec.running_traffic() != Traffic::default())
                && rental.cloud_offer.offer.outbound_price > 0.0
        };
        self.rentals.iter().any(is_guessed).then(|| {
            let megabytes = ASSUMED_MODEL_BYTES / 1_000_000;
            format!("The traffic assumes a model of {megabytes} MB; set `model_size` if it is not.")
        })
    }
}

/// Returns the index of an assignment's job. A quote numbers its jobs from 1 in the order given.
fn job_index(assignment: &SlotAssignment) -> usize {
    assignment.job.0 as usize - 1
}

/// Returns the time limit and remedy for a job that must wait for its machines. The limit is the
/// longest `expiry` of the job's clouds, if each has one.
fn configured_limit(
    spec: &JobSpec,
    rules: &BTreeMap<String, CloudRules>,
) -> Option<(Duration, String)> {
    let limit = |cloud: &String| {
        let rules = rules.get(cloud)?;
        let remedy = format!("raise `expiry` in [clouds.{cloud}]");
        (!rules.jobs_may_outlast_expiry).then_some((rules.expiry, remedy))
    };
    let limits = spec.roles.iter().flat_map(|role| &role.requirements.clouds).map(limit);
    limits.collect::<Option<Vec<_>>>()?.into_iter().max()
}

/// Describes what happens to one cloud's machines while the host is away.
fn describe_absence(cloud: &str, unattended: Duration, rentals: &[&Rental]) -> Option<String> {
    if rentals.iter().any(|rental| rental.cloud_offer.offer.enforcer == Enforcer::Nobody) {
        return Some(format!("Nothing ends a machine of {cloud} while this computer is offline."));
    }
    let leases = rentals.iter().filter_map(|rental| rental.lease);
    let reserved = leases.map(|lease| lease.end().since(lease.expiry)).min()?;
    let daily: f64 =
        rentals.iter().map(|rental| rental.cloud_offer.offer.stopped_price * 24.0).sum();
    Some(format!(
        "On {cloud}, a machine stops itself and keeps its results at its expiry. It also does so \
         after {} with no work and no contact from the scheduler, as when this computer is off. \
         Stopped disks go on billing ({} a day, reserved for {} past the expiry) until \
         `schedhost wait` or `schedhost down`.",
        format_duration(unattended),
        dollars(daily),
        format_duration(reserved)
    ))
}
