//! The messages on the control socket. They are lines of JSON, with one request per connection. The
//! protocol is internal, and both ends must be the same version.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use schedhost_core::{
    Budget, CloudSpec, Event, Job, JobId, JobSpec, MachineView, PluginRef, Rental, RentalId, Round,
    Signal, Submission,
};
use schedhost_fleet::{MachineSpec, Variables};
use schedhost_ssh::{Answers, Question};
use serde::{Deserialize, Serialize};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The name of the local machine, in a fleet that has no other.
pub const DEFAULT_MACHINE: &str = "local";
/// The name of the local machine when it runs `--mock` jobs. No other jobs use this name.
pub const MOCK_MACHINE: &str = "mock";

/// The daemon's first line. Once it has sent this, the daemon answers the request before it exits.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub version: String,
    pub pid: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Keeps a background daemon running while the connection is open. It is never answered.
    Attend,
    Configure(Box<Configuration>),
    Remember(SessionCredentials),
    Submit(Vec<Submission>, Arc<Variables>),
    Resume(Vec<JobId>, SessionCredentials),
    Signal(Vec<JobId>, Signal, String),
    Jobs(Selection),
    History(JobId),
    /// Lists the machines. With `true`, the daemon also tries those that are not connected.
    Machines(bool),
    /// Asks for a stream of [`Update`]s, which lasts until either side closes the connection.
    Watch(Vec<JobId>),
    Quote(Vec<JobSpec>),
    Accounts,
    /// Cancels the jobs that may rent, and releases their rentals, for one project or for all.
    Down(Option<PathBuf>),
    /// Replaces the policy of this plugin's kind.
    Swap(PluginRef),
    Stop,
    /// Asks the daemon to shut down, and to pass on its [`SessionCredentials`].
    Yield,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply<T> {
    Done(T),
    Refused(String),
    /// The daemon is shutting down and did nothing, so it is safe to ask the next daemon.
    Leaving,
}

/// The machines, clouds, budget and policies that one project configures.
#[derive(Clone, Serialize, Deserialize)]
pub struct Configuration {
    pub project: PathBuf,
    /// These machines replace those that the project configured earlier.
    pub machines: BTreeMap<String, MachineSpec>,
    pub clouds: BTreeMap<String, CloudSpec>,
    pub budget: Option<Budget>,
    pub placement: PolicyChoice,
    pub acquisition: PolicyChoice,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PolicyChoice {
    pub plugin: PluginRef,
    /// Whether the plugin replaces the policy even if the scheduler is serving or busy.
    pub force: bool,
}

/// An estimate of what some jobs would rent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quote {
    pub rentals: Vec<Rental>,
    /// For each job, the reason why it could rent nothing, if that is the case.
    pub obstacles: Vec<Option<String>>,
    /// Each cloud that refuses searches for now, with its reason. Jobs wait for such a cloud.
    #[serde(default)]
    pub busy_clouds: BTreeMap<String, String>,
    pub budget: Budget,
    pub spent: f64,
}

/// The passwords and environments that a daemon holds in memory and never writes to disk.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SessionCredentials {
    pub submitters: Vec<Submitter>,
    /// The SSH passwords, by machine name.
    pub passwords: BTreeMap<String, String>,
    pub answers: Answers,
    /// The environments of recent commands, which are searched for cloud credentials.
    pub environments: Vec<Arc<Variables>>,
}

/// The environment of a command that submitted these jobs, or attached to them later. The jobs'
/// secrets are taken from it, and their processes on the local machine inherit it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Submitter {
    pub jobs: Vec<JobId>,
    pub environment: Arc<Variables>,
}

/// Selects the jobs that match any of `names` and have all of `tags`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Selection {
    /// The ids or names of jobs. An empty list means every job.
    pub names: Vec<String>,
    pub tags: Vec<String>,
    pub scope: Scope,
    pub projects: Projects,
}

/// The projects whose jobs are selected, in a state folder that projects share. A job that is named
/// by its id is always selected.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Projects {
    #[default]
    All,
    Only(PathBuf),
    /// This folder has no config file, so it is a project only if a job has been run from it.
    /// Otherwise every project's jobs count.
    OnlyIfUsed(PathBuf),
}

/// The cancellations that `schedhost down` has started, and the rentals that it left alone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Teardown {
    pub cancelled: Vec<JobId>,
    /// These rentals are kept, because they belong to other projects.
    pub other_projects_rentals: Vec<RentalId>,
}

impl Selection {
    /// Selects jobs by id. `ids` must not be empty, because an empty list would select every job.
    pub fn of(ids: impl IntoIterator<Item = JobId>) -> Self {
        Self { names: ids.into_iter().map(|id| id.to_string()).collect(), ..Self::default() }
    }
}

/// Narrows down the matching jobs. A job that is named by its id is always selected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Scope {
    #[default]
    All,
    Unended,
    /// The jobs that have not ended, and those of the latest submission.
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
    /// The question that a person must answer before the machine accepts the login.
    pub question: Option<Question>,
}

/// A message to a watcher. A watch begins with each job's history, so a watcher that reconnects
/// misses nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Update {
    Job(Box<Job>),
    /// An event, with a sequence number that increases within the job.
    Event(JobId, u64, Event),
    Round(JobId, Round),
    Rental(Box<Rental>),
    /// The scheduler is exiting for this reason, and no other should be started in its place.
    Halted(String),
}
