//! `machines`, and the fleet as other commands ask for it.

use anyhow::Result;
use itertools::Itertools;
use schedhost_core::{Rental, RentalStage};
use schedhost_runtime::{
    DaemonMode,
    protocol::{Configuration, MachineStatus, Selection},
};

use crate::{
    args::Format,
    output::{json, rentals, terminal::print, text},
    plugin_lookup::Lookup,
    project::{Folder, Project},
    reading,
    session::{Hosting, Session},
};

pub async fn list(folder: &Folder, format: Format) -> Result<()> {
    let project = Project::load(folder)?;
    let machines = fleet(&project, &Lookup::new(&project)?.configuration(None)?, true).await?;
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
    let session =
        Session::open(&project.state, Hosting::Here(DaemonMode::Command), project.memory()).await?;
    let list = async |session: &mut Session| {
        session.configure(configuration).await?;
        match connect {
            true => session.meet_machines(true).await,
            false => session.ask(async |client| client.machines(false).await).await,
        }
    };
    session.close_after(list).await
}
