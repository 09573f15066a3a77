//! Running a launcher's commands, and having it read what they print.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use schedhost_core::{
    CommandOutput, ExternalJob, ExternalJobEvent, ExternalPhase, ExternalStatus, Input, Level,
    Receipt, Signal, one_line,
};
use schedhost_fleet::{ExitMarkers, Logs, Mask, SubmitHost, Workspace};
use schedhost_sandbox::Delegator;
use schedhost_snapshot::DiskGuard;
use tokio::time::{Instant, sleep};

use super::{MemberRunner, inquiries::SharedStatusQuery, log::FetchedLog};

/// Pauses begin with this after a change, and grow to the launcher's own.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LEAST_PAUSE: Duration = Duration::from_millis(100);
const MOST_PAUSE: Duration = Duration::from_secs(3600);
/// The codes with which a shell says that it could not run a program.
const NOT_RUN: [i32; 2] = [126, 127];

pub(super) struct ExternalJobMonitor<'a> {
    runner: &'a MemberRunner,
    pub job: &'a ExternalJob,
    pub outpost: SubmitHost<'a>,
    inquiry: Arc<SharedStatusQuery>,
    id: Option<String>,
    /// What its submit command complained of, until the engine is seen to have it.
    doubt: Option<String>,
    /// An answer to a question that was asked before this is no news.
    heard: Instant,
    pause: Duration,
    phase: Option<ExternalPhase>,
}

impl<'a> ExternalJobMonitor<'a> {
    /// How often in a row a failure, or an absence, must be met before it is believed.
    pub const TRIES: u32 = 3;

    pub fn new(runner: &'a MemberRunner, workspace: &'a Workspace, job: &'a ExternalJob) -> Self {
        Self {
            outpost: SubmitHost::new(workspace, job, runner.member.processes.len()),
            inquiry: runner.services.inquiries.join(runner, job),
            id: job.id.clone(),
            doubt: None,
            heard: Instant::now(),
            pause: Duration::ZERO,
            phase: None,
            runner,
            job,
        }
    }

    pub fn tell(&self, bulletin: ExternalJobEvent) {
        self.runner.services.input(Input::External(self.runner.member.id, bulletin));
    }

    /// Such as `slurm job 42`.
    pub fn title(&self) -> String {
        let engine = self.runner.job.spec.delegation.as_ref().map_or("", |it| &it.engine);
        format!("{engine} job {}", self.id.as_ref().unwrap_or(&self.job.name))
    }

    /// Whether its submit command failed or hung, and may have been heard all the same.
    pub fn is_in_doubt(&self) -> bool {
        self.doubt.is_some()
    }

    pub fn first_pause(&self) -> Duration {
        self.job.commands.pause.clamp(LEAST_PAUSE, FIRST_PAUSE)
    }

    /// What came of a submit command that has been started.
    pub async fn receipt(&mut self) -> Result<Receipt> {
        let copy = Logs::at(&self.runner.create_log_folder()?.join("submit"));
        let secrets = self.runner.secrets.borrow().clone();
        // It stands if the command is given up on.
        self.doubt = (!self.job.is_accepted).then(|| "it gave no answer".into());
        let output = self.outpost.reply(&secrets, &copy).await?;
        let receipt = if NOT_RUN.contains(&output.code) {
            let (said, machine) =
                (copy.error_line().unwrap_or_default(), self.runner.machine.name());
            let remedy = format!("install it on {machine}, or have `activate` put it on the PATH");
            Receipt::Refused(format!("{said}; {remedy}"))
        } else {
            let read = self.read(|launcher| launcher.read_receipt(output).map(Ok)).await;
            read.unwrap_or_else(Receipt::Unsure)
        };
        self.doubt = None;
        match &receipt {
            Receipt::Accepted(id) => {
                self.id = self.id.take().or(id.clone());
                self.tell(ExternalJobEvent::Accepted(id.clone()));
            }
            Receipt::Unsure(why) if !self.job.is_accepted => self.doubt = Some(why.clone()),
            _ => {}
        }
        self.heard = Instant::now();
        Ok(receipt)
    }

    /// Waits for the engine's next account. The core is told of it, unless the job has ended.
    pub async fn next_status(&mut self) -> ExternalStatus {
        let (mut failures, mut absences) = (0, 0);
        loop {
            let longest = self.job.commands.pause.clamp(LEAST_PAUSE, MOST_PAUSE);
            self.pause = self.pause.mul_f64(1.5).clamp(self.first_pause(), longest);
            sleep(self.pause).await;
            let mut status = match self.look().await {
                Ok(status) => status,
                Err(why) => {
                    (failures, absences) = (failures + 1, 0);
                    if failures == Self::TRIES {
                        self.tell(ExternalJobEvent::Silence(why));
                    }
                    continue;
                }
            };
            if self.phase.replace(status.phase) != Some(status.phase) {
                self.pause = Duration::ZERO;
            }
            if status.phase == ExternalPhase::Absent {
                absences += 1;
                if absences < Self::TRIES {
                    continue;
                }
                let doubt = self.doubt.take().map(|why| format!("submitting it had failed: {why}"));
                status.detail = doubt.unwrap_or_default();
            }
            (self.id, self.doubt) = (self.id.take().or(status.id.clone()), None);
            if !status.phase.has_ended() {
                self.tell(ExternalJobEvent::Status(status.clone()));
            }
            return status;
        }
    }

    /// Takes no answer to a question that was asked before now.
    pub async fn look_afresh(&mut self) -> Result<ExternalStatus, String> {
        self.heard = Instant::now();
        self.look().await
    }

    /// Brings home what is new in the log, if a command prints that.
    pub async fn fetch_log(&self) -> Result<(), String> {
        while self.fetch_part_of_log().await? {}
        Ok(())
    }

    /// The same for a job that has ended, after which there is no other chance.
    pub async fn fetch_last_log(&self) {
        let room = DiskGuard::at(self.runner.services.state.path());
        let has_room = || async { Ok(room.clone().take(SubmitHost::MAX_OUTPUT_BYTES as u64)?) };
        let (mut is_patient, mut tries) = (self.job.commands.logs.is_some(), 1);
        loop {
            is_patient = is_patient && self.runner.with_room(has_room).await.is_ok();
            match self.fetch_part_of_log().await {
                Ok(true) => {}
                Ok(false) => return,
                Err(_) if tries < Self::TRIES => {
                    sleep(self.first_pause() * tries).await;
                    tries += 1;
                }
                Err(why) => {
                    let text = format!("the log of {} is incomplete: {why}", self.title());
                    return self.runner.note(Level::Warning, text);
                }
            }
        }
    }

    /// Says whether there is more.
    async fn fetch_part_of_log(&self) -> Result<bool, String> {
        let Some(argv) = &self.job.commands.logs else { return Ok(false) };
        let mut log = FetchedLog::open(self.runner.folder().logs(self.runner.member.id, 0).stdout);
        if log.length() >= self.runner.job.spec.limits.log_bytes {
            return Err("it is over the job's max_log".into());
        }
        let cursor = log.cursor().to_owned();
        let mut output = self.ask(argv, &cursor).await?;
        let is_cut = output.stdout.len() == SubmitHost::MAX_OUTPUT_BYTES;
        if is_cut {
            output.code = 0;
        }
        let mut excerpt = self.read(move |launcher| launcher.read_logs(&cursor, output)).await?;
        if !self.runner.job.spec.secrets.is_empty() {
            let text = String::from_utf8_lossy(&excerpt.text);
            excerpt.text = Mask::of(&self.runner.secrets.borrow()).text(&text).into();
        }
        let is_stuck = excerpt.cursor == log.cursor();
        log.append(excerpt).map_err(|error| format!("cannot write it on the host: {error}"))?;
        if is_cut && is_stuck {
            return Err("its launcher cannot read past its first part".into());
        }
        Ok(is_cut)
    }

    pub async fn signal(&self, signal: Signal) -> Result<(), String> {
        let argv = self.job.commands.signal.as_ref().ok_or("its engine passes on no signals")?;
        if self.job.phase != ExternalPhase::Running {
            return Err("it is not running".into());
        }
        self.order(&[argv.as_slice(), &[signal.to_string()]].concat()).await
    }

    /// Runs a command whose output nobody reads.
    pub async fn order(&self, argv: &[String]) -> Result<(), String> {
        let CommandOutput { code, stderr, .. } = self.ask(argv, "").await?;
        match stderr.lines().rfind(|line| !line.trim().is_empty()) {
            _ if code == 0 => Ok(()),
            Some(complaint) => Err(one_line(complaint.trim(), 500)),
            None => Err(format!("it ended with code {code}")),
        }
    }

    /// Asks the engine, then its accounts, and then the disk that the job wrote to.
    async fn look(&mut self) -> Result<ExternalStatus, String> {
        let commands = &self.job.commands;
        // Other jobs may get this answer, so it must not depend on this one's id.
        let question = self.run(&commands.status, "", "");
        let answer = self.inquiry.answer(self.heard, self.first_pause(), question).await;
        self.heard = Instant::now();
        let status = self.read_status(answer?).await?;
        if status.phase != ExternalPhase::Absent {
            return Ok(status);
        }
        let remembered = match &commands.history {
            Some(argv) => async { self.read_status(self.ask(argv, "").await?).await }.await,
            None => Ok(status.clone()),
        };
        let is_outcome = |it: &ExternalStatus| it.phase.has_ended() && it.phase != status.phase;
        if remembered.as_ref().is_ok_and(is_outcome) {
            return remembered;
        }
        let phase = match self.runner.job.spec.has_files() {
            true => match self.outpost.traces().await.map_err(|error| error.to_string())? {
                ExitMarkers::AllSucceeded => ExternalPhase::Succeeded,
                ExitMarkers::Failed { .. } => ExternalPhase::Failed,
                ExitMarkers::Unfinished | ExitMarkers::None => remembered.map(|_| status.phase)?,
            },
            false => remembered.map(|_| status.phase)?,
        };
        Ok(ExternalStatus { phase, ..status })
    }

    async fn read_status(&self, output: CommandOutput) -> Result<ExternalStatus, String> {
        if output.stdout.len() == SubmitHost::MAX_OUTPUT_BYTES {
            return Err("its status command printed too much".into());
        }
        let name = self.job.name.clone();
        self.read(move |launcher| launcher.read_status(&name, output)).await
    }

    async fn ask(&self, argv: &[String], cursor: &str) -> Result<CommandOutput, String> {
        self.run(argv, self.id.as_deref().unwrap_or_default(), cursor).await
    }

    async fn run(&self, argv: &[String], id: &str, cursor: &str) -> Result<CommandOutput, String> {
        let variables = [("SCHEDHOST_OUTSIDE_ID", id), ("SCHEDHOST_CURSOR", cursor)];
        self.outpost.ask(argv, &variables).await.map_err(|error| error.to_string())
    }

    /// Calls a fresh instance of the launcher, so that a waiting job holds none.
    async fn read<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Delegator) -> Result<Result<T, String>, schedhost_sandbox::Error>
        + Send
        + 'static,
    ) -> Result<T, String> {
        let (plugins, spec) = (self.runner.services.plugins.clone(), self.runner.job.spec.clone());
        let read = move || anyhow::Ok(call(&mut crate::launch::delegator(&plugins, &spec)?)?);
        let answer = tokio::task::spawn_blocking(read).await.map_err(|error| error.to_string())?;
        answer.map_err(|error| format!("{error:#}"))?.map_err(|why| self.runner.masked(&why))
    }
}
