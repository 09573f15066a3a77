//! `machines` lists the fleet. Other commands get the fleet and its live rentals from here too.

use anyhow::Result;
use itertools::Itertools;
use schedhost_api::{
    Configuration, Selection,
    views::{MachineView, RentalView},
};
use schedhost_core::RentalStage;
use schedhost_daemon::DaemonMode;

use crate::{
    args::Format,
    attachment::DaemonLocation,
    configuration,
    login::{WaitFor, connect_machines},
    output::{json, rentals, terminal::print, text},
    plugin_lookup::PluginLookup,
    project::{Folder, Project},
    reading,
    session::Session,
    upload::upload_plugins,
};

pub async fn list(folder: &Folder, format: Format) -> Result<()> {
    let project = Project::load(folder)?;
    let lookup = PluginLookup::new(&project)?;
    let machines = connect_fleet(&lookup, &configuration::load(&lookup, None)?).await?;
    let rented = live_rentals(&project).await?;
    if format.json {
        let mut document = json::machines(&machines);
        document["rentals"] = rentals::rentals_json(&rented);
        return Ok(json::print(&document)?);
    }
    let rented = (!rented.is_empty()).then(|| rentals::rentals_table(&rented));
    Ok(print([text::machines_table(&machines)].into_iter().chain(rented).join("\n\n"))?)
}

pub(super) async fn live_rentals(project: &Project) -> Result<Vec<RentalView>> {
    let mut rented = reading::rentals(&project.address, &Selection::default()).await?;
    rented.retain(|rental| rental.stage != RentalStage::Ended);
    Ok(rented)
}

/// Connects to each machine of the fleet, and lists them.
pub(super) async fn connect_fleet(
    lookup: &PluginLookup<'_>,
    configuration: &Configuration,
) -> Result<Vec<MachineView>> {
    let connect =
        async |session: &mut Session| connect_machines(session, WaitFor::AllMachines).await;
    with_configured_session(lookup, configuration, connect).await
}

pub(super) async fn with_configured_session<T>(
    lookup: &PluginLookup<'_>,
    configuration: &Configuration,
    work: impl AsyncFnOnce(&mut Session) -> Result<T>,
) -> Result<T> {
    let project = lookup.project;
    upload_plugins(lookup).await?;
    let location = DaemonLocation::Here(DaemonMode::Command);
    let session = Session::open(&project.address, location, project.session_credentials()).await?;
    let configure_and_work = async |session: &mut Session| {
        session.configure(configuration).await?;
        work(session).await
    };
    session.close_after(configure_and_work).await
}
