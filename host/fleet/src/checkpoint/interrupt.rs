//! Signals a program in a way that keeps its exit code, and determines how the program ended.

use std::time::Duration;

use schedhost_core::Signal;
use tokio::time::{Instant, sleep};

use super::CheckpointSync;
use crate::{Error, Status, quote::sh, session::Lane};

/// The exit code that a shell reports for a program that SIGKILL has ended.
const KILLED: i32 = 137;

/// How a member's processes ended, which says how far to trust what they wrote last.
#[derive(PartialEq)]
pub(super) enum End {
    Succeeded,
    /// They handled a stop signal, and exited on purpose.
    Stopped,
    /// One of them crashed, or died of a stop signal.
    Failed,
    /// One of them was ended with no warning.
    Killed,
}

impl CheckpointSync {
    /// Returns whether this host or an earlier one has begun to stop the member.
    pub async fn was_signalled(&self) -> Result<bool, Error> {
        Ok(!self
            .run_in_member_folder("[ ! -e interrupted ] && [ ! -e stopped ] || echo yes")
            .await?
            .is_empty())
    }

    /// Signals a program that a shell wraps, and no other: see `sh/interrupt.sh`. Call this just
    /// before [`Workspace::stop`](crate::Workspace::stop). Returns the grace that is left for that.
    pub async fn interrupt(&self, signal: Signal, grace: Duration) -> Result<Duration, Error> {
        let call = |function: &str| {
            let call = sh!("{} {} {} {}", function, self.workspace.mark, signal, self.is_contained);
            include_str!("../../sh/interrupt.sh").to_owned() + &call
        };
        self.run_in_member_folder(&call("interrupt")).await?;
        let signalled = Instant::now();
        while !self.run_in_member_folder(&call("release")).await?.is_empty()
            && signalled.elapsed() < grace
        {
            sleep(Duration::from_millis(100)).await;
        }
        Ok(grace.saturating_sub(signalled.elapsed()))
    }

    /// Records that a background process was still saving when it had to be stopped.
    pub(super) async fn mark_unfinished(&self) -> Result<(), Error> {
        self.run_in_member_folder("true >unfinished").await.map(drop)
    }

    pub(super) async fn end(&self) -> Result<End, Error> {
        let mut codes = Vec::new();
        for index in 0..self.processes {
            // The process's supervisor may not have recorded the code yet.
            let status = self.workspace.process(index).watch().until(Status::has_ended).await;
            codes.push(status.code.unwrap_or(KILLED));
        }
        let script = "ls -d interrupted killed unfinished [0-9]*/done 2>/dev/null || :
            cat codes 2>/dev/null || :";
        let output = self.run_in_member_folder(script).await?;
        let has = |marker| output.split_whitespace().any(|word| word == marker);
        if self.is_delegated {
            // An external scheduler's nodes leave `done` after a success, and no exit code.
            let all_done = output.matches("/done").count() == self.processes;
            return Ok(if all_done { End::Succeeded } else { End::Failed });
        }
        // A wrapping shell dies of the signal, so its program's code is recorded separately.
        let wrapped: Vec<i32> =
            output.split_whitespace().filter_map(|it| it.parse().ok()).collect();
        if !wrapped.is_empty() {
            codes = wrapped;
        }
        // An uncaught exception exits with 1, as does torchrun when its workers died of the signal.
        let is_deliberate = |code: &i32| matches!(code, 0 | 2..=125);
        let was_interrupted = has("interrupted");
        Ok(if codes.contains(&KILLED) || has("unfinished") || (was_interrupted && has("killed")) {
            End::Killed
        } else if was_interrupted && codes.iter().all(is_deliberate) {
            End::Stopped
        } else if codes.iter().all(|&code| code == 0) {
            End::Succeeded
        } else {
            End::Failed
        })
    }

    async fn run_in_member_folder(&self, script: &str) -> Result<String, Error> {
        let script = sh!("cd {}\n", self.workspace.folder) + script;
        self.workspace.machine.run(Lane::Quick, &script).await
    }
}
