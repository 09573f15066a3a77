//! From a plugin's name to a plugin that is known to load and to accept its settings.

use std::{borrow::Cow, fs::File, io::Read, path::Path};

use anyhow::{Context, Result, bail};
use schedhost_core::PluginRef;
use schedhost_runtime::{Plugins, protocol::Configuration};
use schedhost_sandbox::{
    DEFAULT_PLACEMENT, Kind, Launcher, MAX_PLUGIN_BYTES, Policy, builtin, builtin_names,
};
use serde_json::{Map, Value};

use crate::{config::suggestion, project::Project};

/// A path from the current folder, then its path in the project, then a built-in, which is borrowed.
pub fn bytes(name: &str, in_project: &Path) -> Result<Cow<'static, [u8]>> {
    // So that a script called `torchrun` in the project does not hide the built-in.
    let may_be_file = builtin(name).is_none() || name.ends_with(".wasm");
    if let Some(path) = [Path::new(name), in_project].iter().find(|p| may_be_file && p.is_file()) {
        let mut bytes = Vec::new();
        let read = File::open(path)
            .and_then(|file| file.take(MAX_PLUGIN_BYTES + 1).read_to_end(&mut bytes));
        read.with_context(|| format!("cannot read the plugin {}", path.display()))?;
        return Ok(bytes.into());
    }
    builtin(name).map(Cow::Borrowed).with_context(|| {
        let stem = Path::new(name).file_stem().unwrap_or_default().to_string_lossy();
        let suggestion = suggestion(&stem, builtin_names());
        format!("plugin {name} is neither a file nor a built-in; {suggestion}")
    })
}

pub struct Lookup<'a> {
    project: &'a Project,
    pub plugins: Plugins,
}

impl<'a> Lookup<'a> {
    pub fn new(project: &'a Project) -> Result<Self> {
        Ok(Self { project, plugins: Plugins::new(project.state.vault()?)? })
    }

    pub fn find(&self, name: &str) -> Result<PluginRef> {
        match bytes(name, &self.project.host_path(name.as_ref()))? {
            Cow::Owned(file) => self.plugins.import(name, &file),
            Cow::Borrowed(_) => Ok(PluginRef::builtin(name)),
        }
    }

    pub fn kind(&self, name: &str) -> Result<Kind> {
        Ok(self.plugins.load(&self.find(name)?)?.kind())
    }

    pub fn checked(
        &self,
        name: &str,
        kind: Kind,
        settings: Map<String, Value>,
    ) -> Result<PluginRef> {
        let plugin = PluginRef { settings, ..self.find(name)? };
        let code = self.plugins.load(&plugin)?;
        match kind {
            Kind::Placement => drop(Policy::start(&code, &plugin.settings)?),
            Kind::Launcher => drop(Launcher::start(&code, &plugin.settings)?),
            Kind::Acquisition | Kind::Cloud => {
                bail!("{name} is a {kind}, which cannot be given here")
            }
        }
        Ok(plugin)
    }

    /// The project's machines and policy. A policy from the command line outranks the file's, and
    /// keeps the file's settings only if it is the same plugin.
    pub fn configuration(&self, flag: Option<(&str, Map<String, Value>)>) -> Result<Configuration> {
        let Project { config, source, folder, machines, .. } = self.project;
        let (configured, settings) =
            (config.placement.plugin.as_deref(), &config.placement.settings);
        let name = configured.unwrap_or(DEFAULT_PLACEMENT);
        let placement = match &flag {
            Some((chosen, extra)) => {
                let is_same = *chosen == name
                    || builtin(chosen).is_some_and(|bytes| builtin(name) == Some(bytes));
                let inherited = settings.clone().into_iter().filter(|_| is_same);
                self.checked(chosen, Kind::Placement, inherited.chain(extra.clone()).collect())?
            }
            None if configured.is_none() && settings.is_empty() => PluginRef::builtin(name),
            None => (self.checked(name, Kind::Placement, settings.clone()))
                .map_err(|error| source.error(&["placement", "plugin"], error))?,
        };
        let machines = machines.clone().into_iter().collect();
        Ok(Configuration { project: folder.clone(), machines, placement, insist: flag.is_some() })
    }
}
