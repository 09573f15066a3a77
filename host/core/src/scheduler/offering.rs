//! Decides which queued jobs are offered to the policy. A job that could not start even on an idle
//! fleet is withheld, so that it does not hold up other jobs.

use std::{sync::Arc, time::Duration};

use itertools::Itertools;

use super::{
    JobEntry, Scheduler, Timer,
    shapes::{Feasibility, Shape},
};
use crate::{Ending, JobId, JobSpec, Level, Link, Stage, State, Timestamp, WHOLE, ledger::Devices};

/// How long a job waits for machines that are being connected for the first time, although it
/// fits on those that have answered. Otherwise a gang would crowd onto whichever was quickest.
const GANG_CONNECT_GRACE: Duration = Duration::from_secs(5);
const SOLO_CONNECT_GRACE: Duration = Duration::from_secs(1);

/// The reason why a queued job is not offered to the policy, apart from a sweep's cap.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hold {
    Dependencies,
    Secrets,
    Machines,
    ConnectGrace,
    ForeignDevices,
}

impl Scheduler {
    /// Returns why a job, or one of its slots, is not running.
    pub fn why_waiting(&self, id: JobId) -> Option<String> {
        let entry @ JobEntry { job, .. } = self.jobs.get(&id)?;
        let vacant = job.vacant_slots();
        let is_preparing = job.active_members().any(|member| member.stage == Stage::Preparing);
        let why = match self.hold(entry) {
            Some(Hold::Secrets) if is_preparing || !vacant.is_empty() => {
                let names = entry.missing_secrets.join(", ");
                format!("waits for the secret {names}; set it, and run `schedhost resume {id}`")
            }
            _ if vacant.is_empty() => {
                let why_unreachable =
                    self.why_unreachable(job).map(|why| format!("waits for a machine: {why}"));
                return why_unreachable.or_else(|| self.why_waiting_externally(job));
            }
            None if let Some(why) =
                self.why_waiting_for_rentals(entry).filter(|_| entry.offered) =>
            {
                why
            }
            _ if job.state() == State::Running => {
                self.why_waiting_for_rentals(entry).unwrap_or_else(|| {
                    let mut names = vacant.iter().map(|&slot| job.spec.slot_name(slot));
                    format!("waits for room for {}", names.join(", "))
                })
            }
            Some(Hold::Dependencies) => {
                format!("waits for job {} to succeed", entry.awaiting.iter().join(", "))
            }
            Some(Hold::ForeignDevices) => "waits for a GPU".into(),
            Some(_) => format!("waits for a machine: {}", self.describe_candidates(&job.spec)),
            None if entry.offered => entry.explanation.clone().unwrap_or_else(|| {
                "waits behind other jobs; a higher priority would go first".into()
            }),
            None => {
                let cap =
                    job.sweep.as_ref().and_then(|sweep| sweep.max_parallel).unwrap_or_default();
                format!("waits its turn in a sweep that runs {cap} at a time")
            }
        };
        let in_use = self.foreign_devices(&job.spec);
        let remedy = "a machine's `ignore_gpu_processes` lets jobs share a GPU with such a process";
        let remedy = (!in_use.is_empty()).then(|| remedy.to_owned());
        Some([why].into_iter().chain(in_use).chain(remedy).join("; "))
    }

    pub(super) fn secrets_missing(&mut self, id: JobId, names: Vec<String>) {
        if let Some(entry) = self.jobs.get_mut(&id) {
            entry.missing_secrets = names;
            self.dirty_jobs.insert(id);
            self.review(id);
        }
    }

    /// Reviews the queued jobs that a change in the fleet may affect.
    pub(super) fn review_queue(&mut self) {
        for id in self.shapes.outdated(|spec| self.fleet_hold(spec)) {
            self.review(id);
        }
    }

    /// Offers a queued job to the policy, or withdraws it. If that frees a place in the job's
    /// sweep, the next job in line is reviewed too.
    pub(super) fn review(&mut self, id: JobId) {
        let mut next = Some(id);
        while let Some(id) = next.take() {
            if self.job(id).is_some_and(|job| job.state() == State::Queued && !job.is_admitted) {
                self.try_admit(id);
            }
            let Some(entry) = self.jobs.get(&id).filter(|entry| entry.job.state() == State::Queued)
            else {
                return self.shapes.forget(id);
            };
            let hold = self.hold(entry);
            let spec = &entry.job.spec;
            if let Some(until) = hold
                .filter(|hold| *hold == Hold::ConnectGrace)
                .and_then(|_| self.connect_grace_end(spec))
            {
                self.timers.insert((until, Timer::ConnectGrace(id)));
            }
            let feasibility = if entry.job.is_admitted && !spec.may_rent() {
                Feasibility::Shared(Shape(spec.clone()), self.fleet_hold(spec))
            } else {
                Feasibility::Own
            };
            self.shapes.insert(id, feasibility);
            if hold.is_some() {
                next = self.sweeps.leave(&entry.job);
            }
            let ready = hold.is_none() && self.sweeps.try_enter(&entry.job);
            if let Some(entry) = self.jobs.get_mut(&id) {
                let has_changed = entry.offered != ready;
                entry.offered = ready;
                if has_changed || entry.job.spec.may_rent() {
                    self.dirty_jobs.insert(id);
                }
            }
            if ready {
                self.place_if_delegated(id);
            }
        }
    }

    pub(super) fn leave_sweep(&mut self, id: JobId) {
        if let Some(next) = self.jobs.get(&id).and_then(|entry| self.sweeps.leave(&entry.job)) {
            self.review(next);
        }
    }

    fn hold(&self, JobEntry { job, awaiting, missing_secrets, .. }: &JobEntry) -> Option<Hold> {
        if !awaiting.is_empty() {
            Some(Hold::Dependencies)
        } else if !missing_secrets.is_empty() {
            Some(Hold::Secrets)
        } else if job.spec.may_rent() {
            // Nothing is rented in place of a machine that is about to answer.
            let mut owned = self.ledger.candidates(&job.spec);
            owned.any(|machine| machine.link == Link::Untried).then_some(Hold::Machines)
        } else if !job.is_admitted {
            Some(Hold::Machines)
        } else {
            self.fleet_hold(&job.spec)
        }
    }

    /// Returns why the fleet cannot take the job now, if it cannot. The result is cached for each
    /// [`Shape`], so it must depend on nothing else about the job.
    fn fleet_hold(&self, spec: &JobSpec) -> Option<Hold> {
        if !self.ledger.could_hold(spec, Devices::All) {
            Some(Hold::Machines)
        } else if !self.ledger.could_hold(spec, Devices::NotForeign) {
            Some(Hold::ForeignDevices)
        } else {
            self.connect_grace_end(spec).map(|_| Hold::ConnectGrace)
        }
    }

    /// Returns when the job's wait for machines that are still connecting ends, if it must wait.
    fn connect_grace_end(&self, spec: &JobSpec) -> Option<Timestamp> {
        let grace = if spec.slot_count() > 1 { GANG_CONNECT_GRACE } else { SOLO_CONNECT_GRACE };
        let until = self.ledger.last_arrival? + grace;
        (until > self.now && self.ledger.awaits_first_answer(spec)).then_some(until)
    }

    /// Admits a new job as soon as the fleet is found able to hold it. Fails the job if every
    /// machine has answered and it still does not fit.
    fn try_admit(&mut self, id: JobId) {
        let Some(spec) = self.job(id).map(|job| job.spec.clone()) else { return };
        let links = || self.ledger.candidates(&spec).map(|machine| &machine.link);
        let fits = |spec: &JobSpec| self.ledger.could_hold(spec, Devices::All);
        let accepted = if spec.may_rent() || fits(&spec) {
            spec.clone()
        } else if links().any(|link| *link == Link::Untried) {
            return;
        } else if let Some((reduced, note)) =
            reduced_specs(&spec).find(|(reduced, _)| fits(reduced))
        {
            self.note(id, Level::Info, note.into());
            Arc::new(reduced)
        } else {
            let some_down = links().any(|link| *link != Link::Up);
            if some_down && spec.max_wait.is_some() {
                return;
            }
            let needs = spec
                .roles
                .iter()
                .map(|role| format!("{} x ({})", role.slots, role.needs))
                .join(" and ");
            let fleet = self.describe_candidates(&spec);
            let ending = if some_down {
                Ending::failure(self.now, format!("no machine in reach can hold {needs}: {fleet}"))
            } else {
                let remedy = "ask for less, add a machine to schedhost.toml, or try it with --mock";
                let reason = format!("no machine could ever hold {needs}: {fleet}; {remedy}");
                Ending::refusal(self.now, reason)
            };
            return self.end_job(id, ending);
        };
        if let Some(JobEntry { job, .. }) = self.edit(id) {
            job.spec = accepted;
            job.is_admitted = true;
        }
    }
}

/// Returns the reduced specs that a job with optional GPUs accepts, best first, each with a note.
fn reduced_specs(spec: &JobSpec) -> impl Iterator<Item = (JobSpec, &'static str)> {
    let options = [
        (1, "too few GPUs for one each, so its workers share"),
        (0, "no suitable GPU, so it runs on CPUs"),
    ];
    let optional = spec.roles.iter().any(|role| role.needs.gpus_optional);
    options.into_iter().filter(move |_| optional).map(|(gpus, note)| {
        let mut reduced = spec.clone();
        for role in reduced.roles.iter_mut().filter(|role| role.needs.gpus_optional) {
            role.needs.gpus = gpus;
            role.needs.gpu_share = (WHOLE / role.slots.max(1)).max(1);
        }
        (reduced, note)
    })
}
