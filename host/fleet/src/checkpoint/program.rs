//! Determines how the program that writes a checkpoint has ended.

use schedhost_protocol::{
    files::FileOperation,
    process::{HasDescendants, marker},
};

use crate::{Error, Status, member::MemberFolder};

/// The exit code that a shell reports for a program that SIGKILL has ended.
const KILLED: i32 = 137;
/// This marker says that a background process was still saving when it had to be stopped.
const UNFINISHED: &str = "unfinished";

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
    /// Whether an external scheduler runs the member's processes.
    pub is_delegated: bool,
}

impl Program {
    pub async fn statuses(&self) -> Result<Vec<Status>, Error> {
        self.member.read_statuses(self.process_count).await
    }

    pub async fn has_descendants(&self) -> Result<bool, Error> {
        self.member.link().call(HasDescendants(self.member.identity())).await
    }

    pub async fn has_failed(&self) -> Result<bool, Error> {
        let statuses = self.statuses().await?;
        Ok(statuses.iter().any(|it| it.was_started() && it.has_ended() && it.code != Some(0)))
    }

    /// Asks the machine to hold back the signal of a time limit. Returns whether the member has
    /// been signalled already, by the machine or by an earlier host.
    pub async fn announce_stop(&self) -> Result<bool, Error> {
        let announce = FileOperation::Touch(self.member.file(marker::STOP_ANNOUNCED).into());
        self.member.link().apply([announce.ignoring_failure()]).await?;
        Ok(self.has_files([marker::INTERRUPTED, marker::STOPPED]).await?.contains(&true))
    }

    pub async fn mark_unfinished(&self) -> Result<(), Error> {
        self.member.link().apply([FileOperation::Touch(self.member.file(UNFINISHED).into())]).await
    }

    pub async fn end(&self) -> Result<End, Error> {
        let mut codes = Vec::new();
        for index in 0..self.process_count {
            // The process's supervisor may not have recorded the code yet.
            let status = self.member.watch_process(index).until(Status::has_ended).await;
            codes.push(status.code.unwrap_or(KILLED));
        }
        if self.is_delegated {
            // An external scheduler's nodes leave `done` after a success, and no exit code.
            let markers = (0..self.process_count).map(|index| format!("{index}/done"));
            let all_done = !self.has_files(markers).await?.contains(&false);
            return Ok(if all_done { End::Succeeded } else { End::Failed });
        }
        // A wrapping shell dies of the signal, so its program's code is recorded separately.
        let wrapped = self.member.link().read_text(self.member.file(marker::CODES)).await?;
        let wrapped = wrapped.unwrap_or_default();
        let wrapped: Vec<i32> =
            wrapped.split_whitespace().filter_map(|it| it.parse().ok()).collect();
        if !wrapped.is_empty() {
            codes = wrapped;
        }
        let markers = self.has_files([marker::INTERRUPTED, marker::KILLED, UNFINISHED]).await?;
        let [was_interrupted, was_killed, is_unfinished] = [markers[0], markers[1], markers[2]];
        // An uncaught exception exits with 1, as does torchrun when its workers died of the signal.
        let is_deliberate = |code: &i32| matches!(code, 0 | 2..=125);
        Ok(if codes.contains(&KILLED) || is_unfinished || (was_interrupted && was_killed) {
            End::Killed
        } else if was_interrupted && codes.iter().all(is_deliberate) {
            End::Stopped
        } else if codes.iter().all(|&code| code == 0) {
            End::Succeeded
        } else {
            End::Failed
        })
    }

    /// Returns whether each of these exists in the member's folder.
    async fn has_files(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Vec<bool>, Error> {
        let paths = names.into_iter().map(|name| self.member.file(name.as_ref()).into()).collect();
        Ok(self.member.link().sizes(paths).await?.iter().map(Option::is_some).collect())
    }
}
