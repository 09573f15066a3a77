//! Runs the work that a supervisor starts this binary for: a task, or a peer check.

use std::process::Stdio;

use schedhost_protocol::{
    command::{Command, Task},
    process::Program,
};

use super::peers;
use crate::{
    environment::{
        base::Environment,
        invocation::{NotStarted, exit_code},
        job,
    },
    failure::{Context, Result},
    files::{basic, operations},
};

/// Returns the exit code.
pub fn run(program: Program) -> Result<i32> {
    match program {
        Program::Command(command) => run_command(&command, Stdio::inherit),
        Program::Task(task) => run_task(&task),
        Program::CheckPeers(check) => peers::check(&check).map(|()| 0),
    }
}

fn run_task(task: &Task) -> Result<i32> {
    match task {
        Task::Run(command) => run_command(command, Stdio::inherit),
        Task::RunQuietly(command) => run_command(command, Stdio::null),
        Task::Edit(operation) => operations::carry_out(operation).map(|()| 0),
        Task::All(tasks) => run_until(tasks, |code| code != 0),
        Task::FirstOf(tasks) => run_until(tasks, |code| code == 0),
        Task::RequireFiles(folder) => Ok(basic::children(folder.as_ref()).is_empty().into()),
        Task::Fail(message) => {
            eprintln!("error: {message}");
            Ok(1)
        }
        Task::Exit(code) => Ok(*code),
    }
}

fn run_until(tasks: &[Task], is_final: impl Fn(i32) -> bool) -> Result<i32> {
    let mut code = 0;
    for task in tasks {
        code = run_task(task)?;
        if is_final(code) {
            break;
        }
    }
    Ok(code)
}

fn run_command(command: &Command, output: fn() -> Stdio) -> Result<i32> {
    let started = job::resolve(command, Environment::of_this_process()).spawn(|command| {
        command.stdin(Stdio::null()).stdout(output()).stderr(output());
        Ok(())
    });
    match started {
        Ok(mut child) => child.wait().map(exit_code).cannot("wait for", "a command"),
        Err(NotStarted { code, message }) => {
            eprint!("{message}");
            Ok(code)
        }
    }
}
