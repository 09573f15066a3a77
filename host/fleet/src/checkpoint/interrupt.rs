//! Telling a program that saved on a stop signal from one that the signal cut off.

use std::time::Duration;

use schedhost_core::Signal;
use tokio::time::{Instant, sleep};

use super::Courier;
use crate::{Error, Status, quote::sh, session::Lane};

impl Courier {
    /// Whether this host or an earlier one has begun to stop it.
    pub async fn was_signalled(&self) -> Result<bool, Error> {
        Ok(!self.ask("[ ! -e interrupted ] && [ ! -e stopped ] || echo yes").await?.is_empty())
    }

    /// Comes just before [`Workspace::stop`](crate::Workspace::stop), and gives the grace that is
    /// left for that. It signals only a program that a shell wraps: see `sh/interrupt.sh`.
    pub async fn interrupt(&self, signal: Signal, grace: Duration) -> Result<Duration, Error> {
        let call = |function: &str| {
            let call = sh!("{} {} {} {}", function, self.workspace.mark, signal, self.is_contained);
            include_str!("../../sh/interrupt.sh").to_owned() + &call
        };
        self.ask(&call("interrupt")).await?;
        let signalled = Instant::now();
        while !self.ask(&call("release")).await?.is_empty() && signalled.elapsed() < grace {
            sleep(Duration::from_millis(100)).await;
        }
        Ok(grace.saturating_sub(signalled.elapsed()))
    }

    /// Whether it was sound when it was interrupted, and then ended by itself and on purpose.
    pub(super) async fn ended_in_order(&self) -> Result<bool, Error> {
        for index in 0..self.processes {
            // Its supervisor may have yet to write down how.
            self.workspace.process(index).watch().until(Status::has_ended).await;
        }
        let script = "[ -e interrupted ] && [ ! -e killed ] || exit 0
            if [ -e codes ]; then cat codes; else cut -d ' ' -f 1 [0-9]*/status; fi";
        let codes = self.ask(script).await?;
        // An uncaught exception gives 1, as does torchrun when its workers died of the signal.
        let is_deliberate = |code: &str| matches!(code.parse(), Ok(0 | 2..=125));
        Ok(!codes.trim().is_empty() && codes.split_whitespace().all(is_deliberate))
    }

    async fn ask(&self, script: &str) -> Result<String, Error> {
        let script = sh!("cd {}\n", self.workspace.folder) + script;
        self.workspace.machine.run(Lane::Quick, &script).await
    }
}
