//! `plugin swap` replaces a policy of the running scheduler.

use anyhow::{Result, bail};
use schedhost_runtime::{Client, Closed};
use schedhost_sandbox::PluginKind;

use super::choice::Choice;
use crate::{
    configuration,
    output::terminal::say,
    plugin_lookup::PluginLookup,
    project::{Folder, Project},
};

pub async fn swap(folder: &Folder, Choice { plugin: name, settings }: Choice) -> Result<()> {
    let project = Project::load(folder)?;
    let client = match Client::connect(&project.state).await {
        Err(error) if error.is::<Closed>() => bail!(
            "no scheduler is running here; choose a policy with `run --plugin` or in schedhost.toml"
        ),
        client => client?,
    };
    let lookup = PluginLookup::new(&project)?;
    let kind = lookup.kind(&name)?;
    if !matches!(kind, PluginKind::Placement | PluginKind::Acquisition) {
        bail!("{name} is a {kind}, and only a policy can be swapped");
    }
    let choice =
        configuration::policy(&lookup, kind, Some((&name, settings.into_iter().collect())))?;
    let former = client.swap(choice.plugin).await?;
    say(format_args!("The {kind} is now {name}, in place of {former}."));
    Ok(())
}
