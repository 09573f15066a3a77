//! When a member's checkpoint is restored, brought home and mirrored.

use std::time::Duration;

use anyhow::{Context, Result};
use schedhost_core::{Input, Level, Member, Signal, Stage, State, brief};
use schedhost_fleet::{Courier, Error, Fetched, Workspace};
use tokio::time::{Instant, sleep, timeout};

use super::Duty;
use crate::now;

/// After so many periods without a copy of what has changed, the user is told.
const PERIODS_BEFORE_WARNING: u32 = 30;
/// How long a copy may hold up a stop signal, unless the job's grace is longer.
const COPY_BEFORE_SIGNAL: Duration = Duration::from_secs(30);
/// How long a follower's stop waits for the last checkpoint, beyond the grace.
const LAST_MIRROR: Duration = Duration::from_secs(300);
/// The longest pause between two looks at the host's own disk.
const GLANCE: Duration = Duration::from_millis(500);

impl Duty {
    /// Says whether there was a checkpoint to restore.
    pub(super) async fn restore_checkpoint(&self, workspace: &Workspace) -> Result<bool> {
        let Some(courier) = self.courier(workspace) else { return Ok(false) };
        let restored = match self.follows(&self.member) {
            true => courier.start_mirror().await,
            false => courier.restore().await,
        };
        let restored = restored.context("restoring the checkpoint failed")?;
        if restored {
            self.note(Level::Info, format!("{} starts from a checkpoint", self.title()));
        }
        Ok(restored)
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
                self.with_room(|| self.fetch_final(workspace, grace)).await?;
            } else if may_save {
                let patience = grace.max(COPY_BEFORE_SIGNAL);
                timeout(patience, self.fetch(courier.fetch())).await.ok();
            }
            match may_save && !self.follows(&self.member) {
                true => courier.interrupt(signal, grace).await,
                false => Ok(grace),
            }
        };
        save.await.inspect_err(|error| self.warn_of(error)).unwrap_or(grace)
    }

    /// Brings home what the program saved on the stop signal.
    pub(super) async fn save_after_stop(&self, workspace: &Workspace) {
        let save = || async {
            let Some(mut courier) = self.courier_for_stop(workspace) else { return Ok(()) };
            let fetched = self.fetch(courier.fetch_last()).await;
            courier.finish().await;
            fetched.map(drop)
        };
        if let Err(error) = self.with_room(save).await {
            self.warn_of(&error);
        }
    }

    async fn keep_fetching(&self, courier: &mut Courier) {
        let (mut pause, mut settled) = (courier.every(), Instant::now());
        let (mut has_warned, mut has_saved) = (false, false);
        loop {
            sleep(pause).await;
            let (obstacle, next) = match self.fetch(courier.fetch()).await {
                Ok(Fetched::Unsettled(why)) => (Some(why), courier.moment() / 2),
                Err(error) => (Some(error.to_string()), courier.every()),
                Ok(Fetched::Saved(warnings)) if !has_saved => {
                    has_saved = true;
                    warnings.into_iter().take(5).for_each(|text| self.note(Level::Warning, text));
                    (None, courier.every())
                }
                Ok(_) => (None, courier.every()),
            };
            pause = next;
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

    /// After the program has ended by itself. Something that it started may still be writing.
    async fn fetch_final(&self, workspace: &Workspace, grace: Duration) -> Result<(), Error> {
        let Some(mut courier) = self.courier(workspace) else { return Ok(()) };
        let began = Instant::now();
        while let Fetched::Unsettled(why) = self.fetch(courier.fetch()).await? {
            if began.elapsed() > grace {
                self.warn_of(&why);
                break;
            }
            sleep(courier.moment() / 2).await;
        }
        Ok(())
    }

    /// Tells the core if `fetch` brings a checkpoint home.
    async fn fetch(
        &self,
        fetch: impl Future<Output = Result<Fetched, Error>>,
    ) -> Result<Fetched, Error> {
        let at = now();
        let fetched = fetch.await?;
        if let Fetched::Saved(_) = fetched {
            self.services.input(Input::Checkpointed(self.member.id, at));
        }
        Ok(fetched)
    }

    async fn keep_mirroring(&self, courier: &Courier) {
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

    /// Waits until the members that are being stopped have brought their last checkpoints home.
    async fn await_savers(&self) {
        let is_saving = |it: &Member| it.stage == Stage::Stopping && !it.lost && !self.follows(it);
        while let Ok(Some(job)) = self.services.store.job(self.job.id)
            && job.latest_members().any(is_saving)
        {
            sleep(GLANCE / 5).await;
        }
    }

    /// Gives a follower the time to score a finished job's last checkpoint.
    async fn linger(&self, courier: &Courier) {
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

    fn courier(&self, workspace: &Workspace) -> Option<Courier> {
        let (checkpoint, home) = (self.job.spec.checkpoint.as_ref()?, self.folder().checkpoints());
        Some(Courier::new(workspace.clone(), &self.member, checkpoint, home))
    }

    /// A member that never ran has saved nothing, and a lost one's successor may be ahead of it.
    fn courier_for_stop(&self, workspace: &Workspace) -> Option<Courier> {
        self.courier(workspace).filter(|_| !self.member.lost && !self.member.processes.is_empty())
    }

    fn warn_of(&self, why: &dyn std::fmt::Display) {
        let text = format!("the checkpoint of {} cannot be copied: {why}", self.title());
        self.note(Level::Warning, text);
    }
}
