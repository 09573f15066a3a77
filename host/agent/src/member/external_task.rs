//! Runs one process of a job on a node of an external scheduler.
//!
//! It leaves the process's logs, and how it ended, on the disk that the node shares with the
//! machine. A scheduler that starts the job again runs this again.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::Write,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use schedhost_protocol::{
    Failure, Mask,
    process::{METRICS_FILE, marker},
};

use super::enter;
use crate::{
    environment::{base::Environment, job},
    failure::{Context, Result},
    files::basic::{self, read_text},
    process::{
        record::STOPPED_CODE,
        running::{ChildSignals, Running},
    },
};

/// A descendant may keep the logs open for good, so their end is awaited for only this long.
const LOG_END_TIMEOUT: Duration = Duration::from_secs(5);

/// The arguments are the member's folder, the name of the variable for the metrics file, the
/// process's index, and the command.
pub fn run(arguments: &[OsString]) -> Result<i32> {
    let [member, metrics_variable, index, argv @ ..] = arguments else {
        return Err(Failure::new("`task` needs a command"));
    };
    let member = Path::new(member);
    let folder = member.join(index);
    let failed = member.join("outside/failed");
    let done = folder.join("done");
    basic::remove(&done)?;
    if read_text(&failed).split(' ').next() == index.to_str() {
        basic::remove(&failed)?;
    }
    if member.join(marker::STOPPED).exists() {
        return Ok(STOPPED_CODE);
    }

    let mut environment = Environment::of_this_process();
    environment.set(metrics_variable, folder.join(METRICS_FILE));
    environment.set("SCHEDHOST_EXCHANGE", folder.join("exchange"));
    let secret_names = job::read_description(member).unwrap_or_default().secret_names;
    let secrets: Vec<_> = secret_names.iter().filter_map(|name| environment.text(name)).collect();
    let signals = ChildSignals::catch()?;
    let is_cut_short = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(signal_hook::consts::SIGTERM, is_cut_short.clone())
        .cannot("handle", "signals")?;

    let invocation = enter::resolve(member, argv, environment)?;
    let mut running = Running::start(&invocation, &folder, Mask::of(&secrets), &signals, |_| {})?;
    let code = loop {
        running.advance(None);
        if let Some(code) = running.code() {
            break code;
        }
    };
    // How a process ends after the scheduler has told it to says nothing of its work. Its TERM may
    // come just before ours, and the scheduler may run several copies of it.
    if is_cut_short.load(Ordering::SeqCst) || code == STOPPED_CODE {
        fs::remove_file(&done).ok();
    } else if code == 0 {
        basic::touch(&done).ok();
    } else if let Ok(mut first_failure) = File::create_new(&failed) {
        first_failure.write_all(format!("{} {code}\n", index.display()).as_bytes()).ok();
    }
    let deadline = Instant::now() + LOG_END_TIMEOUT;
    while running.has_open_logs() && Instant::now() < deadline {
        running.advance(Some(deadline));
    }
    Ok(code)
}
