//! A job of an outside engine, as the machine from which that is reached sees it.
//!
//! Nothing of ours stays running there, since login nodes end what does.

use std::fs;

use itertools::Itertools;
use schedhost_core::{CommandOutput, ExternalJob};

use crate::{
    Error, Logs, Process, Secrets, Workspace,
    error::tame,
    quote::{command_line, sh},
    session::Lane,
};

/// A command that takes longer is killed, where the machine has `timeout`.
const PATIENCE_SECONDS: u32 = 120;
const MAX_COMPLAINT_BYTES: usize = 16 << 10;
/// As a shell reports a KILL.
const VANISHED: i32 = 137;

pub struct SubmitHost<'a> {
    workspace: &'a Workspace,
    job: &'a ExternalJob,
    processes: usize,
}

/// What a job's processes left on a shared disk of how they ended: see `sh/task.sh`.
#[derive(Debug, PartialEq)]
pub enum ExitMarkers {
    AllSucceeded,
    Failed {
        process: usize,
        code: i32,
    },
    Unfinished,
    /// No process has written anything.
    None,
}

impl<'a> SubmitHost<'a> {
    /// What a command prints beyond this is dropped.
    pub const MAX_OUTPUT_BYTES: usize = 8 << 20;

    pub fn new(workspace: &'a Workspace, job: &'a ExternalJob, processes: usize) -> Self {
        Self { workspace, job, processes }
    }

    /// Whether the submit command has ever been started.
    pub async fn was_submitted(&self) -> bool {
        self.submission().watch().until(|_| true).await.was_started()
    }

    /// Runs the submit command to its end, unless it has ever been started. It is detached, so
    /// neither a lost connection nor the host's death cuts it short or loses its reply.
    pub async fn submit(&self, secrets: &Secrets) -> Result<(), Error> {
        let (workspace, commands) = (self.workspace, &self.job.commands);
        let ask = sh!(". {}/prelude; exec \"$@\"\n", workspace.folder);
        let mut script = sh!(
            "cd {}; mkdir -p {}; write outside/ask {}; write {} {}\n",
            workspace.folder,
            ExternalJob::FILES,
            ask,
            ExternalJob::TASK,
            include_str!("../sh/task.sh"),
        );
        for (name, text) in &commands.files {
            script += &sh!("write {}/{} {}\n", ExternalJob::FILES, name, text);
        }
        // Made here, so that no cache of a network disk remembers them as missing.
        script +=
            &self.for_each_process(r#"mkdir -p "$n/exchange"; true >>"$n/stdout" 2>>"$n/stderr""#);
        workspace.machine.run(Lane::Slow, &script).await?;

        // A sweep's jobs take turns.
        let _turn = workspace.machine.lock("submitting").await;
        let run =
            sh!("exec sh {}/outside/ask ", workspace.folder) + &command_line(&commands.submit);
        workspace.launch(&self.submission(), &run, secrets).await?;
        self.submission().watch().until(|status| status.has_ended()).await;
        Ok(())
    }

    /// How a submit command that was started has ended. `copy` is its logs' place on the host.
    pub async fn reply(&self, secrets: &Secrets, copy: &Logs) -> Result<CommandOutput, Error> {
        // They are read whole.
        let max_log = Self::MAX_OUTPUT_BYTES as u64;
        let process = Process { max_log, ..self.submission().masking(secrets) };
        let code = process.follow(copy).await?.code.unwrap_or(VANISHED);
        process.settle(copy, Process::LAST_WORDS).await?;
        let [stdout, stderr] =
            [&copy.stdout, &copy.stderr].map(|it| fs::read(it).unwrap_or_default());
        Ok(output(code, stdout, &stderr))
    }

    /// From now on, a submit command that has not been started never will be, nor any process.
    pub async fn bar(&self) -> Result<(), Error> {
        self.run("true >stopped || true").await.map(drop)
    }

    /// Runs one of the other commands, with these variables. A machine's take turns.
    pub async fn ask(
        &self,
        argv: &[String],
        variables: &[(&str, &str)],
    ) -> Result<CommandOutput, Error> {
        let Workspace { machine, folder, .. } = self.workspace;
        let variables = variables.iter().map(|(name, value)| sh!("export {}={}\n", name, value));
        // Without its folder it can still be cancelled, if the engine's commands need no set-up.
        let script = &format!(
            r#"set +e; {}{}set -- {}
            {}
            ! command -v timeout >/dev/null || set -- timeout -s KILL {PATIENCE_SECONDS} "$@"
            {{ said=$({{ {{ "$@" 2>&4 3>&- 4>&- 5>&-; echo " $?" >&4; }} | head -c {} >&5; }} 4>&1); }} 5>&1
            printf '\0%s' "$said""#,
            self.workspace.inheritance(),
            { variables }.join(""),
            command_line(argv),
            sh!(r#"ask={}/outside/ask; [ ! -f "$ask" ] || set -- sh "$ask" "$@""#, folder),
            Self::MAX_OUTPUT_BYTES,
        );
        let _turn = machine.lock("asking").await;
        let mut printed =
            machine.persist(|session| async move { session.run(Lane::Slow, script).await }).await?;
        let parts = printed.iter().rposition(|&byte| byte == 0).and_then(|end| {
            let said = printed.split_off(end);
            let space = said.iter().rposition(|&byte| byte == b' ')?;
            let code = str::from_utf8(&said[space + 1..]).ok()?.parse().ok()?;
            Some(output(code, printed, &said[1..space]))
        });
        parts.ok_or_else(|| Error::new("a command's reply made no sense"))
    }

    /// Has its processes count as running, so that their logs and messages are followed.
    pub async fn open(&self) -> Result<(), Error> {
        self.run(&self.for_each_process(r#"true >"$n/outside""#)).await.map(drop)
    }

    /// Has them count as ended. Opening their files makes a network disk tell their true sizes.
    pub async fn close(&self) -> Result<(), Error> {
        let close = r#"head -c 1 "$n"/std??? "$n/exchange/messages" >/dev/null 2>&1 || :; rm -f "$n/outside""#;
        self.run(&self.for_each_process(close)).await.map(drop)
    }

    pub async fn traces(&self) -> Result<ExitMarkers, Error> {
        let look = r#"[ -e "$n/done" ] || is_done=''; [ ! -s "$n/stdout" ] && [ ! -s "$n/stderr" ] || spoke=1"#;
        let script = format!(
            r#"is_done=done spoke=''; {}
            cat outside/failed 2>/dev/null || echo ${{is_done:-$spoke}}"#,
            self.for_each_process(look)
        );
        let traces = self.run(&script).await?;
        let failure = traces.split_whitespace().collect_tuple().and_then(|(process, code)| {
            let process = process.parse().ok().filter(|&index| index < self.processes)?;
            Some(ExitMarkers::Failed {
                process,
                code: code.parse().ok().filter(|&code| code != 0)?,
            })
        });
        Ok(failure.unwrap_or(match traces.trim() {
            "done" => ExitMarkers::AllSucceeded,
            "" => ExitMarkers::None,
            _ => ExitMarkers::Unfinished,
        }))
    }

    /// The last line of the engine's own messages, or none if it never made their file.
    pub async fn engine_words(&self) -> Result<Option<String>, Error> {
        let script =
            sh!("[ ! -e {} ] || {{ echo; tail -n 1 {}; }}", ExternalJob::LOG, ExternalJob::LOG);
        let words = self.run(&script).await?;
        Ok((!words.is_empty()).then(|| tame(words.as_bytes())))
    }

    fn submission(&self) -> Process {
        self.workspace.process_in(format!("{}/submit", self.workspace.folder))
    }

    fn for_each_process(&self, step: &str) -> String {
        format!("for n in {}; do {step}; done", (0..self.processes).join(" "))
    }

    /// Runs a script in the member's folder, if that is still there.
    async fn run(&self, script: &str) -> Result<String, Error> {
        let script = sh!("cd {} 2>/dev/null || exit 0\n", self.workspace.folder) + script;
        self.workspace.machine.run(Lane::Quick, &script).await
    }
}

fn output(code: i32, mut stdout: Vec<u8>, stderr: &[u8]) -> CommandOutput {
    stdout.truncate(SubmitHost::MAX_OUTPUT_BYTES);
    let stderr = &stderr[stderr.len().saturating_sub(MAX_COMPLAINT_BYTES)..];
    CommandOutput { code, stdout, stderr: String::from_utf8_lossy(stderr).into() }
}
