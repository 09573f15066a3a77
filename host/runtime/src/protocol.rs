//! What passes over the control socket: lines of JSON, one request a connection. It is internal,
//! and both ends must be the same version.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use schedhost_core::{
    Budget, CloudSpec, Event, Job, JobId, JobSpec, MachineView, PluginRef, Rental, RentalId, Round,
    Signal, Submission,
};
use schedhost_fleet::{MachineSpec, Variables};
use schedhost_ssh::{Answers, Question};
use serde::{Deserialize, Serialize};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// This machine, in a fleet that has no other.
pub const DEFAULT_MACHINE: &str = "local";
/// This machine, for `--mock` jobs alone.
pub const MOCK_MACHINE: &str = "mock";

/// The holder's first line. Once it is sent, the holder answers the request before it leaves.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub version: String,
    pub pid: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Never answered. While it is open, a background holder stays.
    Attend,
    Configure(Box<Configuration>),
    Remember(SessionCredentials),
    Submit(Vec<Submission>, Arc<Variables>),
    Resume(Vec<JobId>, SessionCredentials),
    Signal(Vec<JobId>, Signal, String),
    Jobs(Selection),
    History(JobId),
    /// With `true`, machines that are not connected are tried now.
    Machines(bool),
    /// Answered by [`Update`]s until either side closes.
    Watch(Vec<JobId>),
    Quote(Vec<JobSpec>),
    Accounts,
    /// Cancels the jobs that may rent, and gives their rentals back: one project's, or everyone's.
    Down(Option<PathBuf>),
    /// Replaces the policy of this plugin's kind.
    Swap(PluginRef),
    Stop,
    /// Asks the holder to leave, and to pass on its [`SessionCredentials`].
    Yield,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply<T> {
    Done(T),
    Refused(String),
    /// Nothing was done, so it is safe to ask the next holder.
    Leaving,
}

/// One project's part in the fleet.
#[derive(Clone, Serialize, Deserialize)]
pub struct Configuration {
    pub project: PathBuf,
    /// They replace those that the project gave before.
    pub machines: BTreeMap<String, MachineSpec>,
    pub clouds: BTreeMap<String, CloudSpec>,
    pub budget: Option<Budget>,
    pub placement: PolicyChoice,
    pub acquisition: PolicyChoice,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PolicyChoice {
    pub plugin: PluginRef,
    /// Whether it replaces the policy even of a scheduler that is serving, or busy.
    pub insist: bool,
}

/// What some jobs would rent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quote {
    pub rentals: Vec<Rental>,
    /// For each job, why it could rent nothing.
    pub obstacles: Vec<Option<String>>,
    /// Each cloud that refuses searches for now, with its reason. Jobs wait for such a cloud.
    #[serde(default)]
    pub busy_clouds: BTreeMap<String, String>,
    pub budget: Budget,
    pub spent: f64,
}

/// What a scheduler knows that is never written down.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SessionCredentials {
    pub submitters: Vec<Submitter>,
    /// By machine.
    pub passwords: BTreeMap<String, String>,
    pub answers: Answers,
    /// Those of recent commands, in which to look for cloud credentials.
    pub environments: Vec<Arc<Variables>>,
}

/// The environment of a command that submitted these jobs, or came back for them. Their secrets
/// are taken from it, and on this machine their processes inherit it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Submitter {
    pub jobs: Vec<JobId>,
    pub environment: Arc<Variables>,
}

/// Jobs that match any of `names`, and have all of `tags`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Selection {
    /// Ids or names; none means every job.
    pub names: Vec<String>,
    pub tags: Vec<String>,
    pub scope: Scope,
    pub projects: Projects,
}

/// Whose jobs count, in a state folder that projects share. A job that is named by its id always
/// does.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Projects {
    #[default]
    All,
    Only(PathBuf),
    /// This folder has no config file, so it is a project only if a job has been run from it.
    /// Otherwise every project's jobs count.
    OnlyIfUsed(PathBuf),
}

/// What a `down` has begun.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Teardown {
    pub cancelled: Vec<JobId>,
    /// These rentals stay, because they are other projects'.
    pub spared: Vec<RentalId>,
}

impl Selection {
    /// There must be at least one, since no names would mean every job.
    pub fn of(ids: impl IntoIterator<Item = JobId>) -> Self {
        Self { names: ids.into_iter().map(|id| id.to_string()).collect(), ..Self::default() }
    }
}

/// Which of the matching jobs count. One that is named by its id always does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Scope {
    #[default]
    All,
    Unended,
    /// Those that have not ended, and the latest submission.
    Current,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobStatus {
    pub job: Job,
    pub waiting: Option<String>,
    pub rentals: Vec<Rental>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    pub events: Vec<Event>,
    pub rounds: Vec<Round>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineStatus {
    pub view: MachineView,
    pub spec: MachineSpec,
    /// What a person must answer before it lets us in.
    pub question: Option<Question>,
}

/// A watch begins with each job's past, so a watcher that reconnects misses nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Update {
    Job(Box<Job>),
    /// With a number that rises within the job.
    Event(JobId, u64, Event),
    Round(JobId, Round),
    Rental(Box<Rental>),
    /// The scheduler is going, for this reason, and no other should be started in its place.
    Halted(String),
}
