//! Signals a program in a way that keeps its exit code, and determines how the program ended.

use std::time::Duration;

use schedhost_core::Signal;
use tokio::time::{Instant, sleep};

use crate::{
    Error, Status,
    member::{MemberFolder, has_descendants},
    quote::sh,
    session::Lane,
};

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

/// The processes of the member that writes a checkpoint.
pub(super) struct Program {
    pub member: MemberFolder,
    pub process_count: usize,
    /// Whether a launcher's own command carries signals to the member, as for a container.
    pub is_contained: bool,
    /// Whether an external scheduler runs the member's processes.
    pub is_delegated: bool,
}

impl Program {
    pub async fn statuses(&self) -> Vec<Status> {
        let watches = (0..self.process_count).map(|index| self.member.watch_process(index));
        futures::future::join_all(watches.map(async |mut watch| watch.until(|_| true).await)).await
    }

    pub async fn has_descendants(&self) -> Result<bool, Error> {
        has_descendants(&self.member).await
    }

    pub async fn has_failed(&self) -> bool {
        let statuses = self.statuses().await;
        statuses.iter().any(|it| it.was_started() && it.has_ended() && it.code != Some(0))
    }

    /// Returns whether this host or an earlier one has begun to stop the member.
    pub async fn was_signalled(&self) -> Result<bool, Error> {
        Ok(!self
            .run_in_member_folder("[ ! -e interrupted ] && [ ! -e stopped ] || echo yes")
            .await?
            .is_empty())
    }

    /// Signals a program that a shell wraps, and no other. Returns what is left of `grace`.
    pub async fn interrupt(&self, signal: Signal, grace: Duration) -> Result<Duration, Error> {
        let call = |function: &str| {
            let call = sh!("{} {} {} {}", function, self.member.mark(), signal, self.is_contained);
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
    pub async fn mark_unfinished(&self) -> Result<(), Error> {
        self.run_in_member_folder("true >unfinished").await.map(drop)
    }

    pub async fn end(&self) -> Result<End, Error> {
        let mut codes = Vec::new();
        for index in 0..self.process_count {
            // The process's supervisor may not have recorded the code yet.
            let status = self.member.watch_process(index).until(Status::has_ended).await;
            codes.push(status.code.unwrap_or(KILLED));
        }
        let script = "ls -d interrupted killed unfinished [0-9]*/done 2>/dev/null || :
            cat codes 2>/dev/null || :";
        let output = self.run_in_member_folder(script).await?;
        let has = |marker| output.split_whitespace().any(|word| word == marker);
        if self.is_delegated {
            // An external scheduler's nodes leave `done` after a success, and no exit code.
            let all_done = output.matches("/done").count() == self.process_count;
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
        let script = sh!("cd {}\n", self.member.path()) + script;
        self.member.link().run(Lane::Quick, &script).await
    }
}
