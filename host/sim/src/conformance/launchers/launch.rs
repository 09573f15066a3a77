//! The jobs that a launcher is asked to plan.

use std::iter;

use fastrand::Rng;
use itertools::Itertools;
use schedhost_core::{
    Allocation, JobId, JobSpec, LocalSgd, MemberAllocation, MemberId, Mount, Needs, Placement,
    Role, WHOLE, WorkspaceInfo, counted,
};

use crate::conformance::{
    Subject,
    shrink::{Case, modified},
};

pub const RUN_ID: &str = "5b0a6c1e8f0d4c579f4e2d1a7c3b9e60";
const MACHINES: [&str; 3] = ["a", "b", "c"];
/// Strings that a launcher with careless quoting would change.
const AWKWARD: [&str; 18] = [
    "two words",
    "",
    "it's",
    "say \"hi\"",
    "$HOME",
    "${local_rank}",
    "$$",
    "`id`",
    "one\ntwo",
    "back\\slash",
    "*.py",
    "~",
    "a;b|c&d",
    "#1",
    "{a,b}",
    " padded\t",
    "naïve 日本語",
    "100%s",
];
/// The text that follows the program in a command that is given as a string.
const SCRIPT: &str = r#"--out "$HOME/my runs" --note 'it costs $5'"#;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Launch {
    /// Each member's machine, as an index into [`MACHINES`].
    members: Vec<usize>,
    /// The number of GPUs that each member has.
    gpus: u32,
    arguments: Vec<String>,
    env: Vec<(String, String)>,
    shape: Shape,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Shape {
    #[default]
    Plain,
    /// The job's command is a string, which `sh` runs.
    Script,
    /// The last member has a role of its own.
    TwoRoles,
    /// The last member of a local-SGD job starts when the others run.
    LateJoiner,
    /// The machines have no addresses.
    Isolated,
    /// The job is for an external scheduler. Its processes get the first one's address, and a
    /// secret.
    Connected,
}

impl Launch {
    /// Returns cases with every shape and every awkward string, so that no seed can miss one.
    pub fn fixed() -> Vec<Self> {
        let single = Self { members: vec![0], ..Self::default() };
        let texts = AWKWARD.map(String::from);
        let env = texts.iter().zip(1..).map(|(text, n)| (format!("NOTE_{n}"), text.clone()));
        // Launchers often set this variable themselves, and the user's value must win.
        let env = env.chain([("OMP_NUM_THREADS".into(), "7".into())]).collect();
        let with_awkward_text = Self { arguments: texts.into(), env, ..single.clone() };
        let gang = Self { members: vec![0, 1, 0], gpus: 2, ..with_awkward_text.clone() };
        let shapes = [Shape::Script, Shape::TwoRoles, Shape::LateJoiner, Shape::Isolated];
        let shaped = shapes.map(|shape| Self { shape, ..gang.clone() });
        [single, with_awkward_text, gang].into_iter().chain(shaped).collect()
    }

    /// Returns the extra fixed case for a launcher that delegates to an external scheduler.
    pub fn connected() -> Self {
        Self { members: vec![0, 1], shape: Shape::Connected, ..Self::default() }
    }

    pub fn has_peers_and_secrets(&self) -> bool {
        self.shape == Shape::Connected
    }

    pub fn draw(rng: &mut Rng) -> Self {
        let text = |rng: &mut Rng| {
            let parts = rng.usize(1..=3);
            iter::repeat_with(|| AWKWARD[rng.usize(..AWKWARD.len())]).take(parts).collect()
        };
        let shapes = [Shape::Plain, Shape::Plain, Shape::Script, Shape::TwoRoles];
        Self {
            members: (0..rng.usize(1..=5)).map(|_| rng.usize(..MACHINES.len())).collect(),
            gpus: rng.u32(..=4),
            arguments: (0..rng.usize(..=4)).map(|_| text(rng)).collect(),
            env: (1..=rng.usize(..=2)).map(|n| (format!("NOTE_{n}"), text(rng))).collect(),
            shape: shapes[rng.usize(..shapes.len())],
        }
    }

    /// Returns the text after the program, if the command is a string.
    pub fn script(&self) -> Option<&'static str> {
        (self.shape == Shape::Script).then_some(SCRIPT)
    }

    /// Returns the arguments of the member in `slot`. Plain words stand at both ends, so that an
    /// empty or a padded argument cannot be lost there unnoticed.
    pub fn arguments(&self, slot: u32) -> Vec<String> {
        let is_last = self.shape == Shape::TwoRoles && slot as usize + 1 == self.members.len();
        let role = if is_last { "evaluator" } else { "worker" };
        let awkward = self.arguments.iter().map(String::as_str);
        ["--as", role].into_iter().chain(awkward).chain(["end"]).map(String::from).collect()
    }

    pub fn allocation(&self, subject: &Subject) -> Allocation {
        let slots = self.members.len() as u32;
        let role = |name: &str, first: u32, slots: u32| Role {
            name: name.into(),
            command: match self.script() {
                Some(script) => ["sh", "-c", &format!("{} {script}", subject.command.join(" "))]
                    .map(String::from)
                    .into(),
                None => [subject.command.clone(), self.arguments(first)].concat(),
            },
            slots,
            needs: Needs { cpus: 2 * WHOLE, gpus: self.gpus, gpu_share: WHOLE, ..Needs::default() },
            ..Role::default()
        };
        let own = u32::from(self.shape == Shape::TwoRoles);
        let roles = [role("worker", 0, slots - own), role("evaluator", slots - 1, own)];
        let is_late = self.shape == Shape::LateJoiner;
        let spec = JobSpec {
            name: "train".into(),
            roles: roles.into_iter().filter(|role| role.slots > 0).collect(),
            env: self.env.iter().cloned().collect(),
            secrets: vec!["HF_TOKEN".into()],
            params: subject.params.clone(),
            local_sgd: is_late.then_some(LocalSgd { rounds: 3, ..LocalSgd::default() }),
            ..JobSpec::default()
        };
        let mut peers =
            (0..self.members.len()).map(|index| self.member_allocation(index)).collect_vec();
        let member_allocations = peers.split_off(if is_late { peers.len() - 1 } else { 0 });
        Allocation { job: JobId(7), spec: spec.into(), attempt: 1, member_allocations, peers }
    }

    fn member_allocation(&self, index: usize) -> MemberAllocation {
        let machine = self.members[index];
        let sharers =
            |members: &[usize]| members.iter().filter(|&&it| it == machine).count() as u32;
        let first_device = sharers(&self.members[..index]) * self.gpus;
        let devices = (first_device..first_device + self.gpus).collect_vec();
        let home = format!("/home/a user/.schedhost/7-{index}");
        let first_port = 41000 + 10 * index as u16;
        let is_reachable = self.shape != Shape::Isolated;
        let workspace_info = WorkspaceInfo {
            folder: format!("{home}/project"),
            enter: vec!["sh".into(), format!("{home}/enter")],
            address: is_reachable.then(|| address(machine)),
            interface: is_reachable.then(|| "eth0".into()),
            ports: (first_port..first_port + 4).collect(),
            device_ids: devices.iter().map(u32::to_string).collect(),
            mounts: vec![Mount { source: home.clone(), target: home, writable: true }],
            variables: vec!["CUDA_VISIBLE_DEVICES".into(), "SCHEDHOST_JOB".into()],
            user: "1000:1000".into(),
            ..WorkspaceInfo::default()
        };
        MemberAllocation {
            member: MemberId { job: JobId(7), index },
            placement: Placement { slot: index as u32, machine: MACHINES[machine].into(), devices },
            workspace_info,
            machine_cpus: 16 * WHOLE,
            sharers: sharers(&self.members),
            rented_cpus: None,
        }
    }
}

fn address(machine: usize) -> String {
    format!("192.0.2.{}", machine + 1)
}

impl Case for Launch {
    fn simpler(&self) -> Vec<Self> {
        let mut candidates = vec![
            modified(self, |it| it.shape = Shape::Plain),
            modified(self, |it| it.env.clear()),
            modified(self, |it| it.arguments.clear()),
            modified(self, |it| it.gpus /= 2),
        ];
        let members = (0..self.members.len()).rev();
        let arguments = (0..self.arguments.len()).rev();
        candidates.extend(members.map(|at| modified(self, |it| _ = it.members.remove(at))));
        candidates.extend(arguments.map(|at| modified(self, |it| _ = it.arguments.remove(at))));
        candidates
            .extend((0..self.env.len()).rev().map(|at| modified(self, |it| _ = it.env.remove(at))));
        candidates.retain(|candidate| !candidate.members.is_empty());
        candidates
    }

    fn describe(&self) -> Vec<String> {
        let member = |index: usize| {
            let MemberAllocation { placement: Placement { machine, .. }, workspace_info, .. } =
                self.member_allocation(index);
            let (gpus, ports) = (counted(self.gpus as usize, "GPU"), workspace_info.ports);
            let address = workspace_info.address.unwrap_or("no address".into());
            let command = match self.script() {
                Some(script) => format!("its command is a string that ends in {script}"),
                None => format!("its command ends in {:?}", self.arguments(index as u32)),
            };
            format!("slot {index}: on {machine} ({address}), {gpus}, ports {ports:?}; {command}")
        };
        let env = self.env.iter().map(|(name, value)| format!("the user sets {name} to {value:?}"));
        let late = (self.shape == Shape::LateJoiner)
            .then(|| "the job averages its weights, and only its last slot is launched".into());
        let connected = (self.has_peers_and_secrets())
            .then(|| "it has the secret HF_TOKEN, and LEADER has the address of slot 0".into());
        (0..self.members.len()).map(member).chain(env).chain(late).chain(connected).collect()
    }
}
