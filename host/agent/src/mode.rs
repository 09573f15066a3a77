//! Names the ways in which this binary runs, and starts further runs of it.

use std::{
    env,
    ffi::OsString,
    io::Read,
    path::{self, PathBuf},
    process::Command,
    sync::LazyLock,
};

use schedhost_protocol::{AGENT_ARGUMENT, decode};
use serde::de::DeserializeOwned;

use crate::failure::{Context, Result};

/// The path is taken from the command line, so that an emulator's wrapper script can stand in.
static OWN_PATH: LazyLock<PathBuf> = LazyLock::new(|| {
    let invoked = env::args_os().next().map(PathBuf::from).filter(|path| path.is_file());
    let invoked = invoked.and_then(|path| path::absolute(path).ok());
    invoked.or_else(|| env::current_exe().ok()).unwrap_or_default()
});

#[derive(Clone, Copy)]
pub enum Mode {
    /// Prints the greeting, to show that the binary runs.
    Check,
    /// Serves the host on stdin and stdout.
    Serve,
    /// Supervises one process after another for an agent.
    Supervise,
    /// Runs a task or a peer check.
    Program,
    /// Stops a member at its time limit.
    TimeLimit,
    /// Runs a launcher's command as part of a member.
    Enter,
    /// Runs one process of a job on a node of an external scheduler.
    ExternalTask,
    /// Finishes a job's environment after a shell has activated it, and runs the command.
    Activated,
    /// Compresses and merges weights for a local-SGD worker, which starts it.
    Codec,
    PrintEnvironment,
}

impl Mode {
    const NAMES: [(Self, &str); 10] = [
        (Self::Check, "check"),
        (Self::Serve, "serve"),
        (Self::Supervise, "supervise"),
        (Self::Program, "program"),
        (Self::TimeLimit, "time-limit"),
        (Self::Enter, "enter"),
        (Self::ExternalTask, "task"),
        (Self::Activated, "activated"),
        (Self::Codec, "codec"),
        (Self::PrintEnvironment, "print-environment"),
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::NAMES.into_iter().find(|(_, known)| *known == name).map(|(mode, _)| mode)
    }

    pub fn argv(self) -> Vec<OsString> {
        vec![own_path().into(), AGENT_ARGUMENT.into(), Self::NAMES[self as usize].1.into()]
    }

    pub fn command(self) -> Command {
        let mut command = Command::new(own_path());
        command.args(&self.argv()[1..]);
        command
    }
}

pub fn own_path() -> &'static path::Path {
    &OWN_PATH
}

/// Reads the one message with which a mode is started.
pub fn read_input<T: DeserializeOwned>(mut input: impl Read) -> Result<T> {
    let mut bytes = Vec::new();
    input.read_to_end(&mut bytes).cannot("read", "stdin")?;
    Ok(decode(&bytes)?)
}
