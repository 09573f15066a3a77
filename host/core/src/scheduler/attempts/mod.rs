//! Drives attempts, whose members are prepared, launched, stopped and released.

mod closing;
mod fallback;
mod launching;
pub(super) mod look_ahead;
pub(super) mod reports;
mod revocation;
mod room;
pub(super) mod run_limit;
mod unreachable;

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use look_ahead::LookAhead;
use revocation::{Check, RevocationChecks};

use super::{
    context::Context,
    execution::{
        Execution,
        gang::{self, ConfirmedExits},
    },
    job_handle::{JobHandle, Next},
    queue::Queue,
    rentals::Rentals,
};
use crate::{
    Action, Ending, EventKind, Job, JobId, Level, Member, MemberId, Outcome, Placement, Plan,
    Reason, Signal, Stage, State, ending::EndCause,
};

/// The state of the open attempts that need not be stored.
#[derive(Default)]
pub(super) struct Attempts {
    /// The execution of each job. It starts afresh with each attempt.
    executions: BTreeMap<JobId, Execution>,
    /// The jobs whose launch waits for another member to go, or for a machine to answer.
    blocked: BTreeSet<JobId>,
    /// The jobs whose outputs are being put where the user will look for them.
    gathering: BTreeSet<JobId>,
    /// The metrics of each open attempt about which the user has been warned. They are not stored,
    /// because forgetting them costs only a second warning.
    explained_metrics: BTreeMap<JobId, BTreeSet<String>>,
    revocation_checks: RevocationChecks,
    look_ahead: LookAhead,
}

impl Attempts {
    pub fn forget(&mut self, id: JobId) {
        self.executions.remove(&id);
        self.gathering.remove(&id);
        self.revocation_checks.forget(id);
    }

    /// Returns whether the job's attempt cannot go on until a provider has answered.
    pub fn awaits_provider(&self, job: &Job) -> bool {
        job.has_unconfirmed_exits() || self.revocation_checks.is_running(job.id)
    }
}

/// Moves attempts on. It borrows the parts that an attempt affects as it starts and ends.
pub(super) struct Driver<'a> {
    pub attempts: &'a mut Attempts,
    pub context: &'a mut Context,
    pub queue: &'a mut Queue,
    pub rentals: &'a mut Rentals,
}

impl Driver<'_> {
    /// Runs a handler on a job, and then does what the handler asks for.
    pub fn execute(
        &mut self,
        id: JobId,
        handler: impl FnOnce(&mut Execution, &mut JobHandle, &mut Rentals) -> Next,
    ) {
        let Some(execution) = self.attempts.executions.get_mut(&id) else { return };
        let Some(mut job) = self.context.handle(id) else { return };
        match handler(execution, &mut job, self.rentals) {
            Next::Wait => {}
            Next::Advance => self.advance(id),
            Next::AdvanceAndThen(action) => {
                self.advance(id);
                self.context.outbox.act(*action);
            }
            Next::ConfirmExits => self.confirm_exits(id),
        }
    }

    /// Is like [`execute`](Self::execute), for a handler that needs only the job.
    pub fn update(&mut self, id: JobId, handler: impl FnOnce(&mut JobHandle) -> Next) {
        self.execute(id, |_, job, _| handler(job));
    }

    /// Creates a member for each placement, and opens an attempt if the job is queued. The
    /// placements must be claimed already.
    pub fn place(&mut self, id: JobId, placements: Vec<Placement>) {
        let was_queued = self.context.jobs.get(id).is_some_and(|job| job.state() == State::Queued);
        self.queue.place(self.context, id, placements);
        if was_queued && let Some(job) = self.context.jobs.get(id) {
            self.attempts.executions.insert(id, Execution::new(job));
        }
    }

    /// Adds a new, resumed or restored job. `finalized_state` looks up a job that is not held.
    pub fn add_job(&mut self, job: Job, finalized_state: impl Fn(JobId) -> Option<State>) {
        self.attempts.forget(job.id);
        self.attempts.executions.insert(job.id, Execution::new(&job));
        self.rentals.add_job(&job);
        self.queue.add(self.context, job, finalized_state);
    }

    /// Repeats the actions that a restored job had under way.
    pub fn reissue_actions(&mut self, id: JobId) {
        self.update(id, |job| {
            launching::reissue_actions(job);
            run_limit::set_timer(job);
            Next::Advance
        });
    }

    /// Takes every step that the job's open attempt is ready for.
    pub fn advance(&mut self, id: JobId) {
        match self.context.jobs.get(id) {
            Some(job) if job.is_in_progress() => {
                self.launch_prepared(id);
                self.execute(id, |execution, job, rentals| execution.advance(job, rentals));
            }
            Some(job) if job.state() == State::Running => self.wind_down(id),
            _ => {}
        }
    }

    fn launch_prepared(&mut self, id: JobId) {
        let Some(job) = self.context.jobs.get(id).filter(|job| job.is_in_progress()) else {
            return;
        };
        if launching::is_blocked(self.context, job) {
            self.attempts.blocked.insert(id);
        } else if let Some(execution) = self.attempts.executions.get(&id)
            && let Some(mut job) = self.context.handle(id)
        {
            let mode = execution.launch_mode(&job);
            launching::request_plans(&mut job, self.rentals, mode);
        }
    }

    /// Advances the blocked jobs, so that they launch if they now can. The longest wait ends first.
    pub fn unblock(&mut self) {
        let placed = |id: &JobId| Some(self.context.jobs.get(*id)?.attempts.last()?.placed);
        for id in std::mem::take(&mut self.attempts.blocked).into_iter().sorted_by_key(placed) {
            self.advance(id);
        }
    }

    pub fn planned(&mut self, members: &[MemberId], plan: Result<Plan, String>) {
        let known = members.iter().filter_map(|&id| self.context.jobs.member(id));
        let planning = known.filter(|member| member.stage == Stage::Planning);
        let Some(id) = planning.map(|member| member.id.job).next() else { return };
        let plan = match plan {
            Ok(plan) => plan,
            Err(reason) => return self.update(id, |job| job.fail(Reason::Text(reason))),
        };
        self.update(id, |job| {
            launching::start_members(job, members, &plan);
            run_limit::set_timer(job);
            Next::Wait
        });
        for &member in members {
            self.attempts.look_ahead.free_claims_if_short(self.context, member);
        }
        self.launch_prepared(id);
    }

    /// Queues the jobs again that wait in vain behind members which were expected to be short.
    pub fn check_look_ahead(&mut self, machine: &str) {
        for id in self.attempts.look_ahead.check(self.context, machine) {
            self.turn_away(id, Reason::NoRoom { machine: machine.to_owned() });
        }
    }

    /// Handles a member that cannot start where it was placed. The job is not at fault, so it goes
    /// back to the queue. If other members run, this one is treated as evicted.
    pub fn turn_away(&mut self, id: MemberId, reason: Reason) {
        self.execute(id.job, |execution, job, _| {
            let has_running_peer =
                job.active_members().any(|it| it.id != id && it.launched.is_some());
            if has_running_peer {
                execution.member_evicted(job, id, reason)
            } else {
                job.end(Ending::new(Outcome::Interrupted, job.now(), reason))
            }
        });
    }

    /// Gives up the members on a machine that has been unreachable for its `lost_after`.
    pub fn enforce_lost_after(&mut self, machine: &str) {
        for id in self.context.members_on(machine).map(|member| member.id).collect_vec() {
            self.update(id.job, run_limit::enforce_if_unreachable);
            let Some(reason) = self.reason_to_give_up(id) else { continue };
            if self.context.jobs.member(id).is_some_and(|it| it.stage == Stage::Stopping) {
                self.give_up_stopping_members(id.job);
                self.advance(id.job);
            } else {
                self.execute(id.job, |execution, job, _| {
                    job.edit().members[id.index].lost = true;
                    execution.member_lost(job, id, reason)
                });
            }
        }
    }

    fn reason_to_give_up(&self, id: MemberId) -> Option<Reason> {
        unreachable::reason_to_give_up(self.context, self.attempts.executions.get(&id.job)?, id)
    }

    /// Gives up those of a job's stopping members whose machines need not be waited for any longer.
    fn give_up_stopping_members(&mut self, id: JobId) {
        for member in self.members_where(id, |member| member.stage == Stage::Stopping) {
            if let Some(reason) = self.reason_to_give_up(member) {
                self.update(id, |job| unreachable::give_up_stopping(job, member, reason));
            }
        }
    }

    fn members_where(&self, id: JobId, is_wanted: impl Fn(&Member) -> bool) -> Vec<MemberId> {
        let members = self.context.jobs.get(id).into_iter().flat_map(Job::latest_members);
        members.filter(|member| is_wanted(member)).map(|member| member.id).collect()
    }

    /// Cancels a job, or only forwards the signal to its members if that is not one that cancels.
    pub fn signal(&mut self, id: JobId, signal: Signal, reason: Reason) {
        // Stopping members get the signal too, so that KILL cuts their grace period short.
        let is_signalled = |member: &Member| match member.stage {
            Stage::Running => !signal.cancels(),
            stage => stage == Stage::Stopping,
        };
        for member in self.members_where(id, is_signalled) {
            self.context.outbox.act(Action::Signal(member, signal));
        }
        if signal.cancels() {
            self.end(id, EndCause::Cancelled { signal, at: self.context.now(), reason });
        }
    }

    /// Fails a job, whatever retries it has left.
    pub fn fail_without_retry(&mut self, id: JobId, reason: Reason) {
        self.end(id, EndCause::Fatal(Ending::failure(self.context.now(), reason)));
    }

    /// Ends the job's open attempt, or the job itself if it is queued.
    pub fn end(&mut self, id: JobId, cause: EndCause) {
        if let Some(attempt) = self.context.jobs.edit_attempt(id) {
            attempt.add_cause(cause);
            self.advance(id);
        } else if let Some(ending) = cause.into_ending() {
            self.queue.end_job(self.context, id, ending);
        }
    }

    fn confirm_exits(&mut self, id: JobId) {
        match self.context.jobs.edit(id).map(gang::take_exits) {
            Some(ConfirmedExits::EndAttempt(ending)) => self.update(id, |job| job.end(*ending)),
            Some(ConfirmedExits::Survivable(exits)) => {
                for exit in exits {
                    self.update(id, |job| gang::apply_exit(job, exit));
                }
            }
            None => {}
        }
    }

    pub fn stop_member(&mut self, id: MemberId) {
        self.execute(id.job, |execution, job, _| {
            execution.stop_member(job, id);
            Next::Wait
        });
    }

    /// Handles a member that is gone. `download` says whether its logs and outputs were downloaded.
    pub fn released(&mut self, id: MemberId, download: Result<(), String>) {
        let Context { jobs, cluster, .. } = self.context;
        if jobs.member(id).is_none_or(|member| member.stage != Stage::Stopping) {
            return;
        }
        let Some(job) = jobs.edit(id.job) else { return };
        job.members[id.index].stage = Stage::Released;
        let member = &job.members[id.index];
        let machine = member.placement.machine.clone();
        let was_lost = member.lost;
        cluster.remove_member(job, member);
        self.attempts.look_ahead.record_release(job, member);
        let have_devices_changed =
            self.context.cluster.ledger.update_foreign_devices(&machine, None);
        if have_devices_changed {
            self.queue.review_all(self.context);
        }
        match download {
            Ok(()) => self.context.outbox.act(Action::Discard(id)),
            Err(problem) if was_lost => {
                self.context.outbox.add_event(id.job, EventKind::Note(Level::Warning, problem));
            }
            Err(problem) => self.update(id.job, |job| closing::download_failed(job, id, problem)),
        }
        self.advance(id.job);
        self.unblock();
    }

    /// Stops the members of an attempt that has an ending, and closes it once they are gone.
    fn wind_down(&mut self, id: JobId) {
        if self.context.jobs.get(id).is_some_and(Job::has_unconfirmed_exits) {
            self.confirm_exits(id);
            return self.advance(id);
        }
        for member in self.members_where(id, |member| member.stage < Stage::Stopping) {
            self.stop_member(member);
        }
        self.give_up_stopping_members(id);

        let Some(job) = self.context.jobs.get(id) else { return };
        let is_busy = self.attempts.gathering.contains(&id)
            || self.attempts.executions.get(&id).is_some_and(Execution::is_busy)
            || job.latest_members().any(Member::is_present);
        if is_busy {
            return;
        }
        let suspects = revocation::suspect_rentals(self.context, self.rentals, job);
        let Some(mut job) = self.context.handle(id) else { return };
        let check = self.attempts.revocation_checks.run(&mut job, self.rentals, &suspects);
        if check == Check::AwaitsProvider {
            return;
        }
        if job.spec.has_outputs() || job.training.committed > 0 {
            self.attempts.gathering.insert(id);
            job.outbox.act(Action::Gather(id));
        } else {
            self.close_attempt(id);
        }
    }

    pub fn gathered(&mut self, id: JobId, result: Result<(), String>) {
        let was_gathering = self.attempts.gathering.remove(&id);
        let Some(mut job) = self.context.handle(id).filter(|_| was_gathering) else { return };
        if let Err(problem) = result {
            closing::fail_for_missing_outputs(&mut job, Reason::Text(problem));
        }
        self.close_attempt(id);
    }

    /// Records that the user knows why a metric has no value, so that no vaguer warning follows.
    pub fn metric_ambiguous(&mut self, id: JobId, name: String) {
        if self.context.jobs.get(id).is_some_and(|job| job.open_attempt().is_some()) {
            self.attempts.explained_metrics.entry(id).or_default().insert(name);
        }
    }

    fn close_attempt(&mut self, id: JobId) {
        let explained = self.attempts.explained_metrics.remove(&id).unwrap_or_default();
        match self.context.handle(id).and_then(|mut job| closing::close(&mut job, &explained)) {
            Some(closing::Sequel::EndJob(ending)) => self.queue.end_job(self.context, id, *ending),
            Some(closing::Sequel::Requeue) => self.queue.begin_wait(self.context, id),
            None => {}
        }
    }
}
