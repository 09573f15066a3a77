//! `ssh` executes OpenSSH's own client, which is better at terminals than anything written here.

use std::{env, ffi::OsString, os::unix::process::CommandExt, process::Command};

use anyhow::{Context, Result, bail};
use schedhost_fleet::{Access, command_line};
use schedhost_runtime::DEFAULT_MACHINE;
use schedhost_spec::config::suggestion;

use super::machines::live_rentals;
use crate::project::{Folder, Project};

pub async fn ssh(folder: &Folder, name: &str, command: &[String]) -> Result<()> {
    // One word is a shell command; several are argv.
    let line = match command {
        [] => None,
        [line] => Some(line.clone()),
        argv => Some(command_line(argv)),
    };
    let (program, options): (OsString, _) = match login(&Project::load(folder)?, name).await? {
        Some(options) => ("ssh".into(), options),
        None => {
            let shell = env::var_os("SHELL").filter(|shell| !shell.is_empty());
            (shell.unwrap_or("sh".into()), line.iter().map(|_| "-c".into()).collect())
        }
    };
    let error = Command::new(&program).args(options).args(line).exec();
    bail!("cannot run {}: {error}", program.display())
}

/// Returns the SSH client's arguments for a machine, or `None` for the local machine.
async fn login(project: &Project, name: &str) -> Result<Option<Vec<OsString>>> {
    match project.machines.get(name).map(|machine| &machine.access) {
        Some(Access::Ssh(target)) => Ok(Some(target.ssh_args()?)),
        None if name != DEFAULT_MACHINE => {
            let rented = live_rentals(project).await?;
            let Some(rental) = rented.iter().find(|rental| rental.name == name) else {
                let names = rented.iter().map(|rental| &rental.name);
                let known = project.machines.keys().chain(names).map(String::as_str);
                bail!("the project has no machine {name}; {}", suggestion(name, known))
            };
            let login = rental.login.as_ref();
            Ok(Some(login.with_context(|| format!("{name} is not up yet"))?.ssh_args()?))
        }
        _ => Ok(None),
    }
}
