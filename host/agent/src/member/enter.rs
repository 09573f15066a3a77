//! Runs a launcher's command as part of a member, as when `mpirun` starts a rank over SSH.

use std::{
    ffi::OsString,
    path::{self, Path},
};

use schedhost_protocol::{
    Failure,
    command::{Command, Place},
    process::{Member, marker},
};

use crate::{
    environment::{base::Environment, invocation::Invocation, job},
    failure::{Context, Result},
    mode::Mode,
    process::{descendants, record},
};

/// Returns the script that launchers are given. In a container it only runs the command, because
/// that already belongs to the member, and the machine's environment would be wrong there.
pub fn script(mark: u64) -> String {
    let quote = |word: &OsString| format!("'{}'", word.to_string_lossy().replace('\'', r"'\''"));
    let agent = Mode::Enter.argv().iter().map(quote).collect::<Vec<_>>().join(" ");
    format!(
        "[ -z \"${{SCHEDHOST_CONTAINER-}}\" ] || exec \"$@\"\nexec {agent} \"$0\" {mark} \"$@\"\n"
    )
}

/// Replaces this process with a command. The arguments are the script's path, the member's mark, and
/// the command.
pub fn enter(arguments: &[OsString]) -> Result<i32> {
    let usage = || Failure::new("`enter` needs a command");
    let [script, mark, argv @ ..] = arguments else { return Err(usage()) };
    let script = path::absolute(script).cannot("find", script)?;
    let folder = script.parent().ok_or_else(usage)?;
    let mark = mark.to_str().and_then(|mark| mark.parse().ok()).ok_or_else(usage)?;
    let mut invocation = resolve(folder, argv, Environment::of_this_process())?;
    invocation.environment.set(descendants::MARK_VARIABLE, format!("{mark}"));
    descendants::set_own_mark(Some(mark));
    descendants::require_search(&Member { folder: folder.into(), mark });
    // Now that this process is marked, a stop either finds it or is seen here.
    if folder.join(marker::STOPPED).exists() {
        return Ok(record::STOPPED_CODE);
    }
    Ok(invocation.exec())
}

/// Puts a command in the environment of the member with this folder.
pub fn resolve(folder: &Path, argv: &[OsString], environment: Environment) -> Result<Invocation> {
    job::require_description(folder)?;
    let place = Place::Member(folder.to_string_lossy().into());
    Ok(job::resolve_argv(argv.to_vec(), &Command::default().at(place), environment))
}
