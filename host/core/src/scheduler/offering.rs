//! Which queued jobs the policy is offered. One that could not start even on an idle fleet is
//! withheld, so that it holds up no other.

use std::{sync::Arc, time::Duration};

use itertools::Itertools;

use super::{
    Entry, Scheduler, Timer,
    shapes::{Shape, Standing},
};
use crate::{Ending, JobId, JobSpec, Level, Link, Stage, State, Timestamp, WHOLE, ledger::Devices};

/// How long a job waits for machines that are being connected for the first time, although it
/// fits on those that have answered. Otherwise a gang would crowd onto whichever was quickest.
const GANG_MUSTER: Duration = Duration::from_secs(5);
const SOLO_MUSTER: Duration = Duration::from_secs(1);

/// What keeps a queued job from the policy, apart from a sweep's cap.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hold {
    Dependencies,
    Secrets,
    Machines,
    Muster,
    ForeignDevices,
}

impl Scheduler {
    /// Why a job, or one of its slots, is not running.
    pub fn why_waiting(&self, id: JobId) -> Option<String> {
        let entry @ Entry { job, .. } = self.jobs.get(&id)?;
        let vacant = job.vacant_slots();
        let is_preparing = job.active_members().any(|member| member.stage == Stage::Preparing);
        let why = match self.hold(entry) {
            Some(Hold::Secrets) if is_preparing || !vacant.is_empty() => {
                let names = entry.missing_secrets.join(", ");
                format!("waits for the secret {names}; set it, and run `schedhost resume {id}`")
            }
            _ if vacant.is_empty() => {
                let silence = self.silence(job).map(|why| format!("waits for a machine: {why}"));
                return silence.or_else(|| self.why_outside(job));
            }
            None if let Some(why) = self.why_unhoused(entry).filter(|_| entry.offered) => why,
            _ if job.state() == State::Running => self.why_unhoused(entry).unwrap_or_else(|| {
                let mut names = vacant.iter().map(|&slot| job.spec.slot_name(slot));
                format!("waits for room for {}", names.join(", "))
            }),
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
            self.untold.insert(id);
            self.review(id);
        }
    }

    /// After a change in the fleet.
    pub(super) fn review_queue(&mut self) {
        for id in self.shapes.outdated(|spec| self.fleet_hold(spec)) {
            self.review(id);
        }
    }

    /// Offers a queued job to the policy, or withdraws it; and so for any job of its sweep to which
    /// that gives a place.
    pub(super) fn review(&mut self, id: JobId) {
        let mut next = Some(id);
        while let Some(id) = next.take() {
            if self.job(id).is_some_and(|job| job.state() == State::Queued && !job.is_admitted) {
                self.vet(id);
            }
            let Some(entry) = self.jobs.get(&id).filter(|entry| entry.job.state() == State::Queued)
            else {
                return self.shapes.forget(id);
            };
            let (hold, spec) = (self.hold(entry), &entry.job.spec);
            if let Some(until) =
                hold.filter(|hold| *hold == Hold::Muster).and_then(|_| self.muster(spec))
            {
                self.timers.insert((until, Timer::Muster(id)));
            }
            let standing = match entry.job.is_admitted && !spec.may_rent() {
                true => Standing::Shared(Shape(spec.clone()), self.fleet_hold(spec)),
                false => Standing::Own,
            };
            self.shapes.file(id, standing);
            if hold.is_some() {
                next = self.sweeps.leave(&entry.job);
            }
            let ready = hold.is_none() && self.sweeps.try_enter(&entry.job);
            if self
                .jobs
                .get_mut(&id)
                .is_some_and(|entry| std::mem::replace(&mut entry.offered, ready) != ready)
                || self.job(id).is_some_and(|job| job.spec.may_rent())
            {
                self.untold.insert(id);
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

    fn hold(&self, Entry { job, awaiting, missing_secrets, .. }: &Entry) -> Option<Hold> {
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

    /// It may depend on nothing of a job but its [`Shape`].
    fn fleet_hold(&self, spec: &JobSpec) -> Option<Hold> {
        if !self.ledger.could_hold(spec, Devices::All) {
            Some(Hold::Machines)
        } else if !self.ledger.could_hold(spec, Devices::NotForeign) {
            Some(Hold::ForeignDevices)
        } else {
            self.muster(spec).map(|_| Hold::Muster)
        }
    }

    fn muster(&self, spec: &JobSpec) -> Option<Timestamp> {
        let patience = if spec.slot_count() > 1 { GANG_MUSTER } else { SOLO_MUSTER };
        let until = self.ledger.last_arrival? + patience;
        (until > self.now && self.ledger.awaits_any(spec)).then_some(until)
    }

    /// Accepts a new job as soon as the fleet is seen to hold it, and fails it once every machine
    /// has answered and it does not.
    fn vet(&mut self, id: JobId) {
        let Some(spec) = self.job(id).map(|job| job.spec.clone()) else { return };
        let links = || self.ledger.candidates(&spec).map(|machine| &machine.link);
        let fits = |spec: &JobSpec| self.ledger.could_hold(spec, Devices::All);
        let accepted = if spec.may_rent() || fits(&spec) {
            spec.clone()
        } else if links().any(|link| *link == Link::Untried) {
            return;
        } else if let Some((lesser, note)) = lesser_specs(&spec).find(|(lesser, _)| fits(lesser)) {
            self.note(id, Level::Info, note.into());
            Arc::new(lesser)
        } else {
            let some_down = links().any(|link| *link != Link::Up);
            if some_down && spec.max_wait.is_some() {
                return;
            }
            let needs = spec.roles.iter().map(|role| format!("{} x ({})", role.slots, role.needs));
            let (needs, fleet) = ({ needs }.join(" and "), self.describe_candidates(&spec));
            let ending = if some_down {
                Ending::failure(self.now, format!("no machine in reach can hold {needs}: {fleet}"))
            } else {
                let remedy = "ask for less, add a machine to schedhost.toml, or try it with --mock";
                let reason = format!("no machine could ever hold {needs}: {fleet}; {remedy}");
                Ending::refusal(self.now, reason)
            };
            return self.end_job(id, ending);
        };
        if let Some(Entry { job, .. }) = self.edit(id) {
            job.spec = accepted;
            job.is_admitted = true;
        }
    }
}

/// What a job with optional GPUs will settle for, best first.
fn lesser_specs(spec: &JobSpec) -> impl Iterator<Item = (JobSpec, &'static str)> {
    let options = [
        (1, "too few GPUs for one each, so its workers share"),
        (0, "no suitable GPU, so it runs on CPUs"),
    ];
    let optional = spec.roles.iter().any(|role| role.needs.gpus_optional);
    options.into_iter().filter(move |_| optional).map(|(gpus, note)| {
        let mut lesser = spec.clone();
        for role in lesser.roles.iter_mut().filter(|role| role.needs.gpus_optional) {
            role.needs.gpus = gpus;
            role.needs.gpu_share = (WHOLE / role.slots.max(1)).max(1);
        }
        (lesser, note)
    })
}
