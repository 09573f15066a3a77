//! The signal and clean-up commands of processes whose work is done elsewhere, as in a container.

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
const SIGNAL_PATIENCE: Duration = Duration::from_secs(60);

impl Workspace {
    /// Runs the signal commands of the processes that have not ended. It gives the shell text that
    /// keeps a signal from those whose command succeeded: see `spare` in `sh/library.sh`.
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
        let (argv, process) = (plan.signal.as_ref()?, self.process(index));
        if process.watch().until(|_| true).await.has_ended() {
            return None;
        }
        let script = self.hook(plan, &[argv.as_slice(), &[signal.to_string()]].concat());
        // Not among the quick commands, which a hanging one would hold up.
        timeout(SIGNAL_PATIENCE, self.machine.run(Lane::Transfer, &script)).await.ok()?.ok()?;
        Some(sh!("spare {}; ", process.folder))
    }

    /// Runs `argv` in the process's environment, or as much of that as can still be had. It is no
    /// descendant of the member, and so outlives a sweep.
    fn hook(&self, plan: &PlannedProcess, argv: &[String]) -> String {
        let prelude =
            sh!(r#"set -- {}/prelude; if (. "$1") >/dev/null 2>&1; then . "$1"; fi"#, self.folder);
        let (inherited, own, command) =
            (self.inheritance(), exports(&plan.env), command_line(argv));
        format!("(set +e\n{inherited}{prelude}\n{own}exec {command} >/dev/null)")
    }
}
