//! `plugin swap` replaces a policy of the running scheduler.

use anyhow::{Result, bail};
use schedhost_api::requests::SwapPolicy;
use schedhost_daemon::admission::FindPlugin;
use schedhost_sandbox::PluginKind;

use super::choice::Choice;
use crate::{
    configuration,
    output::terminal::say,
    plugin_lookup::PluginLookup,
    project::{Folder, Project},
    upload::upload_plugins,
};

pub async fn swap(folder: &Folder, Choice { plugin: name, settings }: Choice) -> Result<()> {
    let project = Project::load(folder)?;
    let Ok(mut client) = project.address.connect().await else {
        bail!(
            "no scheduler is running here; choose a policy with `run --plugin` or in schedhost.toml"
        );
    };
    let lookup = PluginLookup::new(&project)?;
    let kind = lookup.kind(&name)?;
    if !matches!(kind, PluginKind::Placement | PluginKind::Acquisition) {
        bail!("{name} is a {kind}, and only a policy can be swapped");
    }
    let choice =
        configuration::policy(&lookup, kind, Some((&name, settings.into_iter().collect())))?;
    upload_plugins(&lookup).await?;
    let former = client.call(&SwapPolicy(choice.plugin)).await?;
    say(format_args!("The {kind} is now {name}, in place of {former}."));
    Ok(())
}
