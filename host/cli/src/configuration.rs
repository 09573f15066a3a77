//! Builds the configuration that a scheduler is sent: machines, clouds, budget and policies.

use anyhow::{Result, bail, ensure};
use schedhost_api::{Configuration, PolicyChoice};
use schedhost_core::{Budget, PluginRef};
use schedhost_sandbox::{DEFAULT_ACQUISITION, DEFAULT_PLACEMENT, PluginKind};
use schedhost_spec::config;
use serde_json::{Map, Value};

use crate::{
    args::plugins::PluginFlag,
    clouds::Clouds,
    plugin_lookup::{PluginLookup, is_same_plugin},
    project::Project,
    upload::upload_plugins,
};
use schedhost_daemon::admission::FindPlugin;

/// Returns the config file's configuration, with the command line's placement policy if any.
pub fn load(lookup: &PluginLookup, placement: Option<NamedPlugin>) -> Result<Configuration> {
    load_with(lookup, Policies { placement, acquisition: None }, &Clouds::open(lookup, [])?)
}

/// Returns the config file's configuration, once the plugin files that it names have been uploaded.
pub async fn load_and_upload(project: &Project) -> Result<Configuration> {
    let lookup = PluginLookup::new(project)?;
    let configuration = load(&lookup, None)?;
    upload_plugins(&lookup).await?;
    Ok(configuration)
}

pub fn budget(project: &Project) -> Result<Option<Budget>> {
    let Project { config, source, .. } = project;
    let budget = config.budget.map(|budget| Budget {
        total: budget.total.map(|amount| amount.0),
        per_hour: budget.per_hour.map(|amount| amount.0),
        machines: budget.machines,
    });
    if budget == Some(Budget::default()) {
        bail!(source.error(&["budget"], "give it a `total`, `per_hour` or `machines`"));
    }
    Ok(budget)
}

pub fn load_with(
    lookup: &PluginLookup,
    chosen: Policies,
    clouds: &Clouds,
) -> Result<Configuration> {
    let Project { folder, machines, .. } = lookup.project;
    Ok(Configuration {
        project: folder.clone(),
        machines: machines.clone().into_iter().collect(),
        clouds: clouds.0.iter().map(|(name, (spec, _))| (name.clone(), spec.clone())).collect(),
        budget: budget(lookup.project)?,
        placement: policy(lookup, PluginKind::Placement, chosen.placement)?,
        acquisition: policy(lookup, PluginKind::Acquisition, chosen.acquisition)?,
    })
}

/// Chooses the policy of one kind. A policy from the command line overrides the file's, and
/// keeps the file's settings only if it is the same plugin.
pub fn policy(
    lookup: &PluginLookup,
    kind: PluginKind,
    flag: Option<NamedPlugin>,
) -> Result<PolicyChoice> {
    let Project { config, source, .. } = lookup.project;
    let (table, config::Policy { plugin, settings }, default) = match kind {
        PluginKind::Acquisition => ("acquisition", &config.acquisition, DEFAULT_ACQUISITION),
        _ => ("placement", &config.placement, DEFAULT_PLACEMENT),
    };
    let name = plugin.as_deref().unwrap_or(default);
    let chosen = match &flag {
        Some((chosen, extra)) => {
            let inherited = settings.clone().into_iter().filter(|_| is_same_plugin(chosen, name));
            lookup.find_and_check(chosen, kind, inherited.chain(extra.clone()).collect())?
        }
        None if plugin.is_none() && settings.is_empty() => PluginRef::builtin(name),
        None => (lookup.find_and_check(name, kind, settings.clone()))
            .map_err(|error| source.error(&[table, "plugin"], error))?,
    };
    Ok(PolicyChoice { plugin: chosen, force: flag.is_some() })
}

/// A plugin's name and settings, from the command line.
pub type NamedPlugin<'a> = (&'a str, Map<String, Value>);

/// The policies that were chosen on the command line.
#[derive(Default)]
pub struct Policies<'a> {
    placement: Option<NamedPlugin<'a>>,
    acquisition: Option<NamedPlugin<'a>>,
}

impl<'a> Policies<'a> {
    pub fn choose(&mut self, flag: &'a PluginFlag, kind: PluginKind) -> Result<()> {
        let name = flag.name.as_str();
        let policy = match kind {
            PluginKind::Placement => &mut self.placement,
            PluginKind::Acquisition => &mut self.acquisition,
            PluginKind::Launcher | PluginKind::Cloud => {
                bail!("{name} is a {kind}, and a policy is needed here")
            }
        };
        ensure!(policy.is_none(), "give only one {kind}");
        *policy = Some((name, flag.settings.clone()));
        Ok(())
    }
}
