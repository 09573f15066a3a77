//! `serve` keeps a daemon running, and `stop` stops it.

use std::{
    io,
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::Result;
use schedhost_api::{
    ClientError,
    requests::{ConnectMachines, Stop},
};
use schedhost_daemon::{Address, DaemonMode};

use crate::{
    args::Serve,
    attachment::DaemonLocation,
    clouds::Clouds,
    configuration::{self, Policies},
    connection::wait_before_retry,
    login::{WaitFor, connect_machines},
    output::terminal::{self, say},
    plugin_lookup::PluginLookup,
    project::{Folder, Project},
    session::Session,
    signals::Signals,
    upload::upload_plugins,
};
use schedhost_daemon::admission::FindPlugin;

pub async fn serve(args: Serve, project: Option<PathBuf>) -> Result<()> {
    if let Some(state) = &args.background {
        return serve_in_background(state).await;
    }
    let project = Project::load(&Folder::locate(args.folder.as_deref().or(project.as_deref()))?)?;
    let lookup = PluginLookup::new(&project)?;
    let mut policies = Policies::default();
    for flag in &args.plugins.0 {
        policies.choose(flag, lookup.kind(&flag.name)?)?;
    }
    let mut configuration =
        configuration::load_with(&lookup, policies, &Clouds::open(&lookup, [])?)?;
    configuration.placement.force = true;
    configuration.acquisition.force = true;
    upload_plugins(&lookup).await?;
    let mut session = Session::open(
        &project.address,
        DaemonLocation::Here(DaemonMode::Serving),
        project.session_credentials(),
    )
    .await?;
    if let Err(error) = session.configure(&configuration).await {
        return session.close().await.and(Err(error));
    }
    session.call(&ConnectMachines {}).await?;
    if terminal::is_interactive() {
        connect_machines(&mut session, WaitFor::AnyMachine).await?;
    }
    let mut signals = Signals::catch()?;
    say(format_args!(
        "Serving {} as process {}.",
        project.address.path().display(),
        std::process::id()
    ));
    session.serve(next_signal(&mut signals)).await?;
    say("Stopped. Running jobs go on.");
    Ok(())
}

async fn serve_in_background(state: &Path) -> Result<()> {
    // A new session keeps the signals of the terminal that started this process from reaching it.
    rustix::process::setsid().ok();
    let credentials = serde_json::from_reader(io::stdin().lock())?;
    let mut signals = Signals::catch()?;
    let session = Session::open(
        &Address::new(state.to_owned()),
        DaemonLocation::Here(DaemonMode::Background),
        credentials,
    )
    .await?;
    session.serve(next_signal(&mut signals)).await
}

async fn next_signal(signals: &mut Signals) {
    signals.next().await;
}

pub async fn stop(folder: &Folder) -> Result<()> {
    let address = folder.address()?;
    let began = Instant::now();
    let mut stopped = None;
    while address.is_locked()? {
        let stop = async { address.connect().await?.call(&Stop {}).await };
        match stop.await {
            Ok(pid) => stopped = Some(pid),
            Err(ClientError::Closed) => wait_before_retry(&address, began).await?,
            Err(error) => return Err(error.into()),
        }
    }
    match stopped {
        Some(pid) => say(format_args!(
            "Stopped process {pid}. Running jobs go on; `schedhost wait` reattaches."
        )),
        None => say("No scheduler is running."),
    }
    Ok(())
}
