//! Jobs that an outside engine runs, such as Slurm. `wit/delegation.wit` explains the launcher's part.
//!
//! Such a job has one member, which needs nothing, on the machine from which the engine is reached.

use std::{collections::BTreeMap, fmt, mem, time::Duration};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    Allocation, Attempt, Job, JobSpec, Member, MemberAllocation, MemberId, Placement, Plan, Role,
    State, Timestamp, WorkspaceInfo,
};

/// Arena's limit, which is the lowest that we know.
const MAX_NAME: usize = 49;
/// How much of the run's id makes a name unique.
const NAME_SUFFIX: usize = 12;
/// The nodes cannot be asked for free ports, so each run takes its own from here.
const PORTS: std::ops::Range<u32> = 20000..32000;

/// What a job asks of the engine that its last launcher speaks to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Delegation {
    /// As that launcher calls itself.
    pub engine: String,
    /// Whether the engine's nodes see the machine's files.
    pub shares_files: bool,
    pub roles: Vec<Role>,
}

/// One attempt, as its engine has it. It is on record before it is submitted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExternalJob {
    pub name: String,
    pub commands: Commands,
    /// Whether the engine is known to have had it.
    pub is_accepted: bool,
    pub id: Option<String>,
    pub phase: ExternalPhase,
    pub detail: String,
    /// Why the engine's account cannot be had just now.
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
    /// After a failure: the index of the process that failed first, and what it last said.
    pub culprit: Option<usize>,
    pub error_line: Option<String>,
}

/// News of an outside job.
#[derive(Clone, Debug, PartialEq)]
pub enum ExternalJobEvent {
    /// With the processes whose logs will come home.
    Planned(Plan, Box<ExternalJob>),
    Accepted(Option<String>),
    Refused(String),
    Status(ExternalStatus),
    Silence(String),
}

impl ExternalPhase {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Waiting | Self::Running)
    }
}

impl ExternalJob {
    /// Where its files are, in its member's folder. `task` is the wrapper of its processes.
    pub const FILES: &str = "outside/files";
    pub const LOG: &str = "outside/log";
    pub const TASK: &str = "outside/task";
}

/// Such as `job 42`.
impl fmt::Display for ExternalJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "job {}", self.id.as_ref().unwrap_or(&self.name))
    }
}

impl Commands {
    /// Each with its name.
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
                return Err(format!("{name:?} is no plain name for a file"));
            } else if text.contains('\0') {
                return Err(format!("its file {name} has a NUL byte"));
            }
        }
        match self.logs.is_some() || shares_files {
            true => Ok(()),
            false => Err("it has no logs command, and its engine shares no files".into()),
        }
    }
}

impl JobSpec {
    /// Gives its roles to the engine, and leaves it the one member that speaks to that.
    pub fn delegate(&mut self, engine: String, shares_files: bool) {
        let Role { name, command, .. } = self.roles.first().cloned().unwrap_or_default();
        let envoy = Role { name, command, slots: 1, ..Role::default() };
        let roles = mem::replace(&mut self.roles, vec![envoy]);
        self.delegation = Some(Delegation { engine, shares_files, roles });
        // Which devices it sees is for the engine to say.
        self.sees_all_gpus = true;
    }

    /// The roles as its user gave them.
    pub fn given_roles(&self) -> &[Role] {
        self.delegation.as_ref().map_or(&self.roles, |delegation| &delegation.roles)
    }

    /// Whether the project is sent to its machines.
    pub fn has_files(&self) -> bool {
        self.delegation.as_ref().is_none_or(|delegation| delegation.shares_files)
    }
}

impl Job {
    pub fn external_job(&self, member: &Member) -> Option<&ExternalJob> {
        self.attempts[member.attempt - 1].external.as_deref()
    }

    /// Its state for people, to whom a job that waits in another's queue is queued.
    pub fn shown_state(&self) -> State {
        let is_unstarted = |attempt| self.start_of(attempt).is_none();
        if self.open_attempt().is_some_and(is_unstarted) { State::Queued } else { self.state() }
    }

    /// When an attempt was given its machines, if it has been.
    pub fn start_of(&self, attempt: &Attempt) -> Option<Timestamp> {
        if self.spec.delegation.is_some() { attempt.launched } else { Some(attempt.placed) }
    }
}

impl Allocation {
    /// What the launchers of a delegated job are told: its own roles, with each member on a node
    /// that has a placeholder for an address. The last launcher is left out of the spec.
    pub fn on_nodes(&self, run_id: &str) -> Self {
        let mut spec = JobSpec::clone(&self.spec);
        (spec.roles, spec.sees_all_gpus) = (self.spec.given_roles().to_vec(), false);
        spec.launchers.pop();
        let WorkspaceInfo { folder, restored, variables, user, .. } = self.envoy();
        let run = &run_id[..NAME_SUFFIX];
        let first_port = u32::from_str_radix(&run[..6], 16).unwrap_or(0);
        let seat = |(slot, role): (u32, &Role)| {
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
        let seats = (0..).zip(spec.slots()).map(seat).collect();
        Self { job: self.job, spec: spec.into(), attempt: self.attempt, seats, peers: Vec::new() }
    }

    pub fn handover(&self, run_id: &str) -> Handover {
        let roles = self.spec.given_roles();
        Handover {
            name: outside_name(&self.spec.name, run_id),
            folder: self.beside_project(ExternalJob::FILES),
            log: self.beside_project(ExternalJob::LOG),
            image: roles.iter().find_map(|role| role.requirements.image.clone()),
            max_run: self.spec.max_run,
            // The same plan again would not be told to resume, and would overwrite the checkpoint.
            may_restart: roles.iter().all(|role| role.resume_command.is_none()),
        }
    }

    /// Has each process of a plan for the nodes find its place on the disk that they share, if
    /// they do. That sets the user's own variables too.
    pub fn wrap(&self, mut plan: Plan) -> Plan {
        let (spec, task) = (&self.spec, self.beside_project(ExternalJob::TASK));
        let roles = spec.given_roles().iter();
        let seats = roles.flat_map(|role| (0..role.slots).map(move |at| (role, at))).collect_vec();
        for (index, process) in plan.processes.iter_mut().enumerate().filter(|_| spec.has_files()) {
            let (role, at) = seats[process.slot as usize];
            let own = [
                ("SCHEDHOST_RANK", process.slot.to_string()),
                ("SCHEDHOST_WORLD_SIZE", seats.len().to_string()),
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

    fn envoy(&self) -> WorkspaceInfo {
        self.seats.first().map(|seat| seat.workspace_info.clone()).unwrap_or_default()
    }

    fn beside_project(&self, path: &str) -> String {
        let project = self.envoy().folder;
        format!("{}/{path}", project.rsplit_once('/').map_or(".", |(member, _)| member))
    }
}

/// A DNS label that begins like the job's name, since Kubernetes takes nothing else.
fn outside_name(job: &str, run_id: &str) -> String {
    let words = job.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut stem = { words }.join("-").to_ascii_lowercase();
    if !stem.starts_with(|c: char| c.is_ascii_lowercase()) {
        stem.insert_str(0, "job-");
    }
    stem.truncate(MAX_NAME - NAME_SUFFIX - 1);
    format!("{}-{}", stem.trim_end_matches('-'), &run_id[..NAME_SUFFIX])
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_name_becomes_a_dns_label() {
        let name = |job: &str| super::outside_name(job, "0123456789abcdef");
        assert_eq!(name("My_Run[lr=0.1]"), "my-run-lr-0-1-0123456789ab");
        assert_eq!(name("3d"), "job-3d-0123456789ab");
        assert_eq!(name("日本語"), "job-0123456789ab");
        assert_eq!(name(&"x".repeat(99)).len(), 49);
        assert_eq!(name(&"ab-".repeat(30)).matches("--").count(), 0);
    }
}
