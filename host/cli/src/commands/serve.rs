//! `serve` and `stop`.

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
    configuration::Policies,
    output::terminal::{self, say},
    plugin_lookup::Lookup,
    project::{Folder, Project},
    session::{Hosting, Session, pause},
    signals::Signals,
};

pub async fn serve(args: Serve, project: Option<PathBuf>) -> Result<()> {
    if let Some(state) = &args.background {
        return serve_in_background(state).await;
    }
    let project = Project::load(&Folder::locate(args.folder.as_deref().or(project.as_deref()))?)?;
    let (lookup, mut policies) = (Lookup::new(&project)?, Policies::default());
    for flag in &args.plugins.0 {
        policies.choose(flag, lookup.kind(&flag.name)?)?;
    }
    let mut configuration = lookup.configuration_with(policies, &Clouds::open(&lookup, [])?)?;
    (configuration.placement.insist, configuration.acquisition.insist) = (true, true);
    let mut session =
        Session::open(&project.state, Hosting::Here(DaemonMode::Serving), project.memory()).await?;
    if let Err(error) = session.configure(&configuration).await {
        return session.close().await.and(Err(error));
    }
    session.ask(async |client| client.machines(true).await).await?;
    if terminal::is_interactive() {
        session.meet_machines(false).await?;
    }
    let mut signals = Signals::catch()?;
    say(format_args!(
        "Serving {} as process {}.",
        project.state.path().display(),
        std::process::id()
    ));
    session.serve(async { _ = signals.next().await }).await?;
    say("Stopped. Running jobs go on.");
    Ok(())
}

async fn serve_in_background(state: &Path) -> Result<()> {
    // Out of reach of the terminal that started it.
    rustix::process::setsid().ok();
    let memory = serde_json::from_reader(io::stdin().lock())?;
    let mut signals = Signals::catch()?;
    let session = Session::open(
        &StateFolder::new(state.to_owned()),
        Hosting::Here(DaemonMode::Background),
        memory,
    )
    .await?;
    session.serve(async { _ = signals.next().await }).await
}

pub async fn stop(folder: &Folder) -> Result<()> {
    let (state, began, mut stopped) = (folder.state()?, Instant::now(), None);
    while state.is_in_use() && state.try_lock()?.is_none() {
        let stop = async {
            let client = Client::connect(&state).await?;
            client.stop().await.map(|()| client.pid)
        };
        match stop.await {
            Ok(pid) => stopped = Some(pid),
            Err(error) if error.is::<Closed>() => pause(&state, began).await?,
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
