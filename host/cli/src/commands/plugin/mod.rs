//! `schedhost plugin`: the tools of those who write plugins, or mean to trust one. Only `swap` needs
//! a project, and none makes a state folder.

pub mod args;
mod build;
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
            let (sandbox, folder) = (schedhost_runtime::sandbox()?, Folder::locate(project)?);
            let plugin = plugin_lookup::load(&sandbox, &choice.plugin, &folder)?;
            inspect::inspect(&plugin, choice.settings, format)?;
        }
        Command::Swap(choice) => swap::swap(&Folder::locate_jobs(project)?, choice).await?,
        Command::Test(test) => return test.run(project).await,
        Command::List { format } => inspect::list(format)?,
    }
    Ok(ExitCode::SUCCESS)
}
