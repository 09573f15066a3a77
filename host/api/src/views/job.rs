//! The view of a job.

use std::{path::PathBuf, time::Duration};

use schedhost_core::{
    ExternalPhase, JobId, LogMetric, MetricFormat, Metrics, Needs, OnLoss, Revision, Stage, State,
    Timestamp, Usage,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{EventView, MemberView, RentalView, RoundView};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobView {
    pub id: JobId,
    pub name: String,
    pub project: PathBuf,
    pub tags: Vec<String>,
    pub priority: i32,
    /// The values that this job of a sweep was made from.
    pub matrix: Map<String, Value>,
    /// The jobs that must succeed before this one starts.
    pub after: Vec<JobId>,
    pub revision: Option<Revision>,
    /// The names of the job's secrets.
    pub secrets: Vec<String>,
    pub roles: Vec<RoleView>,
    /// How many members the job has at most. A delegated job has one, on the submit host.
    pub slots: u32,
    /// Whether a member may start while others are running.
    pub takes_late_members: bool,
    pub submitted: Timestamp,

    /// A job that waits in an external scheduler's queue counts as queued.
    pub state: State,
    /// Why the job ended or, in a list of jobs, why it waits.
    pub reason: Option<String>,
    /// Whether the job will still fail at once if it turns out that the fleet cannot hold it.
    pub awaits_admission: bool,
    /// What the open attempt is doing, if there is one.
    pub activity: Option<Activity>,
    pub ending: Option<EndingView>,
    pub attempts: Vec<AttemptView>,
    /// The members of all attempts, in the order in which they were placed.
    pub members: Vec<MemberView>,
    /// This is set for a job that trains with local SGD.
    pub training: Option<TrainingView>,
    /// This is set for a job that an external scheduler runs.
    pub external: Option<ExternalJobView>,

    /// The latest value of each metric.
    pub metrics: Metrics,
    /// The metrics that are read from the job's logs.
    pub log_metrics: Vec<LogMetric>,
    pub files: JobFiles,
    pub rentals: Vec<RentalView>,
    /// The job's share of what its rentals have cost so far, in dollars.
    pub cost: f64,
    /// The job's notes. The list is empty unless the request asked for them.
    pub notes: Vec<EventView>,
    /// The committed rounds. The list is empty unless the request asked for them.
    pub rounds: Vec<RoundView>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RoleView {
    pub name: String,
    pub command: Vec<String>,
    pub min_nodes: u32,
    pub max_nodes: u32,
    /// What each member needs.
    pub needs: Needs,
    pub on_loss: OnLoss,
    pub leads: bool,
    pub follows_checkpoint: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    SettingUp,
    /// An external scheduler has the job in its queue.
    QueuedExternally,
    Running,
    Stopping,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EndingView {
    pub at: Timestamp,
    pub exit_code: Option<i32>,
    /// Whether the job could never have run as it was asked for.
    pub was_rejected: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AttemptView {
    /// When the attempt was given its machines.
    pub started: Option<Timestamp>,
    /// When its first processes were started, after set-up.
    pub launched: Option<Timestamp>,
    /// When its last member was gone and its outputs had been downloaded.
    pub closed: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TrainingView {
    pub committed_rounds: u32,
    pub total_rounds: u32,
}

/// The latest attempt's job in an external scheduler.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExternalJobView {
    /// The external scheduler's name, such as `slurm`.
    pub scheduler: String,
    /// This is `None` until the job has been planned.
    pub name: Option<String>,
    pub id: Option<String>,
    /// This is `None` until the external scheduler is known to have accepted the job.
    pub phase: Option<ExternalPhase>,
}

/// Where a job's results are, on the daemon's machine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobFiles {
    /// The latest attempt's output folder, which may not exist.
    pub outputs: PathBuf,
    /// Whether that folder has anything in it.
    pub has_outputs: bool,
    /// Whether the job lists its outputs. Otherwise they are whatever it wrote.
    pub lists_outputs: bool,
    pub checkpoint: Option<PathBuf>,
    pub model: Option<PathBuf>,
}

impl JobView {
    pub fn has_ended(&self) -> bool {
        self.ending.is_some()
    }

    pub fn exit_code(&self) -> Option<i32> {
        self.ending?.exit_code
    }

    /// Returns the members of the latest attempt, including those that have stopped.
    pub fn latest_members(&self) -> impl Iterator<Item = &MemberView> {
        self.members.iter().filter(|member| member.attempt == self.attempts.len())
    }

    /// Returns what the running members use together, as far as that is known.
    pub fn usage(&self) -> Option<Usage> {
        let running = self.latest_members().filter(|member| member.stage == Stage::Running);
        let part = |member: &MemberView| (member.usage.unwrap_or_default(), member.devices.len());
        Usage::total(&running.map(part).collect::<Vec<_>>()).if_known()
    }

    /// Returns how long the latest attempt has run.
    pub fn run_time(&self, now: Timestamp) -> Option<Duration> {
        let attempt = self.attempts.last()?;
        Some(attempt.closed.unwrap_or(now).since(attempt.started?))
    }

    pub fn format_of(&self, metric: &str) -> MetricFormat {
        let declared = self.log_metrics.iter().find(|declared| declared.name == metric);
        declared.map(|declared| declared.format).unwrap_or_default()
    }
}
