//! Example launches, for testing a launcher with plain `cargo test`.

use super::{Launch, Member, Mount};
use crate::{Needs, Placement, Role};

impl Launch {
    /// Creates the first attempt of a job with these members, for a test.
    ///
    /// ```
    /// use schedhost_sdk::launcher::{Launch, Member};
    ///
    /// let member = |slot| Member::example(slot).running(["python", "train.py"]).with_gpus([0, 1]);
    /// let launch = Launch::example([member(0), member(1)]).with_env("SEED", "7");
    /// let plan = launch.plain_plan(); // What `Launcher::revise` is given.
    /// assert_eq!(plan.processes[1].variable("SEED"), Some("7"));
    /// assert_eq!(launch.roles[0].slots, 2);
    /// ```
    pub fn example(members: impl IntoIterator<Item = Member>) -> Self {
        Self {
            job: 1,
            name: "train".into(),
            attempt: 1,
            run_id: "0123456789abcdef".repeat(2),
            slots: 0,
            roles: Vec::new(),
            sees_all_gpus: false,
            local_sgd: false,
            env: Vec::new(),
            secrets: Vec::new(),
            params: "{}".into(),
            members: members.into_iter().collect(),
            peers: Vec::new(),
            labels: Vec::new(),
        }
        .recounted()
    }

    /// Sets the members that are already running, which the launched members join.
    pub fn with_peers(self, peers: impl IntoIterator<Item = Member>) -> Self {
        Self { peers: peers.into_iter().collect(), ..self }.recounted()
    }

    /// Sets the job's `params` to this JSON object.
    pub fn with_params(self, params: impl ToString) -> Self {
        Self { params: params.to_string(), ..self }
    }

    /// Adds a variable, as if the user had set it.
    pub fn with_env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Adds a secret of this name.
    pub fn with_secret(mut self, name: &str) -> Self {
        self.secrets.push(name.into());
        self
    }

    /// Recomputes the roles and the number of slots from the members and peers.
    fn recounted(self) -> Self {
        let mut all: Vec<_> = self.members.iter().chain(&self.peers).collect();
        all.sort_by_key(|member| member.placement.slot);
        let role = |members: &[&Member]| {
            let first = members[0];
            let slots = members.len() as u32;
            let needs = Needs {
                cpus: first.cpus,
                memory_mib: 0,
                gpus: first.placement.devices.len() as u32,
                gpu_share: 1000,
                vram_mib: 0,
                gpu_models: None,
            };
            Role::new(&first.role, slots, needs)
        };
        let roles = all.chunk_by(|one, next| one.role == next.role).map(role).collect();
        Self { slots: all.len() as u32, roles, ..self }
    }
}

impl Member {
    /// Creates a member for a test. Slot 0 is alone on the machine `m0`, at `10.0.0.1`, and so on.
    pub fn example(slot: u32) -> Self {
        let folder = format!("/members/{slot}");
        Self {
            number: slot,
            placement: Placement { slot, machine: format!("m{slot}"), devices: Vec::new() },
            role: "main".into(),
            command: vec!["true".into()],
            folder: format!("{folder}/project"),
            enter: vec!["sh".into(), format!("{folder}/enter")],
            address: Some(format!("10.0.0.{}", slot + 1)),
            interface: Some("eth0".into()),
            ports: vec![20000, 20001],
            cpus: 1000,
            machine_cpus: 8000,
            sharers: 1,
            device_ids: Vec::new(),
            mounts: vec![Mount::writable(&folder, &folder)],
            variables: vec!["SCHEDHOST_RANK".into()],
            user: "1000:1000".into(),
            labels: Vec::new(),
        }
    }

    /// Sets the member's command.
    pub fn running(self, command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { command: command.into_iter().map(Into::into).collect(), ..self }
    }

    /// Sets the member's role.
    pub fn in_role(self, role: &str) -> Self {
        Self { role: role.into(), ..self }
    }

    /// Gives the member the whole GPUs that have these indexes.
    pub fn with_gpus(mut self, indexes: impl IntoIterator<Item = u32>) -> Self {
        self.placement.devices = indexes.into_iter().collect();
        self.device_ids = self.placement.devices.iter().map(u32::to_string).collect();
        self
    }
}
