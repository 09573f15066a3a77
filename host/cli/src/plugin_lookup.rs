//! Finds a plugin by name, and checks that it loads and accepts its settings.

use std::{borrow::Cow, path::Path};

use anyhow::{Context, Result};
use schedhost_compat::read_with_limit;
use schedhost_core::PluginRef;
use schedhost_runtime::Plugins;
use schedhost_sandbox::{
    AcquisitionPlugin, Cloud, Launcher, MAX_PLUGIN_BYTES, PlacementPlugin, Plugin, PluginKind,
    Problem, Sandbox, builtin, builtin_names,
};
use schedhost_spec::config::suggestion;
use serde_json::{Map, Value};

use crate::project::{Folder, Project};

/// Reads a plugin's code. The name is tried as a path from the current folder, then as
/// `in_project`, then as a built-in. Only a built-in's bytes are borrowed.
pub fn read_code(name: &str, in_project: &Path) -> Result<Cow<'static, [u8]>> {
    // A script called `torchrun` in the project must not hide the built-in.
    let may_be_file = builtin(name).is_none() || name.ends_with(".wasm");
    if let Some(path) = [Path::new(name), in_project].iter().find(|p| may_be_file && p.is_file()) {
        let bytes = read_with_limit(path, MAX_PLUGIN_BYTES)
            .with_context(|| format!("cannot read the plugin {}", path.display()))?;
        return bytes
            .map(Cow::Owned)
            .with_context(|| format!("plugin {name} {}", Problem::TooLarge));
    }
    builtin(name).map(Cow::Borrowed).with_context(|| {
        let stem = Path::new(name).file_stem().unwrap_or_default().to_string_lossy();
        let suggestion = suggestion(&stem, builtin_names());
        format!("plugin {name} is neither a file nor a built-in; {suggestion}")
    })
}

/// Loads a plugin for a command that reads no config and keeps no state.
pub fn load(sandbox: &Sandbox, name: &str, project: &Folder) -> Result<Plugin> {
    Ok(sandbox.load(name, &read_code(name, &project.0.join(name))?)?)
}

pub struct PluginLookup<'a> {
    pub project: &'a Project,
    pub plugins: Plugins,
}

impl<'a> PluginLookup<'a> {
    pub fn new(project: &'a Project) -> Result<Self> {
        Ok(Self { project, plugins: Plugins::new(project.state.blob_store()?)? })
    }

    fn find(&self, name: &str) -> Result<PluginRef> {
        match read_code(name, &self.project.host_path(name.as_ref()))? {
            Cow::Owned(file) => self.plugins.import(name, &file),
            Cow::Borrowed(_) => Ok(PluginRef::builtin(name)),
        }
    }

    /// Finds a plugin that is to be used as `kind`. A short name that a policy and a launcher share
    /// means the policy, unless a launcher is asked for.
    pub fn find_as(&self, name: &str, kind: PluginKind) -> Result<PluginRef> {
        let launcher = format!("launchers/{name}");
        let is_shared =
            kind == PluginKind::Launcher && builtin_names().any(|known| known == launcher);
        self.find(if is_shared { &launcher } else { name })
    }

    pub fn kind(&self, name: &str) -> Result<PluginKind> {
        Ok(self.plugins.load(&self.find(name)?)?.kind())
    }

    pub fn find_and_check(
        &self,
        name: &str,
        kind: PluginKind,
        settings: Map<String, Value>,
    ) -> Result<PluginRef> {
        let plugin = PluginRef { settings, ..self.find_as(name, kind)? };
        let code = self.plugins.load(&plugin)?;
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

pub fn is_same_plugin(one: &str, other: &str) -> bool {
    one == other || builtin(one).is_some_and(|bytes| builtin(other) == Some(bytes))
}
