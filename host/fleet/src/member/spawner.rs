//! Starts a member's processes, each under its own supervisor: see `sh/supervise.sh`.

use schedhost_compat::metrics_file;
use schedhost_core::PlannedProcess;

use super::{InheritedEnvironment, MemberFolder};
use crate::{
    Error, Process, Secrets,
    process::METRICS_FILE,
    quote::{command_line, exports, sh},
    session::Lane,
};

#[derive(Clone, Copy)]
pub(crate) struct Spawner<'a> {
    member: &'a MemberFolder,
    inherited: &'a InheritedEnvironment,
    /// The most bytes of each log that are copied to the host.
    max_log: u64,
}

impl<'a> Spawner<'a> {
    /// The variables that [`start`](Self::start) sets for each process.
    pub const PROCESS_VARIABLES: [&'static str; 2] =
        ["SCHEDHOST_EXCHANGE", metrics_file::PATH_VARIABLE];

    pub fn new(
        member: &'a MemberFolder,
        inherited: &'a InheritedEnvironment,
        max_log: u64,
    ) -> Self {
        Self { member, inherited, max_log }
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
    ) -> Result<(), Error> {
        let process = self.process_in(self.member.process_folder(index));
        let script = [
            sh!(
                r#"export SCHEDHOST_EXCHANGE={}/exchange
                export {}={}/{}
                . {}/prelude
                "#,
                process.folder(),
                metrics_file::PATH_VARIABLE,
                process.folder(),
                METRICS_FILE,
                self.member.path()
            ),
            exports(&plan.env),
            // A container gets the job's `PATH` as it is, since it does not use our environment.
            if plan.clean_up.is_some() { "schedhost_first= schedhost_aliases=\n" } else { "" }
                .to_owned(),
            format!("extend_python_path\nexec {}\n", command_line(&plan.argv)),
        ];
        self.spawn(&process, &script.concat(), secrets)
            .await
            .map_err(|error| error.during("starting"))
    }

    /// Runs `script` under a supervisor as part of this member, unless `process` was ever started.
    pub async fn spawn(
        &self,
        process: &Process,
        script: &str,
        secrets: &Secrets,
    ) -> Result<(), Error> {
        let supervise = sh!(
            "supervise {}/supervise.sh {} {} {} {} {}/run.$$",
            self.member.facts().kit,
            process.folder(),
            self.member.path(),
            self.member.mark(),
            self.member.facts().wake_fifo(),
            process.folder()
        );
        let prepare = sh!(
            r#"folder={}; [ ! -s "$folder/pid" ] || exit 0
            [ -d {} ] || fail 'its folder has been removed'
            [ ! -f "$environment_file" ] || sh -n "$environment_file" || fail 'correct that file, or remove it'
            [ -d "$folder/exchange" ] || mkdir -p "$folder/exchange"; write_in_place "$folder/run.$$" {}"#,
            process.folder(),
            self.member.path(),
            script,
        );
        let environment = self.inherited.script() + &exports(secrets);
        let script = format!(
            r#"{prepare}
            stderr_text=$({environment}{supervise} 2>&1) || :
            [ -s "$folder/pid" ] || fail "cannot claim $folder (is the disk full?) $stderr_text""#
        );
        self.member.link().run(Lane::Quick, &script).await.map(drop)
    }
}
