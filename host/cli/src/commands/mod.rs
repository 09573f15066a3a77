//! Dispatches each subcommand to the function that runs it.

mod approval;
mod arena;
mod average;
mod completions;
mod control;
mod doctor;
mod down;
mod down_all;
mod dry_run;
mod init;
mod inspect;
mod machines;
mod offers;
pub mod plugin;
mod prepare;
mod replay;
mod run;
mod serve;
mod simulate;
mod ssh;
mod submit;
mod watch;

use std::process::ExitCode;

use anyhow::Result;

use crate::{
    args::{Cli, Command},
    output::report,
    project::Folder,
};

pub async fn dispatch(Cli { project, command }: Cli) -> Result<ExitCode> {
    let folder = || Folder::locate_jobs(project.as_deref());
    match command {
        Command::Run(run) => return run::run(*run, project).await,
        Command::Arena(args) => return arena::arena(&args, project.as_deref()).await,
        Command::Replay(args) => return replay::replay(&args, project.as_deref()).await,
        Command::Wait { jobs, format } => return control::wait(&folder()?, &jobs, format).await,
        Command::Resume { jobs, rounds, options } => {
            return control::resume(&folder()?, &jobs, rounds.map(Into::into), &options).await;
        }
        Command::Kill(kill) => return control::kill(&folder()?, &kill).await,
        Command::Logs(logs) => return inspect::logs(&folder()?, &logs).await,
        Command::Prepare { machines, format } => {
            return prepare::prepare(&folder()?, &machines, format).await;
        }
        Command::Plugin(command) => return plugin::dispatch(command, project.as_deref()).await,
        Command::Down(args) => return down::down(&folder()?, &args).await,
        Command::Doctor(args) => return doctor::doctor(&folder()?, &args).await,
        Command::Completions { shell } => completions::print(shell)?,
        Command::Offers(args) => offers::offers(&folder()?, *args).await?,
        Command::Rentals(args) => inspect::rentals(&folder()?, &args).await?,
        Command::Init { dir } => init::init(&dir.or(project).unwrap_or(".".into()))?,
        Command::Ps(args) => inspect::ps(&folder()?, args).await?,
        Command::Show { jobs, format } => inspect::show(&folder()?, &jobs, format).await?,
        Command::Report { jobs, output, force } => {
            inspect::report(&folder()?, &jobs, &report::file(&output, force)?).await?
        }
        Command::Serve(serve) => serve::serve(serve, project).await?,
        Command::Stop => serve::stop(&folder()?).await?,
        Command::Machines { format } => machines::list(&folder()?, format).await?,
        Command::Ssh { machine, command } => ssh::ssh(&folder()?, &machine, &command).await?,
        Command::Simulate(args) => simulate::simulate(&args, project.as_deref())?,
        Command::Average { files, output, weights, force } => {
            average::average(&files, &weights, &output, force)?
        }
    }
    Ok(ExitCode::SUCCESS)
}
