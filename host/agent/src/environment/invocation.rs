//! Starts a program in the way that a shell would.

use std::{
    env,
    ffi::OsString,
    io::{self, ErrorKind},
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Child, Command, ExitStatus},
};

use rustix::io::Errno;
use schedhost_protocol::{RawPath, command::Output};
use serde::{Deserialize, Serialize};

use super::{base::Environment, programs};
use crate::failure::describe;

/// The exit code for a program that exists, but cannot be run.
const CANNOT_RUN: i32 = 126;

/// A command with nothing left to work out.
#[derive(Serialize, Deserialize)]
pub struct Invocation {
    pub argv: Vec<OsString>,
    pub folder: RawPath,
    pub environment: Environment,
}

/// Why a program did not start, with the exit code that a shell gives for that.
pub struct NotStarted {
    pub code: i32,
    pub message: String,
}

impl Invocation {
    /// Starts the program. `configure` sets up its standard streams and its process group.
    pub fn spawn(
        &self,
        configure: impl Fn(&mut Command) -> io::Result<()>,
    ) -> Result<Child, NotStarted> {
        self.start(|command| configure(command).and_then(|()| command.spawn()))
    }

    /// Replaces this process with the program. It returns only the exit code for a failure.
    pub fn exec(&self) -> i32 {
        let Err(NotStarted { code, message }) =
            self.start(|command| Err::<std::convert::Infallible, _>(command.exec()));
        eprint!("{message}");
        code
    }

    fn start<T>(&self, start: impl Fn(&mut Command) -> io::Result<T>) -> Result<T, NotStarted> {
        let name = self.argv.first().cloned().unwrap_or_default();
        let not_started = |code, why: &str| NotStarted {
            code,
            message: format!("schedhost: {}: {why}\n", name.display()),
        };
        let program = programs::locate(&name, &self.environment, &self.folder)
            .ok_or_else(|| not_started(Output::NOT_FOUND, "command not found"))?;
        let outcome = match start(&mut self.command(Command::new(&program).arg0(&name))) {
            // A shell takes an executable text file without a `#!` line for its own script.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOEXEC) => {
                if programs::is_binary(&program) {
                    Err(error)
                } else {
                    start(&mut self.command(Command::new("/bin/sh").arg(&program)))
                }
            }
            outcome => outcome,
        };
        outcome.map_err(|error| match error.kind() {
            ErrorKind::NotFound if !self.folder.is_dir() => {
                not_started(1, &format!("its folder {} is gone", self.folder.display()))
            }
            ErrorKind::NotFound if program.exists() => {
                not_started(Output::NOT_FOUND, "its interpreter was not found; check its `#!` line")
            }
            ErrorKind::NotFound => not_started(Output::NOT_FOUND, "not found"),
            _ => not_started(CANNOT_RUN, &describe(&error)),
        })
    }

    fn command(&self, start: &mut Command) -> Command {
        let mut command = std::mem::replace(start, Command::new(""));
        command.args(&self.argv[1..]).env_clear().envs(&self.environment.0);
        command.env("PWD", &self.folder.0);
        if env::current_dir().ok().as_deref() != Some(&self.folder) {
            command.current_dir(&self.folder.0);
        }
        command
    }
}

/// Returns an exit code as a shell reports it, which is 128 + N after signal N.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}
