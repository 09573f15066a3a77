//! Starts a member's processes.

use std::sync::Arc;

use schedhost_compat::metrics_file;
use schedhost_core::PlannedProcess;
use schedhost_protocol::{
    checkpoint::SnapshotPlan,
    command::{BaseEnvironment, Command, Place},
    process::{METRICS_FILE, Program, Spawn, TimeLimit},
};

use super::MemberFolder;
use crate::{Error, Process, Secrets, Variables};

#[derive(Clone, Copy)]
pub(crate) struct Spawner<'a> {
    pub member: &'a MemberFolder,
    /// The variables that replace the login's own.
    pub inherited: Option<&'a Arc<Variables>>,
    /// The most bytes of each log that are copied to the host.
    pub max_log: u64,
}

impl Spawner<'_> {
    /// The variables that [`start`](Self::start) sets for each process.
    pub const PROCESS_VARIABLES: [&'static str; 2] =
        ["SCHEDHOST_EXCHANGE", metrics_file::PATH_VARIABLE];

    pub fn base_environment(&self, variables: Variables) -> BaseEnvironment {
        BaseEnvironment { inherited: self.inherited.cloned(), variables }
    }

    /// Returns the process that has this folder, whether or not it has been started.
    pub fn process_in(&self, folder: String) -> Process {
        Process::new(self.member.machine().clone(), folder, self.max_log)
    }

    /// Starts a planned process, unless it has ever been started.
    pub async fn start(
        &self,
        index: usize,
        plan: &PlannedProcess,
        secrets: &Secrets,
        time_limit: Option<TimeLimit>,
        snapshots: Option<SnapshotPlan>,
    ) -> Result<(), Error> {
        let folder = self.member.process_folder(index);
        let command = Command {
            // A container does not use our Python environment.
            keeps_path: plan.clean_up.is_some(),
            ..Command::new(&plan.argv)
                .at(Place::Member(self.member.path().into()))
                .with_all(&plan.env)
        };
        let mut request = self.request(&folder, Program::Command(command), secrets);
        let paths = [format!("{folder}/exchange"), format!("{folder}/{METRICS_FILE}")];
        request
            .base
            .variables
            .extend(Self::PROCESS_VARIABLES.map(String::from).into_iter().zip(paths));
        let request = Spawn { time_limit, snapshots, ..request };
        let gpu_claims = self.member.machine().gpu_claims();
        let started = gpu_claims.spawn_with_claim(self.member.link(), request).await;
        started.map_err(|error| error.during("starting"))
    }

    /// Runs `program` as part of this member, unless `process` was ever started.
    pub async fn spawn(
        &self,
        process: &Process,
        program: Program,
        secrets: &Secrets,
    ) -> Result<(), Error> {
        self.member.link().call(self.request(process.folder(), program, secrets)).await
    }

    fn request(&self, folder: &str, program: Program, secrets: &Secrets) -> Spawn {
        Spawn {
            member: self.member.identity(),
            folder: folder.into(),
            base: self.base_environment(secrets.clone()),
            program,
            secrets: secrets.values().cloned().collect(),
            time_limit: None,
            snapshots: None,
        }
    }
}
