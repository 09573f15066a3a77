//! Runs the signal and clean-up commands of processes that work elsewhere, as in a container.

use std::time::Duration;

use futures::future::join_all;
use schedhost_core::{PlannedProcess, Signal};
use tokio::time::timeout;

use super::{InheritedEnvironment, MemberFolder};
use crate::{
    Error,
    quote::{command_line, exports, sh},
    session::Lane,
};

/// After this long, a signal command counts as failed.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(60);

/// The commands that the plans of one member's processes give.
pub(super) struct Hooks<'a> {
    member: &'a MemberFolder,
    inherited: &'a InheritedEnvironment,
    plans: &'a [&'a PlannedProcess],
}

impl<'a> Hooks<'a> {
    pub fn new(
        member: &'a MemberFolder,
        inherited: &'a InheritedEnvironment,
        plans: &'a [&'a PlannedProcess],
    ) -> Self {
        Self { member, inherited, plans }
    }

    pub fn has_signal_command(&self) -> bool {
        self.plans.iter().any(|plan| plan.signal.is_some())
    }

    /// Runs the signal commands of the processes that have not ended. Returns the folders of those
    /// whose command succeeded.
    pub async fn signal(&self, signal: Signal) -> Vec<String> {
        let mut commands = Vec::new();
        for (index, plan) in self.plans.iter().enumerate() {
            commands.push(self.signal_process(index, plan, signal));
        }
        join_all(commands).await.into_iter().flatten().collect()
    }

    pub async fn clean_up(&self) -> Result<(), Error> {
        for plan in self.plans {
            if let Some(argv) = &plan.clean_up {
                let cleaned = self.member.link().run(Lane::Slow, &self.script(plan, argv)).await;
                cleaned.map_err(|error| error.during("cleaning up"))?;
            }
        }
        Ok(())
    }

    async fn signal_process(
        &self,
        index: usize,
        plan: &PlannedProcess,
        signal: Signal,
    ) -> Option<String> {
        let argv = plan.signal.as_ref()?;
        if self.member.watch_process(index).until(|_| true).await.has_ended() {
            return None;
        }
        let script = self.script(plan, &[argv.as_slice(), &[signal.to_string()]].concat());
        // This avoids the quick lane, which a hanging command would block.
        timeout(SIGNAL_TIMEOUT, self.member.link().run(Lane::Transfer, &script))
            .await
            .ok()?
            .ok()?;
        Some(self.member.process_folder(index))
    }

    /// Returns a script that runs `argv` in as much of the process's environment as is still
    /// available. The command is not a descendant of the member, so a stop does not end it.
    fn script(&self, plan: &PlannedProcess, argv: &[String]) -> String {
        let prelude = sh!(
            r#"set -- {}/prelude; if (. "$1") >/dev/null 2>&1; then . "$1"; fi"#,
            self.member.path()
        );
        let inherited = self.inherited.script();
        let own = exports(&plan.env);
        let command = command_line(argv);
        format!("(set +e\n{inherited}{prelude}\n{own}exec {command} >/dev/null)")
    }
}
