//! Submits and follows an external job from the submit host of its external scheduler.
//!
//! No process of ours stays running there, because login nodes kill long-lived processes.

use std::fs;

use itertools::Itertools;
use schedhost_compat::metrics_file;
use schedhost_core::{CommandOutput, ExitMarkers, ExternalJob};

use crate::{
    Error, Logs, Process, Secrets, Workspace,
    error::sanitize,
    quote::{command_line, sh},
    session::Lane,
};

/// A command that takes longer is killed, where the machine has `timeout`.
const TIMEOUT_SECONDS: u32 = 120;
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
        self.submission().watch().until(|_| true).await.was_started()
    }

    /// Runs the submit command to its end, unless it has ever been started. It is detached, so
    /// neither a lost connection nor the host's death cuts it short or loses its reply.
    pub async fn submit(&self, secrets: &Secrets) -> Result<(), Error> {
        let member = self.workspace.folder();
        let commands = &self.job.commands;
        let ask = sh!(". {}/prelude; exec \"$@\"\n", member.path());
        let task = sh!("metrics_file_variable={}\n", metrics_file::PATH_VARIABLE)
            + include_str!("../sh/task.sh");
        let mut script = sh!(
            "cd {}; mkdir -p {}; replace_file outside/ask {}; replace_file {} {}\n",
            member.path(),
            ExternalJob::FILES,
            ask,
            ExternalJob::TASK,
            task,
        );
        for (name, text) in &commands.files {
            script += &sh!("replace_file {}/{} {}\n", ExternalJob::FILES, name, text);
        }
        // The files are created here, so that no cache of a network disk remembers them as missing.
        script +=
            &self.for_each_process(r#"mkdir -p "$n/exchange"; true >>"$n/stdout" 2>>"$n/stderr""#);
        member.link().run(Lane::Slow, &script).await?;

        // A sweep's jobs take turns.
        let _turn = member.machine().locks().exclusive("submitting").await;
        let run = sh!("exec sh {}/outside/ask ", member.path()) + &command_line(&commands.submit);
        self.workspace.spawner().spawn(&self.submission(), &run, secrets).await?;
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
        self.run("true >stopped || true").await.map(drop)
    }

    /// Runs a command other than submit, with these variables. A machine runs one at a time.
    pub async fn ask(
        &self,
        argv: &[String],
        variables: &[(&str, &str)],
    ) -> Result<CommandOutput, Error> {
        let member = self.workspace.folder();
        let mut variables =
            variables.iter().map(|(name, value)| sh!("export {}={}\n", name, value));
        // A job whose folder is gone can still be cancelled, if the commands need no set-up.
        let script = &format!(
            r#"set +e; {}{}set -- {}
            {}
            ! command -v timeout >/dev/null || set -- timeout -s KILL {TIMEOUT_SECONDS} "$@"
            {{ trailer=$({{ {{ "$@" 2>&4 3>&- 4>&- 5>&-; echo " $?" >&4; }} | head -c {} >&5; }} 4>&1); }} 5>&1
            printf '\0%s' "$trailer""#,
            self.workspace.inherited().script(),
            variables.join(""),
            command_line(argv),
            sh!(r#"ask={}/outside/ask; [ ! -f "$ask" ] || set -- sh "$ask" "$@""#, member.path()),
            Self::MAX_OUTPUT_BYTES,
        );
        let _turn = member.machine().locks().exclusive("asking").await;
        let mut printed = member.link().run_for_bytes(Lane::Slow, script).await?;
        let malformed = || Error::invalid_reply("a command's reply was invalid");
        // A NUL ends the command's stdout. Its stderr, a space and its exit code follow.
        let end = printed.iter().rposition(|&byte| byte == 0).ok_or_else(malformed)?;
        let trailer = printed.split_off(end);
        let space = trailer.iter().rposition(|&byte| byte == b' ').ok_or_else(malformed)?;
        let code = str::from_utf8(&trailer[space + 1..]).ok().and_then(|code| code.parse().ok());
        Ok(output(code.ok_or_else(malformed)?, printed, &trailer[1..space]))
    }

    /// Marks the job's processes as running, so that their logs and messages are followed.
    pub async fn open(&self) -> Result<(), Error> {
        self.run(&self.for_each_process(r#"true >"$n/outside""#)).await.map(drop)
    }

    /// Marks the job's processes as ended. It opens their files first, which makes a network disk
    /// report their true sizes.
    pub async fn close(&self) -> Result<(), Error> {
        let close = r#"head -c 1 "$n"/std??? "$n/exchange/messages" >/dev/null 2>&1 || :; rm -f "$n/outside""#;
        self.run(&self.for_each_process(close)).await.map(drop)
    }

    /// Reads the markers that `sh/task.sh` writes when a process ends.
    pub async fn exit_markers(&self) -> Result<ExitMarkers, Error> {
        let check = r#"[ -e "$n/done" ] || is_done=''; [ ! -s "$n/stdout" ] && [ ! -s "$n/stderr" ] || has_output=1"#;
        let script = format!(
            r#"is_done=done has_output=''; {}
            cat outside/failed 2>/dev/null || echo ${{is_done:-$has_output}}"#,
            self.for_each_process(check)
        );
        let markers = self.run(&script).await?;
        let failure = markers.split_whitespace().collect_tuple().and_then(|(process, code)| {
            let process = process.parse().ok().filter(|&index| index < self.processes)?;
            Some(ExitMarkers::Failed {
                process,
                code: code.parse().ok().filter(|&code| code != 0)?,
            })
        });
        Ok(failure.unwrap_or(match markers.trim() {
            "done" => ExitMarkers::AllSucceeded,
            "" => ExitMarkers::None,
            _ => ExitMarkers::Unfinished,
        }))
    }

    /// Returns the last line of the external scheduler's log, or `None` if there is no such file.
    pub async fn scheduler_error_line(&self) -> Result<Option<String>, Error> {
        let script =
            sh!("[ ! -e {} ] || {{ echo; tail -n 1 {}; }}", ExternalJob::LOG, ExternalJob::LOG);
        let line = self.run(&script).await?;
        Ok((!line.is_empty()).then(|| sanitize(line.as_bytes())))
    }

    fn submission(&self) -> Process {
        let folder = format!("{}/submit", self.workspace.folder().path());
        self.workspace.spawner().process_in(folder)
    }

    fn for_each_process(&self, step: &str) -> String {
        format!("for n in {}; do {step}; done", (0..self.processes).join(" "))
    }

    /// Runs a script in the member's folder, if that is still there.
    async fn run(&self, script: &str) -> Result<String, Error> {
        let script = sh!("cd {} 2>/dev/null || exit 0\n", self.workspace.folder().path()) + script;
        self.workspace.folder().link().run(Lane::Quick, &script).await
    }
}

fn output(code: i32, mut stdout: Vec<u8>, stderr: &[u8]) -> CommandOutput {
    stdout.truncate(SubmitHost::MAX_OUTPUT_BYTES);
    let stderr = &stderr[stderr.len().saturating_sub(MAX_STDERR_BYTES)..];
    CommandOutput { code, stdout, stderr: String::from_utf8_lossy(stderr).into() }
}
