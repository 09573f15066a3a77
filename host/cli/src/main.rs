//! The `schedhost` command: arguments, config files and output.

mod args;
mod clouds;
mod commands;
mod config;
mod configuration;
mod draft;
mod follow;
mod git;
mod local_sgd;
mod matrix;
mod output;
mod plugin_lookup;
mod project;
mod ranking;
mod reading;
mod session;
mod signals;

use std::{io, process::ExitCode};

use args::Cli;
use clap::Parser;
use output::terminal::{self, say};

fn main() -> ExitCode {
    let cli = Cli::parse();
    terminal::start_tracing(cli.command.is_traced());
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
        say(format_args!("{} {error:#}", console::style("error:").for_stderr().red().bold()));
        ExitCode::from(if error.is::<follow::Halted>() { 1 } else { 2 })
    })
}
