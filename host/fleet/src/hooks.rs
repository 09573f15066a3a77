//! Runs the signal and clean-up commands of processes that work elsewhere, as in a container.

use std::time::Duration;

use futures::future::join_all;
use schedhost_core::{PlannedProcess, Signal};
use tokio::time::timeout;

use crate::{
    Error, Workspace,
    quote::{command_line, exports, sh},
    session::Lane,
};

/// After this long, a signal command counts as failed.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(60);

impl Workspace {
    /// Runs the signal commands of the processes that have not ended. Returns shell text that
    /// exempts from the signal those whose command succeeded: see `spare` in `sh/library.sh`.
    pub(crate) async fn relay(&self, plans: &[&PlannedProcess], signal: Signal) -> String {
        let mut relays = Vec::new();
        for (index, plan) in plans.iter().enumerate() {
            relays.push(self.relay_to(index, plan, signal));
        }
        join_all(relays).await.into_iter().flatten().collect()
    }

    pub(crate) async fn clean_up(&self, plans: &[&PlannedProcess]) -> Result<(), Error> {
        for plan in plans {
            if let Some(argv) = &plan.clean_up {
                let cleaned = self.machine.run(Lane::Slow, &self.hook(plan, argv)).await;
                cleaned.map_err(|error| error.during("cleaning up"))?;
            }
        }
        Ok(())
    }

    async fn relay_to(
        &self,
        index: usize,
        plan: &PlannedProcess,
        signal: Signal,
    ) -> Option<String> {
        let argv = plan.signal.as_ref()?;
        let process = self.process(index);
        if process.watch().until(|_| true).await.has_ended() {
            return None;
        }
        let script = self.hook(plan, &[argv.as_slice(), &[signal.to_string()]].concat());
        // This avoids the quick lane, which a hanging command would block.
        timeout(SIGNAL_TIMEOUT, self.machine.run(Lane::Transfer, &script)).await.ok()?.ok()?;
        Some(sh!("spare {}; ", process.folder))
    }

    /// Returns a script that runs `argv` in as much of the process's environment as is still
    /// available. The command is not a descendant of the member, so it outlives a sweep.
    fn hook(&self, plan: &PlannedProcess, argv: &[String]) -> String {
        let prelude =
            sh!(r#"set -- {}/prelude; if (. "$1") >/dev/null 2>&1; then . "$1"; fi"#, self.folder);
        let inherited = self.inheritance();
        let own = exports(&plan.env);
        let command = command_line(argv);
        format!("(set +e\n{inherited}{prelude}\n{own}exec {command} >/dev/null)")
    }
}
