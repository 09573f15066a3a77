//! Jobs that an external scheduler runs, such as Slurm. `wit/delegation.wit` explains the
//! launcher's part.
//!
//! Such a job has one member, which claims no resources and runs on the submit host.

use std::{collections::BTreeMap, fmt, mem, time::Duration};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    Allocation, Attempt, Job, JobSpec, Member, MemberAllocation, MemberId, Placement, Plan, Role,
    State, Timestamp, WorkspaceInfo,
};

/// The longest name of an external job. This is Arena's limit, which is the lowest that we know.
const MAX_NAME_LEN: usize = 49;
/// How many characters of the run's id are appended to a name to make it unique.
const NAME_SUFFIX_LEN: usize = 12;
/// The nodes cannot be asked for free ports, so each run picks its ports from this range.
const PORTS: std::ops::Range<u32> = 20000..32000;

/// What a job asks of the external scheduler that its last launcher submits it to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Delegation {
    /// The external scheduler's name, as that launcher reports it.
    pub engine: String,
    /// Whether the external scheduler's nodes see the submit host's files.
    pub shares_files: bool,
    pub roles: Vec<Role>,
}

/// One attempt's job in the external scheduler. It is recorded before it is submitted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExternalJob {
    pub name: String,
    pub commands: Commands,
    /// Whether the external scheduler is known to have received the job.
    pub is_accepted: bool,
    pub id: Option<String>,
    pub phase: ExternalPhase,
    pub detail: String,
    /// Why the job's status is unavailable just now.
    pub silence: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Commands {
    pub files: BTreeMap<String, String>,
    pub submit: Vec<String>,
    pub status: Vec<String>,
    pub history: Option<Vec<String>>,
    pub logs: Option<Vec<String>>,
    pub cancel: Vec<String>,
    pub signal: Option<Vec<String>>,
    pub clean_up: Option<Vec<String>>,
    pub pause: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Handover {
    pub name: String,
    pub folder: String,
    pub log: String,
    pub image: Option<String>,
    pub max_run: Option<Duration>,
    pub may_restart: bool,
}

/// How one of the [`Commands`] ended.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CommandOutput {
    pub code: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Receipt {
    Accepted(Option<String>),
    Refused(String),
    Unsure(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExternalPhase {
    #[default]
    Waiting,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    Preempted,
    Absent,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExternalStatus {
    pub phase: ExternalPhase,
    pub detail: String,
    pub id: Option<String>,
    pub exit_code: Option<i32>,
    pub ran: Option<Duration>,
    /// After a failure, the index of the process that failed first. `error_line` is its last error.
    pub failed_process: Option<usize>,
    pub error_line: Option<String>,
}

/// An event that the runtime reports about an external job.
#[derive(Clone, Debug, PartialEq)]
pub enum ExternalJobEvent {
    /// The job has been planned. The plan lists the processes whose logs will be downloaded.
    Planned(Plan, Box<ExternalJob>),
    Accepted(Option<String>),
    Refused(String),
    Status(ExternalStatus),
    StatusUnavailable(String),
}

impl ExternalPhase {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Waiting | Self::Running)
    }
}

impl ExternalJob {
    /// These paths are relative to the member's folder. `TASK` is the wrapper of the job's
    /// processes.
    pub const FILES: &str = "outside/files";
    pub const LOG: &str = "outside/log";
    pub const TASK: &str = "outside/task";
}

/// Prints a name such as `job 42`.
impl fmt::Display for ExternalJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "job {}", self.id.as_ref().unwrap_or(&self.name))
    }
}

impl Commands {
    /// Returns each command with its name.
    pub fn all(&self) -> impl Iterator<Item = (&'static str, &Vec<String>)> {
        let all = [
            ("submit", Some(&self.submit)),
            ("status", Some(&self.status)),
            ("history", self.history.as_ref()),
            ("logs", self.logs.as_ref()),
            ("cancel", Some(&self.cancel)),
            ("signal", self.signal.as_ref()),
            ("clean-up", self.clean_up.as_ref()),
        ];
        all.into_iter().filter_map(|(name, argv)| Some((name, argv?)))
    }

    /// Checks a launcher's answer before anything acts on it.
    pub fn check(&self, shares_files: bool) -> Result<(), String> {
        for (name, argv) in self.all() {
            if argv.first().is_none_or(String::is_empty) {
                return Err(format!("its {name} command is empty"));
            } else if argv.iter().any(|word| word.contains('\0')) {
                return Err(format!("its {name} command has a NUL byte"));
            }
        }
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        for (name, text) in &self.files {
            if !name.starts_with(char::is_alphanumeric) || !name.chars().all(is_plain) {
                return Err(format!("{name:?} is not a plain file name"));
            } else if text.contains('\0') {
                return Err(format!("its file {name} has a NUL byte"));
            }
        }
        if self.logs.is_some() || shares_files {
            Ok(())
        } else {
            Err("it has no logs command, and its external scheduler shares no files".into())
        }
    }
}

impl JobSpec {
    /// Moves the job's roles into its delegation, and leaves it one member, on the submit host.
    pub fn delegate(&mut self, engine: String, shares_files: bool) {
        let Role { name, command, .. } = self.roles.first().cloned().unwrap_or_default();
        let submitter = Role { name, command, slots: 1, ..Role::default() };
        let roles = mem::replace(&mut self.roles, vec![submitter]);
        self.delegation = Some(Delegation { engine, shares_files, roles });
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
}

impl Job {
    pub fn external_job(&self, member: &Member) -> Option<&ExternalJob> {
        self.attempts[member.attempt - 1].external.as_deref()
    }

    /// Returns the state to show to users. A job that waits in an external queue shows as queued.
    pub fn shown_state(&self) -> State {
        let is_unstarted = |attempt| self.start_of(attempt).is_none();
        if self.open_attempt().is_some_and(is_unstarted) { State::Queued } else { self.state() }
    }

    /// Returns when an attempt was given its machines, if it has been.
    pub fn start_of(&self, attempt: &Attempt) -> Option<Timestamp> {
        if self.spec.delegation.is_some() { attempt.launched } else { Some(attempt.placed) }
    }
}

impl Allocation {
    /// Returns the allocation that the launchers of a delegated job are given. It has the user's
    /// roles, with each member on a node that has a placeholder for an address. The last launcher
    /// is left out of the spec.
    pub fn on_nodes(&self, run_id: &str) -> Self {
        let mut spec = JobSpec::clone(&self.spec);
        spec.roles = self.spec.given_roles().to_vec();
        spec.sees_all_gpus = false;
        spec.launchers.pop();
        let WorkspaceInfo { folder, restored, variables, user, .. } = self.submit_host_workspace();
        let run = &run_id[..NAME_SUFFIX_LEN];
        let first_port = u32::from_str_radix(&run[..6], 16).unwrap_or(0);
        let allocation = |(slot, role): (u32, &Role)| {
            let port = |n| (PORTS.start + (first_port + 2 * slot + n) % PORTS.len() as u32) as u16;
            let address = match spec.slot_count() {
                1 => "127.0.0.1".into(),
                _ => format!("node-{slot}.{run}.invalid"),
            };
            let devices = (0..role.needs.gpus).collect_vec();
            MemberAllocation {
                member: MemberId { job: self.job, index: slot as usize },
                workspace_info: WorkspaceInfo {
                    folder: if self.spec.has_files() { folder.clone() } else { ".".into() },
                    address: Some(address),
                    ports: vec![port(0), port(1)],
                    device_ids: devices.iter().map(u32::to_string).collect(),
                    restored,
                    variables: variables.clone(),
                    user: user.clone(),
                    ..WorkspaceInfo::default()
                },
                placement: Placement { slot, machine: format!("node {slot}"), devices },
                machine_cpus: role.needs.cpus,
                sharers: 1,
                rented_cpus: None,
            }
        };
        let member_allocations = (0..).zip(spec.slots()).map(allocation).collect();
        Self {
            job: self.job,
            spec: spec.into(),
            attempt: self.attempt,
            member_allocations,
            peers: Vec::new(),
        }
    }

    pub fn handover(&self, run_id: &str) -> Handover {
        let roles = self.spec.given_roles();
        Handover {
            name: external_name(&self.spec.name, run_id),
            folder: self.beside_project(ExternalJob::FILES),
            log: self.beside_project(ExternalJob::LOG),
            image: roles.iter().find_map(|role| role.requirements.image.clone()),
            max_run: self.spec.max_run,
            // A restart would repeat the same plan, which is not told to resume, and so would
            // overwrite the checkpoint.
            may_restart: roles.iter().all(|role| role.resume_command.is_none()),
        }
    }

    /// Wraps each process in the task script, if the nodes share the submit host's files. The
    /// script finds the process's folder on the shared disk, and sets the user's own variables.
    pub fn wrap(&self, mut plan: Plan) -> Plan {
        let spec = &self.spec;
        let task = self.beside_project(ExternalJob::TASK);
        let roles = spec.given_roles().iter();
        let slots = roles.flat_map(|role| (0..role.slots).map(move |at| (role, at))).collect_vec();
        for (index, process) in plan.processes.iter_mut().enumerate().filter(|_| spec.has_files()) {
            let (role, at) = slots[process.slot as usize];
            let own = [
                ("SCHEDHOST_RANK", process.slot.to_string()),
                ("SCHEDHOST_WORLD_SIZE", slots.len().to_string()),
                ("SCHEDHOST_GPUS", role.needs.gpus.to_string()),
                ("SCHEDHOST_ROLE", role.name.clone()),
                ("SCHEDHOST_ROLE_INDEX", at.to_string()),
                ("SCHEDHOST_ROLE_SIZE", role.slots.to_string()),
            ];
            let own = own.into_iter().filter(|(name, _)| !spec.env.contains_key(*name));
            let planned = mem::take(&mut process.env).into_iter();
            let planned = planned.filter(|(name, value)| spec.env.get(name) != Some(value));
            process.argv = ["sh".into(), task.clone(), index.to_string(), "env".into()]
                .into_iter()
                .chain(own.map(|(name, value)| format!("{name}={value}")))
                .chain(planned.map(|(name, value)| format!("{name}={value}")))
                .chain(mem::take(&mut process.argv))
                .collect();
        }
        plan
    }

    fn submit_host_workspace(&self) -> WorkspaceInfo {
        self.member_allocations
            .first()
            .map(|allocation| allocation.workspace_info.clone())
            .unwrap_or_default()
    }

    fn beside_project(&self, path: &str) -> String {
        let project = self.submit_host_workspace().folder;
        format!("{}/{path}", project.rsplit_once('/').map_or(".", |(member, _)| member))
    }
}

/// Returns a DNS label that begins like the job's name, since Kubernetes accepts no other name.
fn external_name(job: &str, run_id: &str) -> String {
    let mut words = job.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut stem = words.join("-").to_ascii_lowercase();
    if !stem.starts_with(|c: char| c.is_ascii_lowercase()) {
        stem.insert_str(0, "job-");
    }
    stem.truncate(MAX_NAME_LEN - NAME_SUFFIX_LEN - 1);
    format!("{}-{}", stem.trim_end_matches('-'), &run_id[..NAME_SUFFIX_LEN])
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_name_becomes_a_dns_label() {
        let name = |job: &str| super::external_name(job, "0123456789abcdef");
        assert_eq!(name("My_Run[lr=0.1]"), "my-run-lr-0-1-0123456789ab");
        assert_eq!(name("3d"), "job-3d-0123456789ab");
        assert_eq!(name("日本語"), "job-0123456789ab");
        assert_eq!(name(&"x".repeat(99)).len(), 49);
        assert_eq!(name(&"ab-".repeat(30)).matches("--").count(), 0);
    }
}
