//! `serve` keeps a daemon running, and `stop` stops it.

use std::{
    io,
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::Result;
use schedhost_runtime::{Client, Closed, DaemonMode, StateFolder};

use crate::{
    args::Serve,
    clouds::Clouds,
    configuration::{self, Policies},
    output::terminal::{self, say},
    plugin_lookup::PluginLookup,
    project::{Folder, Project},
    session::{DaemonLocation, Session, wait_before_retry},
    signals::Signals,
};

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
    let mut session = Session::open(
        &project.state,
        DaemonLocation::Here(DaemonMode::Serving),
        project.session_credentials(),
    )
    .await?;
    if let Err(error) = session.configure(&configuration).await {
        return session.close().await.and(Err(error));
    }
    session.request(async |client| client.machines(true).await).await?;
    if terminal::is_interactive() {
        session.connect_machines(false).await?;
    }
    let mut signals = Signals::catch()?;
    say(format_args!(
        "Serving {} as process {}.",
        project.state.path().display(),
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
        &StateFolder::new(state.to_owned()),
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
    let state = folder.state()?;
    let began = Instant::now();
    let mut stopped = None;
    while state.is_in_use() && state.try_lock()?.is_none() {
        let stop = async {
            let client = Client::connect(&state).await?;
            client.stop().await.map(|()| client.pid)
        };
        match stop.await {
            Ok(pid) => stopped = Some(pid),
            Err(error) if error.is::<Closed>() => wait_before_retry(&state, began).await?,
            Err(error) => return Err(error),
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
