//! Runs a launcher's signal and clean-up commands for processes that work elsewhere.

use std::{collections::BTreeSet, thread, time::Duration};

use schedhost_protocol::{
    Failure,
    command::{Command, Output, Place},
    process::{Hooks, Member, Signal},
};

use super::{
    record::{self, Claim},
    run,
};
use crate::{
    environment::{base::Environment, job},
    failure::Result,
    mode::Mode,
};

/// After this long, a signal command counts as failed.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(60);
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_OUTPUT_BYTES: usize = 16 << 20;

/// Runs the signal commands of the processes that have not ended. Returns the process groups of
/// those whose command succeeded, which must not be signalled again.
pub fn signal(member: &Member, hooks: &Hooks, signal: Signal) -> BTreeSet<i32> {
    let name = &format!("{signal:?}").to_uppercase();
    let signal_process = |(index, command): &(usize, Command)| {
        let folder = member.folder.join(index.to_string());
        let claim = Claim::read(&folder).filter(|claim| claim.mark == member.mark)?;
        if record::read_status(&folder).has_ended() {
            return None;
        }
        let output = run_hook(hooks, command.clone().arguments([name]), SIGNAL_TIMEOUT);
        // Under release 0.1.0, a process was in the group of its supervisor.
        (output.code == 0).then(|| record::started_pid(&folder).unwrap_or(claim.supervisor_pid))
    };
    thread::scope(|scope| {
        let runs: Vec<_> =
            hooks.signal.iter().map(|it| scope.spawn(|| signal_process(it))).collect();
        runs.into_iter().filter_map(|run| run.join().ok()?).collect()
    })
}

pub fn clean_up(hooks: &Hooks) -> Result {
    for command in &hooks.clean_up {
        let output = run_hook(hooks, command.clone(), CLEAN_UP_TIMEOUT);
        run::require_success(&output)
            .map_err(|failure| Failure::new(format!("cleaning up failed: {failure}")))?;
    }
    Ok(())
}

/// Runs a command in the member's environment, or without that if it no longer works.
fn run_hook(hooks: &Hooks, mut command: Command, timeout: Duration) -> Output {
    let environment = Environment::load(&hooks.base);
    let trial = job::resolve_argv(Mode::Check.argv(), &command, environment.clone());
    if run::collect(&trial, timeout, MAX_OUTPUT_BYTES).code != 0 {
        command.place = Place::Home;
    }
    run::collect(&job::resolve(&command, environment), timeout, MAX_OUTPUT_BYTES)
}
