//! A job's specification, which holds what the user asked for at submission.

use std::{collections::BTreeMap, fmt, mem, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    ASSUMED_MODEL_BYTES, Compression, LocalSgd, LogMetric, MetricFormat, Needs, RentalRequirements,
    Traffic,
    traffic::{ASSUMED_RUN, ASSUMED_SAVE_PERIOD, CPU_PACKAGE_BYTES, GPU_PACKAGE_BYTES},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    pub name: String,
    pub tags: Vec<String>,
    /// The project's folder on the host.
    pub project: PathBuf,
    /// The id of the project's files as they were at submission.
    pub snapshot: String,
    pub revision: Option<Revision>,
    pub roles: Vec<Role>,
    /// The launchers, which are applied in order, innermost first.
    pub launchers: Vec<PluginRef>,
    pub env: BTreeMap<String, String>,
    /// The names in `env` whose values differ between the jobs of its sweep.
    pub swept_variables: Vec<String>,
    /// The names of the job's secrets. Their values are kept only in the scheduler's memory.
    pub secrets: Vec<String>,
    /// Parameters that the host does not interpret, and passes to every plugin.
    pub params: Map<String, Value>,
    /// The values that this job of a sweep was made from.
    pub matrix: Map<String, Value>,
    pub priority: i32,
    pub retries: u32,
    pub max_wait: Option<Duration>,
    pub max_run: Option<Duration>,
    /// The time between a stop signal and `KILL`.
    pub grace: Duration,
    /// The machines that the job may use. An empty list allows any machine.
    pub on: Vec<String>,
    /// Whether the job sees every GPU of its machine, instead of only those that it claims.
    pub sees_all_gpus: bool,
    pub environment: Environment,
    pub setup: Option<Setup>,
    /// Data sets, by the path at which the job finds them.
    pub data: BTreeMap<PathBuf, DataSource>,
    /// For each data set that comes from the host, the id of its listing at submission.
    pub data_versions: BTreeMap<PathBuf, String>,
    pub outputs: Vec<PathBuf>,
    /// Whether everything that the job writes is downloaded when `outputs` is empty or one of them
    /// matches nothing.
    pub downloads_changes: bool,
    pub limits: Limits,
    pub ports: Vec<Port>,
    pub log_metrics: Vec<LogMetric>,
    pub local_sgd: Option<LocalSgd>,
    pub checkpoint: Option<Checkpoint>,
    /// The user's estimate of how long the job needs to run.
    pub estimate: Option<Duration>,
    /// How long after its submission the job should have ended.
    pub deadline: Option<Duration>,
    /// The size of the job's snapshot and of the data that the host uploads.
    pub upload_bytes: u64,
    /// Whether a machine downloads packages for the job.
    pub installs_packages: bool,
    /// The size of the job's model, as the user stated it.
    pub model_bytes: Option<u64>,
    /// Whether the job's launchers connect its members to each other.
    pub needs_peers: bool,
    /// Whether the job runs only on rented machines and on those that `on` names.
    pub rents_all: bool,
    /// This is set if an external scheduler runs the job. `roles` then has only the one member on
    /// the submit host.
    pub delegation: Option<Delegation>,
}

/// What a job asks of the external scheduler that its last launcher submits it to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Delegation {
    /// The external scheduler's name, as that launcher reports it.
    pub scheduler: String,
    /// Whether the external scheduler's nodes see the submit host's files.
    pub shares_files: bool,
    pub roles: Vec<Role>,
}

/// The git commit that a project was at when a job was submitted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Revision {
    pub commit: String,
    /// Whether the project had uncommitted changes or untracked files.
    pub dirty: bool,
    /// What `git describe` says, for packages that take their version from git.
    pub description: Option<String>,
}

impl fmt::Display for Revision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.commit)?;
        if self.dirty {
            f.write_str(" (dirty)")?;
        }
        Ok(())
    }
}

/// Limits on how much is downloaded from a machine.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// The limit for each of a process's logs.
    pub log_bytes: u64,
    /// The limit for a member's outputs, for one checkpoint, or for a file of initial weights.
    pub download_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { log_bytes: 4 << 30, download_bytes: 1 << 40 }
    }
}

impl JobSpec {
    /// Returns the job's name without the `[values]` that tell the jobs of a sweep apart.
    pub fn entry_name(&self) -> &str {
        self.name.split_once('[').map_or(&self.name, |(name, _)| name)
    }

    /// Moves the job's roles into its delegation, and leaves it one member, on the submit host.
    pub fn delegate(&mut self, scheduler: String, shares_files: bool) {
        let Role { name, command, .. } = self.roles.first().cloned().unwrap_or_default();
        let submitter = Role { name, command, slots: 1, ..Role::default() };
        let roles = mem::replace(&mut self.roles, vec![submitter]);
        self.delegation = Some(Delegation { scheduler, shares_files, roles });
        // The external scheduler decides which devices the job sees.
        self.sees_all_gpus = true;
    }

    /// Returns the roles as the user wrote them, whether or not the job is delegated.
    pub fn given_roles(&self) -> &[Role] {
        self.delegation.as_ref().map_or(&self.roles, |delegation| &delegation.roles)
    }

    /// Returns whether the project is uploaded to the job's machines.
    pub fn has_files(&self) -> bool {
        self.delegation.as_ref().is_none_or(|delegation| delegation.shares_files)
    }

    /// Returns whether any files are downloaded when an attempt ends.
    pub fn has_outputs(&self) -> bool {
        self.has_files() && (self.downloads_changes || !self.outputs.is_empty())
    }

    /// Returns each slot's role. Slots are numbered across roles, in order.
    pub fn slots(&self) -> impl Iterator<Item = &Role> {
        self.roles.iter().flat_map(|role| std::iter::repeat_n(role, role.slots as usize))
    }

    pub fn slot_count(&self) -> u32 {
        self.roles.iter().map(|role| role.slots).sum()
    }

    pub fn role_of(&self, slot: u32) -> Option<&Role> {
        self.role_and_index_of(slot).map(|(role, _)| role)
    }

    /// Returns a slot's role, and the slot's index among that role's slots.
    pub fn role_and_index_of(&self, mut slot: u32) -> Option<(&Role, u32)> {
        for role in &self.roles {
            match slot.checked_sub(role.slots) {
                Some(rest) => slot = rest,
                None => return Some((role, slot)),
            }
        }
        None
    }

    /// Returns a slot's name, such as `ps 0`.
    pub fn slot_name(&self, slot: u32) -> String {
        match self.role_and_index_of(slot).filter(|(role, _)| !role.name.is_empty()) {
            Some((role, index)) => format!("{} {index}", role.name),
            None => format!("worker {slot}"),
        }
    }

    pub fn on_loss(&self, slot: u32) -> OnLoss {
        self.role_of(slot).map_or(OnLoss::Restart, |role| role.on_loss)
    }

    /// Returns whether the job waits for this slot's program to end.
    pub fn waits_for_slot(&self, slot: u32) -> bool {
        let has_leader = self.roles.iter().any(|role| role.leads);
        self.role_of(slot)
            .is_some_and(|role| role.leads || !(has_leader || role.follows_checkpoint))
    }

    /// Returns whether a member may be launched beside others that run already.
    pub fn takes_late_members(&self) -> bool {
        self.roles.iter().any(|role| role.optional_slots > 0 || role.on_loss != OnLoss::Restart)
    }

    pub fn may_rent(&self) -> bool {
        self.roles.iter().any(|role| !role.requirements.clouds.is_empty())
    }

    /// Returns the slots that the job cannot start without.
    pub fn required_slots(&self) -> impl Iterator<Item = u32> {
        let mut end = 0;
        self.roles.iter().flat_map(move |role| {
            end += role.slots;
            end - role.slots..end - role.optional_slots
        })
    }

    pub(crate) fn requires_any(&self, slots: &[u32]) -> bool {
        self.required_slots().any(|slot| slots.contains(&slot))
    }

    /// Returns the shorter of the job's `estimate` and `max_run`, if it has either.
    pub fn run_time(&self) -> Option<Duration> {
        self.estimate.into_iter().chain(self.max_run).min()
    }

    pub(crate) fn assumed_model_bytes(&self) -> u64 {
        self.model_bytes.unwrap_or(ASSUMED_MODEL_BYTES)
    }

    /// Returns the traffic that is expected of one of the job's machines, apart from its image.
    pub fn traffic(&self) -> Traffic {
        self.setup_traffic() + self.running_traffic()
    }

    /// Returns what a machine must receive before the job starts: the project, data and packages.
    pub fn setup_traffic(&self) -> Traffic {
        let packages = match (self.installs_packages, self.wants_gpus()) {
            (false, _) => 0,
            (true, false) => CPU_PACKAGE_BYTES,
            (true, true) => GPU_PACKAGE_BYTES,
        };
        Traffic { inbound: self.upload_bytes.saturating_add(packages), outbound: 0 }
    }

    /// Returns the traffic after the job has started: its rounds, checkpoints and outputs.
    pub fn running_traffic(&self) -> Traffic {
        let model = self.assumed_model_bytes();
        let rounds = self.local_sgd.map_or(0, |sgd| {
            let ratio = sgd.compress.map_or(1, Compression::ratio);
            (model / u64::from(ratio)).saturating_mul(sgd.rounds.into())
        });
        let saves = self.checkpoint.as_ref().map_or(0, |checkpoint| {
            let run = self.estimate.or(self.max_run).unwrap_or(ASSUMED_RUN);
            run.as_secs() / checkpoint.every.max(ASSUMED_SAVE_PERIOD).as_secs() + 1
        });
        let downloads = saves + u64::from(self.has_outputs());
        Traffic {
            inbound: rounds,
            outbound: rounds.saturating_add(model.saturating_mul(downloads)),
        }
    }

    pub fn format_of(&self, metric: &str) -> MetricFormat {
        let declared = self.log_metrics.iter().find(|declared| declared.name == metric);
        declared.map(|declared| declared.format).unwrap_or_default()
    }

    pub fn wants_gpus(&self) -> bool {
        self.roles.iter().any(|role| role.needs.gpus > 0)
    }
}

/// Slots that run the same command and need the same things.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Role {
    pub name: String,
    pub command: Vec<String>,
    /// What a member runs instead, once a checkpoint has been restored for it.
    pub resume_command: Option<Vec<String>>,
    pub slots: u32,
    /// How many of the role's last slots the job can start without.
    pub optional_slots: u32,
    pub needs: Needs,
    /// The default size of a member's thread pools. It is set only if the user gave `cpus`.
    pub threads: Option<u32>,
    pub requirements: RentalRequirements,
    pub on_loss: OnLoss,
    /// Whether the role receives the other roles' checkpoint as it changes, and saves none itself.
    pub follows_checkpoint: bool,
    /// How long a follower has to end by itself, once it has a finished job's last checkpoint.
    pub linger: Duration,
    /// Whether the job ends when this role does. With no such role, it ends when all have, apart
    /// from those that follow the checkpoint.
    pub leads: bool,
}

/// What becomes of a job when a member is killed, or its machine is lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnLoss {
    #[default]
    Restart,
    Replace,
    Continue,
}

/// A folder that is downloaded as it changes, and restored before a member starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub path: PathBuf,
    /// The interval between checks for changes.
    pub every: Duration,
}

/// A plugin and its settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PluginRef {
    /// The plugin's name, as the user wrote it.
    pub name: String,
    /// The id of the stored copy of a plugin file, or `None` for a built-in plugin.
    pub blob: Option<String>,
    pub settings: Map<String, Value>,
}

impl PluginRef {
    pub fn builtin(name: &str) -> Self {
        Self { name: name.to_owned(), blob: None, settings: Map::new() }
    }
}

/// Where a job's packages come from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Environment {
    /// Use the machine's `activate` command, or else the first package list that the project has.
    #[default]
    Detect,
    /// Install this package list.
    File(PathBuf),
    /// Run this shell command, which activates an environment that exists already.
    Activate(String),
    /// Use whatever the machine has installed.
    None,
}

/// A shell command that runs once on each machine, and again when it or its inputs change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub command: String,
    /// The project paths that the command depends on, beyond those that it names. If there are
    /// none, the command depends on the whole project.
    pub inputs: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DataSource {
    /// A file or folder on the host, to upload.
    Path(PathBuf),
    /// A shell command that puts the data at its path in the project.
    Fetch(String),
    /// A path that is on the machine already.
    OnMachine(String),
}

/// A port of the job's first member, made reachable on the host's loopback.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub local: u16,
    pub remote: u16,
}
