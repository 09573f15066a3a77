//! An external scheduler that is as unkind as Slurm, and the submit hosts' record of submissions.
//!
//! It loses the answer to a submission, lists a new job late, forgets ended jobs, preempts and
//! requeues jobs, ignores cancellations, and has outages.

use std::{collections::BTreeMap, time::Duration};

use schedhost_core::{
    ExitMarkers, ExternalPhase, ExternalStatus, MemberId, Observation, Receipt, Timestamp,
};

use super::world::{Counter, World};

/// A new job is listed within this many seconds. The host looks for it for three seconds or more.
const MAX_LISTING_DELAY: u64 = 2;

#[derive(Default)]
pub struct ExternalScheduler {
    /// Whether the user delegates jobs in this history.
    pub is_used: bool,
    /// Whether the scheduler keeps accounting records of the jobs that it no longer lists.
    has_history: bool,
    /// How long an ended job stays listed.
    listed_after_end: Duration,
    /// The probability of each of the scheduler's faults.
    fault_rate: f64,
    outage_until: Timestamp,
    /// The job that each member's submit command has created.
    pub jobs: BTreeMap<MemberId, QueuedJob>,
    /// The submit commands that have left a record in their members' folders.
    pub submit_runs: BTreeMap<MemberId, SubmitRun>,
}

/// A run of the submit command. It is detached, so it goes on when the host is killed.
#[derive(Clone)]
pub struct SubmitRun {
    pub ends_at: Timestamp,
    pub receipt: Receipt,
}

pub struct QueuedJob {
    /// Before this time the job cannot be cancelled, because it is still on its way to the queue.
    arrives_at: Timestamp,
    listed_at: Timestamp,
    /// Each past or planned phase, with its start. The last is the job's end.
    phases: Vec<(Timestamp, ExternalPhase)>,
    /// Whether the job writes exit markers, in a folder that still exists.
    pub has_exit_markers: bool,
    /// Whether the user has been told to cancel the job by hand.
    pub is_left_to_user: bool,
}

impl QueuedJob {
    /// Returns the job's phase at `now`, and when that phase began.
    pub fn phase(&self, now: Timestamp) -> (Timestamp, ExternalPhase) {
        *self.phases.iter().rfind(|(start, _)| *start <= now).unwrap_or(&self.phases[0])
    }

    pub fn has_ended(&self, now: Timestamp) -> bool {
        self.phase(now).1.has_ended()
    }

    fn status(&self, now: Timestamp) -> ExternalStatus {
        let (start, phase) = self.phase(now);
        let ran = (phase == ExternalPhase::Running).then(|| now.since(start));
        ExternalStatus { phase, ran, ..ExternalStatus::default() }
    }

    fn exit_markers(&self, now: Timestamp) -> ExitMarkers {
        match self.phase(now).1 {
            _ if !self.has_exit_markers => ExitMarkers::None,
            ExternalPhase::Succeeded => ExitMarkers::AllSucceeded,
            ExternalPhase::Failed => ExitMarkers::Failed { process: 0, code: 1 },
            _ => ExitMarkers::Unfinished,
        }
    }
}

impl World {
    pub fn open_external_scheduler(&mut self) {
        self.external = ExternalScheduler {
            is_used: true,
            has_history: self.rng.bool(),
            listed_after_end: Duration::from_secs(self.pick(&[0, 20, 300])),
            fault_rate: self.rng.f64() * 0.4,
            ..ExternalScheduler::default()
        };
    }

    pub fn inject_external_fault(&mut self) {
        match self.rng.u8(..6) {
            0 => {
                self.trace(format_args!("the external scheduler is down"));
                self.external.outage_until = self.now + self.draw_duration(200);
            }
            1 => self.remove_a_folder(),
            _ => {}
        }
    }

    /// Removes the folder of a job that the host knows to be accepted, as a cleaner of scratch disks
    /// would. Before that, only the folder can show that the job has been submitted.
    fn remove_a_folder(&mut self) {
        let Some(&id) = self.rng.choice(self.external.jobs.keys()) else { return };
        let (job, member) = self.record_of(id);
        if job.external_job(member).is_some_and(|external| external.is_accepted) {
            self.trace(format_args!("the folder of {id} is removed"));
            self.external.submit_runs.remove(&id);
            self.external.jobs.get_mut(&id).unwrap().has_exit_markers = false;
        }
    }

    pub fn start_submit_command(&mut self, id: MemberId) {
        self.check_submission(id);
        let ends_at = self.now + self.draw_latency(3);
        let receipt = if self.is_external_scheduler_down() || self.draw_external_fault() {
            self.increment(Counter::UnclearSubmissions);
            if self.rng.u8(..3) > 0 {
                let arrives_at = ends_at + self.draw_duration(MAX_LISTING_DELAY);
                self.create_external_job(id, arrives_at, arrives_at);
            }
            Receipt::Unsure("socket timed out".into())
        } else if self.draw_chance(self.external.fault_rate / 4.0) {
            Receipt::Refused("invalid partition".into())
        } else {
            let listed_at = ends_at + self.draw_duration(MAX_LISTING_DELAY);
            self.create_external_job(id, ends_at, listed_at);
            Receipt::Accepted(Some(self.external.jobs.len().to_string()))
        };
        self.external.submit_runs.insert(id, SubmitRun { ends_at, receipt });
    }

    fn create_external_job(&mut self, id: MemberId, arrives_at: Timestamp, listed_at: Timestamp) {
        self.increment(Counter::ExternalJobs);
        let mut phases = Vec::new();
        let mut time = listed_at;
        let runs = 1 + usize::from(self.draw_external_fault());
        for _ in 0..runs {
            phases.push((time, ExternalPhase::Waiting));
            time = time + self.draw_duration(60);
            phases.push((time, ExternalPhase::Running));
            time = time + Duration::from_secs(1) + self.draw_duration(200);
        }
        let end = if self.draw_external_fault() {
            self.pick(&[ExternalPhase::Failed, ExternalPhase::Preempted, ExternalPhase::Cancelled])
        } else {
            ExternalPhase::Succeeded
        };
        phases.push((time, end));
        let has_exit_markers = self.record_of(id).0.spec.has_files();
        let job =
            QueuedJob { arrives_at, listed_at, phases, has_exit_markers, is_left_to_user: false };
        self.external.jobs.insert(id, job);
    }

    /// Runs the cancel command. As with `scancel`, success does not mean that a job was found.
    pub fn run_cancel_command(&mut self, id: MemberId) -> Result<(), String> {
        if self.is_external_scheduler_down() {
            return Err("unable to contact the controller".into());
        }
        let now = self.now;
        let may_be_ignored = self.draw_external_fault();
        let grace = self.draw_duration(10);
        let job = self.external.jobs.get_mut(&id);
        let Some(job) = job.filter(|job| job.arrives_at <= now) else { return Ok(()) };
        let ends_at = if job.listed_at <= now { now + grace } else { now };
        if may_be_ignored && job.listed_at <= now {
            self.increment(Counter::IgnoredCancellations);
        } else if !job.has_ended(ends_at) {
            job.phases.retain(|(start, _)| *start < ends_at);
            job.phases.push((ends_at, ExternalPhase::Cancelled));
        }
        Ok(())
    }

    pub fn poll_external_job(&mut self, id: MemberId) -> Observation {
        if self.is_external_scheduler_down() {
            return Observation::Failed("unable to contact the controller".into());
        }
        let now = self.now;
        let is_history_down = self.draw_external_fault();
        let ExternalScheduler { has_history, listed_after_end, ref jobs, .. } = self.external;
        let job = jobs.get(&id).filter(|job| job.listed_at <= now);
        if let Some(job) = job
            && (!job.has_ended(now) || now < job.phase(now).0 + listed_after_end)
        {
            return Observation::Listed(job.status(now));
        }
        let absent = ExternalStatus { phase: ExternalPhase::Absent, ..ExternalStatus::default() };
        let history = if is_history_down {
            Err("the accounting database is down".into())
        } else {
            Ok(job.map_or(absent.clone(), |job| job.status(now)))
        };
        let exit_markers = job.map_or(ExitMarkers::None, |job| job.exit_markers(now));
        self.counters.add(Counter::ForgottenJobs, job.is_some().into());
        self.counters.add(Counter::LateListings, (job.is_none() && jobs.contains_key(&id)).into());
        Observation::Unlisted {
            status: absent,
            history: has_history.then_some(history),
            exit_markers: self.record_of(id).0.spec.has_files().then_some(Ok(exit_markers)),
        }
    }

    /// Returns whether the history or the exit markers show how a job ended.
    pub fn is_external_end_on_record(&self, job: &QueuedJob) -> bool {
        self.external.has_history
            || matches!(
                job.exit_markers(self.now),
                ExitMarkers::AllSucceeded | ExitMarkers::Failed { .. }
            )
    }

    fn is_external_scheduler_down(&self) -> bool {
        self.now < self.external.outage_until
    }

    fn draw_external_fault(&mut self) -> bool {
        self.draw_chance(self.external.fault_rate)
    }
}
