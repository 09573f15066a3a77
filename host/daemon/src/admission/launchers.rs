//! Finds plugins by name, checks their settings, and answers drafting's questions about launchers.

use anyhow::{Error, Result};
use schedhost_core::{JobSpec, PluginRef};
use schedhost_runtime::Plugins;
use schedhost_sandbox::{
    AcquisitionPlugin, Cloud, DelegationPlugin, Launcher, PLAIN_LAUNCHER, PlacementPlugin,
    PluginKind, builtin_names,
};
use schedhost_spec::draft::{ExternalScheduler, Launchers};
use serde_json::{Map, Value};

use super::example::example_external_job;

/// A source of plugins. A client finds them among its files, and the daemon among the uploads.
pub trait FindPlugin {
    fn plugins(&self) -> &Plugins;

    /// Returns a reference, without settings, that [`plugins`](Self::plugins) can load.
    fn find(&self, name: &str) -> Result<PluginRef>;

    /// Finds a plugin that is to be used as `kind`. A short name that a policy and a launcher share
    /// means the policy, unless a launcher is asked for.
    fn find_as(&self, name: &str, kind: PluginKind) -> Result<PluginRef> {
        let launcher = format!("launchers/{name}");
        let is_shared =
            kind == PluginKind::Launcher && builtin_names().any(|known| known == launcher);
        self.find(if is_shared { &launcher } else { name })
    }

    fn kind(&self, name: &str) -> Result<PluginKind> {
        Ok(self.plugins().load(&self.find(name)?)?.kind())
    }

    /// Finds a plugin, and checks that it is of this kind and accepts the settings.
    fn find_and_check(
        &self,
        name: &str,
        kind: PluginKind,
        settings: Map<String, Value>,
    ) -> Result<PluginRef> {
        let plugin = PluginRef { settings, ..self.find_as(name, kind)? };
        let code = self.plugins().load(&plugin)?;
        match kind {
            PluginKind::Placement => {
                PlacementPlugin::start(&code, &plugin.settings)?;
            }
            PluginKind::Launcher => Launcher::check(&code, &plugin.settings)?,
            PluginKind::Acquisition => {
                AcquisitionPlugin::start(&code, &plugin.settings)?;
            }
            PluginKind::Cloud => {
                Cloud::start(&code, &plugin.settings)?;
            }
        }
        Ok(plugin)
    }
}

/// The launchers of one source of plugins, as drafting asks for them.
pub struct LaunchersOf<'a>(pub &'a dyn FindPlugin);

impl Launchers for LaunchersOf<'_> {
    fn plain(&self) -> PluginRef {
        PluginRef::builtin(PLAIN_LAUNCHER)
    }

    fn takes_setting(&self, name: &str, setting: &str) -> Result<bool, String> {
        let launcher = self.0.find_as(name, PluginKind::Launcher).map_err(message)?;
        let plugin = self.0.plugins().load(&launcher).map_err(message)?;
        let declared = plugin.describe().map_err(message)?.settings;
        Ok(!plugin.delegates() && declared.iter().any(|declared| declared == setting))
    }

    fn resolve(&self, name: &str, settings: Map<String, Value>) -> Result<PluginRef, String> {
        self.0.find_and_check(name, PluginKind::Launcher, settings).map_err(message)
    }

    fn external_scheduler(
        &self,
        launcher: &PluginRef,
    ) -> Result<Option<ExternalScheduler>, String> {
        let plugin = self.0.plugins().load(launcher).map_err(message)?;
        if !plugin.delegates() {
            return Ok(None);
        }
        let started = DelegationPlugin::start(&plugin, &launcher.settings);
        let shares_files = started.map_err(message)?.shares_files().map_err(message)?;
        let name = plugin.describe().map_err(message)?.name;
        Ok(Some(ExternalScheduler { name, shares_files }))
    }

    fn check_delegated(&self, spec: &JobSpec) -> Result<(), String> {
        example_external_job(spec, self.0.plugins()).map(drop).map_err(message)
    }
}

/// Returns an error's text, with its causes.
fn message(error: impl Into<Error>) -> String {
    format!("{:#}", error.into())
}
