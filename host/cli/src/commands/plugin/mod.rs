//! `schedhost plugin`: the tools of those who write plugins, or mean to trust one. They need no
//! project, and keep no state.

pub mod args;

use std::{path::Path, process::ExitCode};

use anyhow::Result;
use args::Command;

pub async fn dispatch(command: Command, _project: Option<&Path>) -> Result<ExitCode> {
    match command {
        Command::List => schedhost_sandbox::builtin_names().for_each(|name| println!("{name}")),
    }
    Ok(ExitCode::SUCCESS)
}
