//! `machines` lists the fleet. Other commands get the fleet and its live rentals from here too.

use anyhow::Result;
use itertools::Itertools;
use schedhost_core::{Rental, RentalStage};
use schedhost_runtime::{
    DaemonMode,
    protocol::{Configuration, MachineStatus, Selection},
};

use crate::{
    args::Format,
    configuration,
    output::{json, rentals, terminal::print, text},
    plugin_lookup::PluginLookup,
    project::{Folder, Project},
    reading,
    session::{DaemonLocation, Session},
};

pub async fn list(folder: &Folder, format: Format) -> Result<()> {
    let project = Project::load(folder)?;
    let machines =
        fleet(&project, &configuration::load(&PluginLookup::new(&project)?, None)?, true).await?;
    let rented = live_rentals(&project).await?;
    if format.json {
        let mut document = json::machines(&machines);
        document["rentals"] = rentals::rentals_json(&rented);
        return Ok(json::print(&document)?);
    }
    let rented = (!rented.is_empty()).then(|| rentals::rentals_table(&rented));
    Ok(print([text::machines_table(&machines)].into_iter().chain(rented).join("\n\n"))?)
}

pub(super) async fn live_rentals(project: &Project) -> Result<Vec<Rental>> {
    let mut rented = reading::rentals(&project.state, &Selection::default()).await?;
    rented.retain(|rental| rental.stage != RentalStage::Ended);
    Ok(rented)
}

pub(super) async fn fleet(
    project: &Project,
    configuration: &Configuration,
    connect: bool,
) -> Result<Vec<MachineStatus>> {
    let session = Session::open(
        &project.state,
        DaemonLocation::Here(DaemonMode::Command),
        project.session_credentials(),
    )
    .await?;
    let list = async |session: &mut Session| {
        session.configure(configuration).await?;
        if connect {
            session.connect_machines(true).await
        } else {
            session.request(async |client| client.machines(false).await).await
        }
    };
    session.close_after(list).await
}
