//! Decides when a member's checkpoint is restored, downloaded and mirrored.

use std::time::Duration;

use anyhow::{Context, Result};
use schedhost_core::{Input, Job, Member, Signal, Stage, State, format_duration};
use schedhost_fleet::{CheckpointSync, Error, Fetched, Workspace};
use tokio::time::{Instant, sleep, timeout};

use super::{files::HostFiles, free_space::FreeSpace, record::MemberRecord, reporter::Reporter};
use crate::{endings, now};

/// The user is warned after this many periods in which a changed checkpoint could not be copied.
const PERIODS_BEFORE_WARNING: u32 = 30;
/// How long a copy may delay a stop signal, unless the job's grace period is longer.
pub(super) const COPY_BEFORE_SIGNAL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the last copy may take once the user has asked for KILL.
const COPY_AFTER_KILL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a follower's stop waits for the last checkpoint, beyond the grace.
const LAST_MIRROR_TIMEOUT: Duration = Duration::from_secs(300);
/// The longest pause between two checks of the host's own disk.
const POLL_PERIOD: Duration = Duration::from_millis(500);
/// The most warnings about left-out files that are reported for one copy.
const MAX_WARNINGS: usize = 5;

pub(super) struct Checkpoints {
    pub record: MemberRecord,
    pub workspace: Workspace,
    pub files: HostFiles,
    pub free_space: FreeSpace,
    pub reporter: Reporter,
}

impl Checkpoints {
    /// Restores the member's checkpoint, and returns whether there was one to restore.
    pub async fn restore(&self) -> Result<bool> {
        let Some(sync) = self.checkpoint_sync() else { return Ok(false) };
        let restored = if self.is_follower(self.record.member()) {
            sync.start_mirror().await
        } else {
            sync.restore().await
        };
        let restored = restored.context("restoring the checkpoint failed")?;
        let title = self.title();
        if let Some(why) = restored.passed_over {
            self.reporter.warn(format!("{title} {why}"));
        }
        if let Some(trial) = restored.trial {
            self.reporter.input(Input::RestoredOnTrial(self.record.id(), trial));
        }
        if let Some(why) = restored.doubt {
            let text = format!("{title} starts from a checkpoint that is in doubt, because {why}");
            self.reporter.info(text);
        } else if restored.has_save {
            self.reporter.info(format!("{title} starts from a checkpoint"));
        } else if restored.has_only_logs {
            let why =
                "the files that were restored to its checkpoint are logs or settings, not a save";
            self.reporter.info(format!("{title} starts without resume_args, because {why}"));
        }
        Ok(restored.has_save)
    }

    /// Downloads or mirrors checkpoints for as long as the member runs. A failure to do so never
    /// ends the job.
    pub async fn keep_syncing(&self) {
        match self.checkpoint_sync() {
            Some(sync) if self.is_follower(self.record.member()) => {
                self.keep_mirroring(&sync).await
            }
            Some(mut sync) => self.keep_fetching(&mut sync).await,
            None => {}
        }
    }

    /// Syncs the checkpoint before the member is stopped.
    pub async fn save_before_stop(&self, signal: Signal, grace: Duration) {
        let Some(mut sync) = self.checkpoint_sync_for_stop() else { return };
        let save = async {
            let is_running = sync.is_running().await;
            let may_save = is_running && signal != Signal::Kill;
            if sync.announce_stop().await? {
                // It is too late for the steps below, or an earlier daemon has tried them.
            } else if self.is_follower(self.record.member()) {
                if may_save {
                    timeout(grace.saturating_add(LAST_MIRROR_TIMEOUT), self.wait_for_savers())
                        .await
                        .ok();
                    sync.mirror().await?;
                    self.linger(&sync).await;
                }
            } else if !is_running {
                if let Some(why) = sync.await_background_writers(grace).await? {
                    let text = format!("{} ended before its last save did: {why}", self.title());
                    self.reporter.warn(text);
                }
            } else if may_save {
                let limit = grace.max(COPY_BEFORE_SIGNAL_TIMEOUT);
                timeout(limit, self.fetch(sync.fetch())).await.ok();
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = save.await {
            self.warn_copy_failed(&error);
        }
    }

    /// Downloads the checkpoint that the program left, however it ended.
    pub async fn save_after_stop(&self) {
        if self.is_follower(self.record.member()) {
            return;
        }
        let save = || async {
            let Some(mut sync) = self.checkpoint_sync_for_stop() else {
                return Ok(Fetched::Unchanged);
            };
            let fetched = self.fetch(sync.fetch_last()).await;
            sync.finish().await;
            fetched
        };
        let fetched = tokio::select! {
            fetched = self.free_space.retry(save) => fetched,
            () = self.wait_for_kill_timeout() => {
                let limit = format_duration(COPY_AFTER_KILL_TIMEOUT);
                Ok(Fetched::Unsettled(format!("KILL allows it only {limit}")))
            }
        };
        match fetched {
            Ok(Fetched::Saved { doubt, warnings, .. }) => self.report_copy(doubt, warnings),
            Ok(Fetched::Unchanged) => {}
            Ok(Fetched::Unsettled(why)) => self.warn_copy_failed(&why),
            Err(error) => self.warn_copy_failed(&error),
        }
    }

    /// Returns a fixed time after the user has asked for KILL, which may be during a slow download.
    async fn wait_for_kill_timeout(&self) {
        self.record.wait_until_killed().await;
        sleep(COPY_AFTER_KILL_TIMEOUT).await;
    }

    async fn keep_fetching(&self, sync: &mut CheckpointSync) {
        let mut pause = sync.every();
        let mut last_synced = Instant::now();
        let mut has_warned = false;
        let mut has_saved = false;
        let mut has_reported_doubt = false;
        loop {
            sleep(pause).await;
            pause = sync.every();
            let obstacle = match self.fetch(sync.fetch()).await {
                Ok(Fetched::Unsettled(why)) => {
                    pause = sync.settling_time() / 2;
                    Some(why)
                }
                Err(error) => Some(error.to_string()),
                Ok(Fetched::Saved { doubt, mut warnings, .. }) => {
                    // The warnings of later copies would mostly repeat those of the first.
                    if has_saved {
                        warnings.clear();
                    }
                    let doubt = doubt.filter(|_| !has_reported_doubt);
                    has_saved = true;
                    has_reported_doubt |= doubt.is_some();
                    self.report_copy(doubt, warnings);
                    None
                }
                Ok(Fetched::Unchanged) => None,
            };
            let is_overdue = last_synced.elapsed() / PERIODS_BEFORE_WARNING > sync.every();
            match obstacle {
                None => last_synced = Instant::now(),
                Some(why) if is_overdue && !has_warned => {
                    has_warned = true;
                    self.warn_copy_failed(&format!(
                        "for {}, {why}",
                        format_duration(last_synced.elapsed())
                    ));
                }
                Some(_) => {}
            }
        }
    }

    fn report_copy(&self, doubt: Option<String>, warnings: Vec<String>) {
        if let Some(doubt) = doubt {
            self.reporter.warn(format!("the newest checkpoint of {} {doubt}", self.title()));
        }
        for warning in warnings.into_iter().take(MAX_WARNINGS) {
            self.reporter.warn(warning);
        }
    }

    /// Awaits `fetch`, and tells the core if it has downloaded a new checkpoint.
    async fn fetch(
        &self,
        fetch: impl Future<Output = Result<Fetched, Error>>,
    ) -> Result<Fetched, Error> {
        let at = now();
        let fetched = fetch.await?;
        if let Fetched::Saved { is_progress: true, .. } = fetched {
            self.reporter.input(Input::Checkpointed(self.record.id(), at));
        }
        Ok(fetched)
    }

    async fn keep_mirroring(&self, sync: &CheckpointSync) {
        let mut has_warned = false;
        loop {
            if let Err(error) = sync.mirror().await {
                if !has_warned {
                    has_warned = true;
                    self.warn_copy_failed(&error);
                }
                sleep(sync.every()).await;
            }
            sleep(sync.every().min(POLL_PERIOD)).await;
        }
    }

    /// Waits until the members that are being stopped have had their last checkpoints downloaded.
    async fn wait_for_savers(&self) {
        let is_saving = |member: &Member| {
            member.stage == Stage::Stopping && !member.lost && !self.is_follower(member)
        };
        self.record.wait_until(|job: &Job| !job.latest_members().any(is_saving)).await;
    }

    /// Gives a member that follows checkpoints time to evaluate a finished job's last one.
    async fn linger(&self, sync: &CheckpointSync) {
        let Some(linger) = self.record.role().map(|role| role.linger) else { return };
        if endings::open_attempt_outcome(self.record.job()) != Some(State::Succeeded) {
            return;
        }
        let title = self.title();
        let limit = format_duration(linger);
        self.reporter.info(format!("{title} has the last checkpoint, and {limit} to end"));
        let ends = async {
            while sync.is_running().await {
                sleep(POLL_PERIOD / 5).await;
            }
        };
        timeout(linger, ends).await.ok();
    }

    fn title(&self) -> String {
        self.record.job().describe(self.record.member())
    }

    fn is_follower(&self, member: &Member) -> bool {
        self.record.spec().role_of(member.slot()).is_some_and(|role| role.follows_checkpoint)
    }

    fn checkpoint_sync(&self) -> Option<CheckpointSync> {
        let checkpoint = self.record.spec().checkpoint.as_ref()?;
        let host_folder = self.files.checkpoints();
        Some(CheckpointSync::new(
            self.workspace.clone(),
            self.record.job(),
            self.record.member(),
            checkpoint,
            host_folder,
        ))
    }

    /// Returns `None` for a member that never ran, because it has saved nothing, and for a lost
    /// member, because its successor may have a newer checkpoint.
    fn checkpoint_sync_for_stop(&self) -> Option<CheckpointSync> {
        self.checkpoint_sync()
            .filter(|_| !self.record.member().lost && !self.record.member().processes.is_empty())
    }

    fn warn_copy_failed(&self, why: &dyn std::fmt::Display) {
        let text = format!("the checkpoint of {} cannot be copied: {why}", self.title());
        self.reporter.warn(text);
    }
}
