//! Submits and follows an external job from the submit host of its external scheduler.
//!
//! No process of ours stays running there, because login nodes kill long-lived processes.

use std::{fs, time::Duration};

use itertools::Itertools;
use schedhost_compat::metrics_file;
use schedhost_core::{CommandOutput, ExitMarkers, ExternalJob};
use schedhost_protocol::{
    RawPath,
    command::{Command, Place, Run},
    files::{FileOperation, ReadFile},
    process::{MESSAGES_FILE, Program, marker},
};

use crate::{
    Error, Logs, Process, Secrets, Workspace, error::sanitize, kit, member::MemberFolder,
    quote::quote,
};

/// A command that takes longer is killed.
const TIMEOUT: Duration = Duration::from_secs(120);
const LOGS: [&str; 2] = ["stdout", "stderr"];
const MAX_STDERR_BYTES: usize = 16 << 10;
/// The exit code of a command that vanished without one. A shell reports SIGKILL this way.
const VANISHED: i32 = 137;

pub struct SubmitHost<'a> {
    workspace: &'a Workspace,
    job: &'a ExternalJob,
    processes: usize,
}

impl<'a> SubmitHost<'a> {
    /// A command's output beyond this size is dropped.
    pub const MAX_OUTPUT_BYTES: usize = 8 << 20;

    pub fn new(workspace: &'a Workspace, job: &'a ExternalJob, processes: usize) -> Self {
        Self { workspace, job, processes }
    }

    /// Returns whether the submit command has ever been started.
    pub async fn was_submitted(&self) -> bool {
        // If the machine cannot tell, the job may have been submitted.
        self.submission().was_started().await.unwrap_or(true)
    }

    /// Runs the submit command to its end, unless it has ever been started. It is detached, so
    /// neither a lost connection nor the host's death cuts it short or loses its reply.
    pub async fn submit(&self, secrets: &Secrets) -> Result<(), Error> {
        let member = self.member();
        let commands = &self.job.commands;
        let mut operations = vec![FileOperation::CreateFolder(self.file(ExternalJob::FILES))];
        if member.link().exists(member.file("ready")).await? {
            let task = self.task_script().await?;
            operations.push(FileOperation::write(self.file(ExternalJob::TASK), task));
        }
        for (name, text) in &commands.files {
            let path = self.file(&format!("{}/{name}", ExternalJob::FILES));
            operations.push(FileOperation::write(path, text));
        }
        // The files are created here, so that no cache of a network disk remembers them as missing.
        operations.extend(self.in_each_process(&["exchange"]).map(FileOperation::CreateFolder));
        operations.extend(self.in_each_process(&LOGS).map(FileOperation::Touch));
        member.link().apply(operations).await?;
        // A sweep's jobs take turns.
        let _turn = member.machine().locks().exclusive("submitting").await;
        let program = Program::Command(self.command(&commands.submit));
        self.workspace.spawner().spawn(&self.submission(), program, secrets).await?;
        self.submission().watch().until(|status| status.has_ended()).await;
        Ok(())
    }

    /// Returns the result of a submit command that was started. Its logs are copied to `copy`.
    pub async fn reply(&self, secrets: &Secrets, copy: &Logs) -> Result<CommandOutput, Error> {
        // The logs are read into memory whole, so their size is limited.
        let max_log = Self::MAX_OUTPUT_BYTES as u64;
        let process = self.submission().masking(secrets).with_max_log(max_log);
        let code = process.follow(copy).await?.code.unwrap_or(VANISHED);
        process.copy_remaining_logs(copy, Process::FINAL_OUTPUT_TIMEOUT).await?;
        let [stdout, stderr] =
            [&copy.stdout, &copy.stderr].map(|it| fs::read(it).unwrap_or_default());
        Ok(output(code, stdout, &stderr))
    }

    /// Prevents the submit command and the job's processes from starting, if they have not yet.
    pub async fn forbid_starts(&self) -> Result<(), Error> {
        self.member()
            .link()
            .apply([FileOperation::Touch(self.file(marker::STOPPED)).ignoring_failure()])
            .await
    }

    /// Runs a command other than submit, with these variables. A machine runs one at a time.
    pub async fn ask(
        &self,
        argv: &[String],
        variables: &[(&str, &str)],
    ) -> Result<CommandOutput, Error> {
        let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
        let request = Run {
            base: self.workspace.spawner().base_environment(variables.collect()),
            command: self.command(argv),
            timeout: TIMEOUT,
            max_output_bytes: Self::MAX_OUTPUT_BYTES,
        };
        let _turn = self.member().machine().locks().exclusive("asking").await;
        let printed = self.member().link().call(request).await?;
        Ok(output(printed.code, printed.stdout, &printed.stderr))
    }

    /// Marks the job's processes as running, so that their logs and messages are followed.
    pub async fn open(&self) -> Result<(), Error> {
        if self.member().link().exists(self.member().path().into()).await? {
            self.update_processes(self.in_each_process(&["outside"]).map(FileOperation::Touch))
                .await?;
        }
        Ok(())
    }

    /// Marks the job's processes as ended. It opens their files first, which makes a network disk
    /// report their true sizes.
    pub async fn close(&self) -> Result<(), Error> {
        let reopen =
            self.in_each_process(&[LOGS[0], LOGS[1], MESSAGES_FILE]).map(FileOperation::Reopen);
        let close = self.in_each_process(&["outside"]).map(FileOperation::Remove);
        self.update_processes(reopen.chain(close)).await
    }

    /// Reads the markers that the agent writes on a node when a process ends.
    pub async fn exit_markers(&self) -> Result<ExitMarkers, Error> {
        let link = self.member().link();
        let done = link.sizes(self.in_each_process(&["done"]).collect()).await?;
        let logs = link.sizes(self.in_each_process(&LOGS).collect()).await?;
        let failed =
            link.read_text(self.member().file("outside/failed")).await?.unwrap_or_default();
        let failure = failed.split_whitespace().collect_tuple().and_then(|(process, code)| {
            let process = process.parse().ok().filter(|&index| index < self.processes)?;
            Some(ExitMarkers::Failed {
                process,
                code: code.parse().ok().filter(|&code| code != 0)?,
            })
        });
        Ok(match failure {
            Some(failure) => failure,
            None if !failed.trim().is_empty() => ExitMarkers::Unfinished,
            None if done.iter().all(Option::is_some) => ExitMarkers::AllSucceeded,
            None if logs.iter().any(|size| *size > Some(0)) => ExitMarkers::Unfinished,
            None => ExitMarkers::None,
        })
    }

    /// Returns the last line of the external scheduler's log, or `None` if there is no such file.
    pub async fn scheduler_error_line(&self) -> Result<Option<String>, Error> {
        let link = self.member().link();
        let path = self.file(ExternalJob::LOG);
        let Some(size) = link.sizes(vec![path.clone()]).await?[0] else { return Ok(None) };
        let length = MAX_STDERR_BYTES as u64;
        let end = link.call(ReadFile { path, offset: size.saturating_sub(length), length }).await?;
        let end = String::from_utf8_lossy(&end.unwrap_or_default()).into_owned();
        Ok(Some(sanitize(end.lines().next_back().unwrap_or_default().as_bytes())))
    }

    /// Returns the script that the external scheduler runs for each process.
    async fn task_script(&self) -> Result<String, Error> {
        let member = self.member();
        let _turn = member.machine().locks().exclusive("node agents").await;
        let other_agents = kit::install_node_agents(member.link(), member.facts()).await?;
        let variables = [
            ("agent", member.facts().agent.as_str()),
            ("other_agents", &other_agents),
            ("member", member.path()),
            ("metrics_variable", metrics_file::PATH_VARIABLE),
        ];
        let variables = variables.map(|(name, value)| format!("{name}={}\n", quote(value)));
        Ok(variables.concat() + include_str!("../boot/start-task.sh"))
    }

    /// Changes the processes' folders, and brings their watches up to date.
    async fn update_processes(
        &self,
        operations: impl Iterator<Item = FileOperation>,
    ) -> Result<(), Error> {
        self.member().link().apply(operations.collect_vec()).await?;
        self.member().read_statuses(self.processes).await.map(drop)
    }

    /// A job whose folder is gone can still be cancelled, if the commands need no set-up.
    fn command(&self, argv: &[String]) -> Command {
        Command::new(argv).at(Place::Member(self.member().path().into()))
    }

    fn submission(&self) -> Process {
        self.workspace.spawner().process_in(self.member().file("submit"))
    }

    fn in_each_process(&self, names: &[&str]) -> std::vec::IntoIter<RawPath> {
        let paths = (0..self.processes).cartesian_product(names);
        paths.map(|(index, name)| self.file(&format!("{index}/{name}"))).collect_vec().into_iter()
    }

    fn file(&self, name: &str) -> RawPath {
        self.member().file(name).into()
    }

    fn member(&self) -> &MemberFolder {
        self.workspace.folder()
    }
}

fn output(code: i32, mut stdout: Vec<u8>, stderr: &[u8]) -> CommandOutput {
    stdout.truncate(SubmitHost::MAX_OUTPUT_BYTES);
    let stderr = &stderr[stderr.len().saturating_sub(MAX_STDERR_BYTES)..];
    CommandOutput { code, stdout, stderr: String::from_utf8_lossy(stderr).into() }
}
