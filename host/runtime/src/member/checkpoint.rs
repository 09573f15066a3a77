//! When a member's checkpoint is restored, downloaded and mirrored.

use std::time::Duration;

use anyhow::{Context, Result};
use schedhost_core::{Attempt, Input, Level, Member, Signal, Stage, State, brief};
use schedhost_fleet::{CheckpointSync, Error, Fetched, Workspace};
use tokio::time::{Instant, sleep, timeout};

use super::MemberRunner;
use crate::now;

/// After so many periods without a copy of what has changed, the user is told.
const PERIODS_BEFORE_WARNING: u32 = 30;
/// How long a copy may hold up a stop signal, unless the job's grace is longer.
const COPY_BEFORE_SIGNAL: Duration = Duration::from_secs(30);
/// How long the last copy may take once the user has asked for KILL.
const COPY_AFTER_KILL: Duration = Duration::from_secs(30);
/// How long a follower's stop waits for the last checkpoint, beyond the grace.
const LAST_MIRROR: Duration = Duration::from_secs(300);
/// The longest pause between two looks at the host's own disk.
const GLANCE: Duration = Duration::from_millis(500);
/// The most entries that are named as left out of one copy.
const MAX_WARNINGS: usize = 5;

impl MemberRunner {
    /// Says whether there was a checkpoint to restore.
    pub(super) async fn restore_checkpoint(&self, workspace: &Workspace) -> Result<bool> {
        let Some(courier) = self.courier(workspace) else { return Ok(false) };
        let restored = if self.follows(&self.member) {
            courier.start_mirror().await
        } else {
            courier.restore().await
        };
        let restored = restored.context("restoring the checkpoint failed")?;
        let title = self.title();
        if let Some(why) = restored.passed_over {
            self.note(Level::Warning, format!("{title} {why}"));
        }
        if let Some(trial) = restored.trial {
            self.services.input(Input::RestoredOnTrial(self.member.id, trial));
        }
        if let Some(why) = restored.doubt {
            let text = format!("{title} starts from a checkpoint that is in doubt, because {why}");
            self.note(Level::Info, text);
        } else if restored.has_save {
            self.note(Level::Info, format!("{title} starts from a checkpoint"));
        } else if restored.has_only_logs {
            let why =
                "the files that were restored to its checkpoint are logs or settings, not a save";
            self.note(Level::Info, format!("{title} starts without resume_args, because {why}"));
        }
        Ok(restored.has_save)
    }

    /// Carries checkpoints for as long as the member runs. No trouble with that ends the job.
    pub(super) async fn carry_checkpoints(&self, workspace: &Workspace) -> Result<()> {
        match self.courier(workspace) {
            Some(courier) if self.follows(&self.member) => self.keep_mirroring(&courier).await,
            Some(mut courier) => self.keep_fetching(&mut courier).await,
            None => {}
        }
        Ok(())
    }

    /// What comes before the stop signal. It gives the grace that is left.
    pub(super) async fn save_before_stop(
        &self,
        workspace: &Workspace,
        signal: Signal,
        grace: Duration,
    ) -> Duration {
        let Some(mut courier) = self.courier_for_stop(workspace) else { return grace };
        let save = async {
            let is_running = courier.is_running().await;
            let may_save = is_running && signal != Signal::Kill;
            if courier.was_signalled().await? {
                // By an earlier host, which tried all this.
            } else if self.follows(&self.member) {
                if may_save {
                    timeout(grace.saturating_add(LAST_MIRROR), self.await_savers()).await.ok();
                    courier.mirror().await?;
                    self.linger(&courier).await;
                }
            } else if !is_running {
                if let Some(why) = courier.await_background_writers(grace).await? {
                    let text = format!("{} ended before its last save did: {why}", self.title());
                    self.note(Level::Warning, text);
                }
            } else if may_save {
                let limit = grace.max(COPY_BEFORE_SIGNAL);
                timeout(limit, self.fetch(courier.fetch())).await.ok();
            }
            match may_save && !self.follows(&self.member) {
                true => courier.interrupt(signal, grace).await,
                false => Ok(grace),
            }
        };
        save.await.inspect_err(|error| self.warn_of(error)).unwrap_or(grace)
    }

    /// Downloads what the program left, however it ended.
    pub(super) async fn save_after_stop(&self, workspace: &Workspace) {
        if self.follows(&self.member) {
            return;
        }
        let save = || async {
            let Some(mut courier) = self.courier_for_stop(workspace) else {
                return Ok(Fetched::Unchanged);
            };
            let fetched = self.fetch(courier.fetch_last()).await;
            courier.finish().await;
            fetched
        };
        let fetched = tokio::select! {
            fetched = self.with_room(save) => fetched,
            () = self.await_kill_timeout() => {
                Ok(Fetched::Unsettled(format!("KILL allows it only {}", brief(COPY_AFTER_KILL))))
            }
        };
        match fetched {
            Ok(Fetched::Saved { doubt, warnings, .. }) => self.report_copy(doubt, warnings),
            Ok(Fetched::Unchanged) => {}
            Ok(Fetched::Unsettled(why)) => self.warn_of(&why),
            Err(error) => self.warn_of(&error),
        }
    }

    /// Ends some time after the user has asked for KILL, which may be during a slow download.
    async fn await_kill_timeout(&self) {
        let is_killed = |attempt: Attempt| attempt.cancelled == Some(Signal::Kill);
        loop {
            sleep(GLANCE).await;
            if self.attempt_now().is_some_and(is_killed) {
                return sleep(COPY_AFTER_KILL).await;
            }
        }
    }

    async fn keep_fetching(&self, courier: &mut CheckpointSync) {
        let mut pause = courier.every();
        let mut settled = Instant::now();
        let mut has_warned = false;
        let mut has_saved = false;
        let mut has_doubted = false;
        loop {
            sleep(pause).await;
            pause = courier.every();
            let obstacle = match self.fetch(courier.fetch()).await {
                Ok(Fetched::Unsettled(why)) => {
                    pause = courier.settling_time() / 2;
                    Some(why)
                }
                Err(error) => Some(error.to_string()),
                Ok(Fetched::Saved { doubt, mut warnings, .. }) => {
                    // Later copies would mostly repeat what was said of the first.
                    if has_saved {
                        warnings.clear();
                    }
                    let doubt = doubt.filter(|_| !has_doubted);
                    has_saved = true;
                    has_doubted |= doubt.is_some();
                    self.report_copy(doubt, warnings);
                    None
                }
                Ok(Fetched::Unchanged) => None,
            };
            let is_overdue = settled.elapsed() / PERIODS_BEFORE_WARNING > courier.every();
            match obstacle {
                None => settled = Instant::now(),
                Some(why) if is_overdue && !has_warned => {
                    has_warned = true;
                    self.warn_of(&format!("for {}, {why}", brief(settled.elapsed())));
                }
                Some(_) => {}
            }
        }
    }

    fn report_copy(&self, doubt: Option<String>, warnings: Vec<String>) {
        if let Some(doubt) = doubt {
            self.note(Level::Warning, format!("the newest checkpoint of {} {doubt}", self.title()));
        }
        for warning in warnings.into_iter().take(MAX_WARNINGS) {
            self.note(Level::Warning, warning);
        }
    }

    /// Tells the core if `fetch` downloads a new save.
    async fn fetch(
        &self,
        fetch: impl Future<Output = Result<Fetched, Error>>,
    ) -> Result<Fetched, Error> {
        let at = now();
        let fetched = fetch.await?;
        if let Fetched::Saved { is_progress: true, .. } = fetched {
            self.services.input(Input::Checkpointed(self.member.id, at));
        }
        Ok(fetched)
    }

    async fn keep_mirroring(&self, courier: &CheckpointSync) {
        let mut has_warned = false;
        loop {
            if let Err(error) = courier.mirror().await {
                if !std::mem::replace(&mut has_warned, true) {
                    self.warn_of(&error);
                }
                sleep(courier.every()).await;
            }
            sleep(courier.every().min(GLANCE)).await;
        }
    }

    /// Waits until the members that are being stopped have had their last checkpoints downloaded.
    async fn await_savers(&self) {
        let is_saving = |it: &Member| it.stage == Stage::Stopping && !it.lost && !self.follows(it);
        while let Ok(Some(job)) = self.services.store.job(self.job.id)
            && job.latest_members().any(is_saving)
        {
            sleep(GLANCE / 5).await;
        }
    }

    /// Gives a follower the time to score a finished job's last checkpoint.
    async fn linger(&self, courier: &CheckpointSync) {
        let ending = self.job.open_attempt().and_then(|attempt| attempt.ending.as_ref());
        let linger = self.job.spec.role_of(self.member.slot()).map(|role| role.linger);
        let (Some(State::Succeeded), Some(linger)) = (ending.map(|it| it.state), linger) else {
            return;
        };
        let (title, limit) = (self.title(), brief(linger));
        self.note(Level::Info, format!("{title} has the last checkpoint, and {limit} to end"));
        let ends = async {
            while courier.is_running().await {
                sleep(GLANCE / 5).await;
            }
        };
        timeout(linger, ends).await.ok();
    }

    fn title(&self) -> String {
        self.job.describe(&self.member)
    }

    fn follows(&self, member: &Member) -> bool {
        self.job.spec.role_of(member.slot()).is_some_and(|role| role.follows_checkpoint)
    }

    fn courier(&self, workspace: &Workspace) -> Option<CheckpointSync> {
        let (checkpoint, home) = (self.job.spec.checkpoint.as_ref()?, self.folder().checkpoints());
        Some(CheckpointSync::new(workspace.clone(), &self.job, &self.member, checkpoint, home))
    }

    /// A member that never ran has saved nothing, and a lost one's successor may be ahead of it.
    fn courier_for_stop(&self, workspace: &Workspace) -> Option<CheckpointSync> {
        self.courier(workspace).filter(|_| !self.member.lost && !self.member.processes.is_empty())
    }

    fn warn_of(&self, why: &dyn std::fmt::Display) {
        let text = format!("the checkpoint of {} cannot be copied: {why}", self.title());
        self.note(Level::Warning, text);
    }
}
