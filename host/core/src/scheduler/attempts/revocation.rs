//! Asks the providers whether they caused an attempt's end, before that attempt is closed. If one
//! did, the rental's jobs are evicted, and their endings revised, before the wait is over.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::{
    Job, JobId, Member, Reason, Rental, RentalStage, State, Timestamp,
    ending::EndCause,
    scheduler::{context::Context, job_handle::JobHandle, rentals::Rentals},
};

#[derive(Default)]
pub(super) struct RevocationChecks {
    /// When the providers were asked, for each job that waits for their answers.
    started: BTreeMap<JobId, Timestamp>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Check {
    AwaitsProvider,
    Done,
}

impl RevocationChecks {
    pub fn is_running(&self, id: JobId) -> bool {
        self.started.contains_key(&id)
    }

    pub fn forget(&mut self, id: JobId) {
        self.started.remove(&id);
    }

    /// Starts or continues the check of a job whose members are gone. `suspects` are the rentals
    /// that [`suspect_rentals`] returns.
    pub fn run(
        &mut self,
        job: &mut JobHandle,
        rentals: &mut Rentals,
        suspects: &[Rental],
    ) -> Check {
        let Some(&started) = self.started.get(&job.id) else {
            if suspects.is_empty() {
                return Check::Done;
            }
            for rental in suspects {
                rentals.provisioner.poll_now(rental.id);
            }
            self.started.insert(job.id, job.now());
            return Check::AwaitsProvider;
        };
        // Only a restart tells a machine that stopped itself from one that was revoked.
        let is_stopped = |rental: &Rental| {
            !rental.pauses.is_empty()
                && matches!(rental.stage, RentalStage::Stopped | RentalStage::Starting)
        };
        let is_unknown = |rental: &Rental| {
            rentals.provisioner.has_stale_status(rental.id, started)
                || (job.is_about_to_succeed() && is_stopped(rental))
        };
        if suspects.iter().any(is_unknown) {
            return Check::AwaitsProvider;
        }
        if let Some(rental) = suspects.iter().find(|rental| has_failed_by_restart(job, rental)) {
            rentals.count_failed_start(job.id);
            if !rentals.has_too_many_failed_starts(job) {
                let reason = Reason::RentalRestarted { machine: rental.machine() };
                job.add_cause(EndCause::RentalRestarted(reason));
            }
        }
        self.started.remove(&job.id);
        Check::Done
    }
}

/// Returns the rentals whose loss would overturn the ending of the job's attempt.
pub(super) fn suspect_rentals(context: &Context, rentals: &Rentals, job: &Job) -> Vec<Rental> {
    let ending = job.disputable_ending().filter(|ending| !ending.is_interruption());
    let assigned = rentals.assigned(job).filter_map(|(slot, rental)| {
        let may_be_cut_short =
            rental.cloud_offer.offer.spot && job.spec.waits_for_slot(slot) && !job.has_all_rounds();
        (!ending?.is_success() || may_be_cut_short).then_some(rental)
    });
    let live = job.rentals.iter().filter_map(|&id| rentals.provisioner.get(id));
    let draining = live.filter(|rental| {
        job.is_about_to_succeed()
            && rental.stage == RentalStage::Draining
            && rentals.must_poll_before_destroying(context, rental)
    });
    assigned.chain(draining).cloned().collect_vec()
}

/// Returns whether the attempt failed because this rental restarted under one of its members.
fn has_failed_by_restart(job: &Job, rental: &Rental) -> bool {
    let Some(attempt) = job.open_attempt() else { return false };
    let has_failed = attempt.ending().is_some_and(|ending| ending.state() == State::Failed);
    let has_paused = rental.pauses.iter().any(|pause| pause.until > Some(attempt.placed));
    let was_cut_off = |member: &Member| {
        let mut codes = member.processes.iter().filter_map(|it| Some(it.exit.as_ref()?.code));
        let was_killed = codes.any(|code| code.is_none_or(|code| has_paused && code > 128));
        was_killed || (has_paused && member.workspace_info.is_none())
    };
    let machine = rental.machine();
    let members = job.latest_members().filter(|member| member.placement.machine == machine);
    has_failed && members.filter(|member| !job.has_dropped(member)).any(was_cut_off)
}
