//! `plugin` has the tools for writing plugins and for deciding whether to trust one. Only `swap`
//! needs a project, and no subcommand makes a state folder.

pub mod args;
mod build;
mod choice;
mod inspect;
mod new;
mod swap;
mod test;
mod toolchain;

use std::{path::Path, process::ExitCode};

use anyhow::Result;
use args::Command;

use crate::{plugin_lookup, project::Folder};

pub async fn dispatch(command: Command, project: Option<&Path>) -> Result<ExitCode> {
    match command {
        Command::New { folder, kind } => new::new(&folder, kind)?,
        Command::Build { dir, yes, force } => build::build(&dir, yes, force)?,
        Command::Inspect { choice, format } => {
            let sandbox = schedhost_runtime::sandbox()?;
            let folder = Folder::locate(project)?;
            let plugin = plugin_lookup::load(&sandbox, &choice.plugin, &folder)?;
            inspect::inspect(&plugin, choice.settings, format)?;
        }
        Command::Swap(choice) => swap::swap(&Folder::locate_jobs(project)?, choice).await?,
        Command::Test(test) => return test.run(project).await,
        Command::List { format } => inspect::list(format)?,
    }
    Ok(ExitCode::SUCCESS)
}
