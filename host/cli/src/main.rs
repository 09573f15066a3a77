//! The `schedhost` command: arguments, config files and output.

mod args;
mod attachment;
mod clouds;
mod commands;
mod configuration;
mod connection;
#[cfg(test)]
mod documented;
mod drafting;
mod follow;
mod git;
mod login;
mod output;
mod output_file;
mod plugin_lookup;
mod project;
mod ranking;
mod reading;
mod session;
mod signals;
mod upload;

use std::{env, io, path::PathBuf, process::ExitCode};

use args::{Cli, Command};
use clap::Parser;
use output::terminal::{self, say};
use schedhost_runtime::Plugins;
use schedhost_sandbox::{COMPILER_ARGUMENT, compiler_main};

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1);
    match arguments.next() {
        Some(first) if first == COMPILER_ARGUMENT => return compiler_main(arguments.next()),
        // This binary is the agent for a platform of its own that has no embedded one.
        Some(first) if first == schedhost_agent::AGENT_ARGUMENT => return schedhost_agent::main(),
        _ => {}
    }
    Plugins::set_compiler(this_program());

    let cli = Cli::parse();
    let is_in_background =
        matches!(&cli.command, Command::Serve(serve) if serve.background.is_some());
    terminal::start_tracing(cli.command.is_traced(), is_in_background);
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(commands::dispatch(cli));
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| {
        if error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        // The message may quote a machine, a plugin or a cloud.
        let message = terminal::sanitize(&format!("{error:#}"));
        say(format_args!("{} {message}", console::style("error:").for_stderr().red().bold()));
        ExitCode::from(if error.is::<follow::Halted>() { 1 } else { 2 })
    })
}

/// Returns this program's path. On Linux, the link still leads to the running program after an
/// upgrade has replaced or removed its file.
fn this_program() -> PathBuf {
    if cfg!(target_os = "linux") {
        "/proc/self/exe".into()
    } else {
        env::current_exe().unwrap_or_else(|_| "schedhost".into())
    }
}
