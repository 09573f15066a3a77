//! From a plugin's name to a plugin that is known to load and to accept its settings.

use std::{borrow::Cow, fs::File, io::Read, path::Path};

use anyhow::{Context, Result, bail, ensure};
use schedhost_core::{Budget, PluginRef};
use schedhost_runtime::{
    Adapter, Plugins,
    protocol::{Configuration, PolicyChoice},
};
use schedhost_sandbox::{
    Buyer, Cloud, DEFAULT_ACQUISITION, DEFAULT_PLACEMENT, Kind, Launcher, MAX_PLUGIN_BYTES, Policy,
    Problem, builtin, builtin_names,
};
use serde_json::{Map, Value};

use crate::{
    clouds::Clouds,
    config::{self, suggestion},
    project::Project,
};

/// A path from the current folder, then its path in the project, then a built-in, which is borrowed.
pub fn bytes(name: &str, in_project: &Path) -> Result<Cow<'static, [u8]>> {
    // So that a script called `torchrun` in the project does not hide the built-in.
    let may_be_file = builtin(name).is_none() || name.ends_with(".wasm");
    if let Some(path) = [Path::new(name), in_project].iter().find(|p| may_be_file && p.is_file()) {
        if path.metadata().is_ok_and(|file| file.len() > MAX_PLUGIN_BYTES) {
            bail!("plugin {name} {}", Problem::TooLarge);
        }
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
    pub project: &'a Project,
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
        // A policy has the short name that it shares with a launcher, except where one is wanted.
        let launcher = format!("launchers/{name}");
        let is_shared = kind == Kind::Launcher && builtin_names().any(|known| known == launcher);
        let plugin = PluginRef { settings, ..self.find(if is_shared { &launcher } else { name })? };
        let code = self.plugins.load(&plugin)?;
        match kind {
            Kind::Placement => drop(Policy::start(&code, &plugin.settings)?),
            Kind::Launcher => drop(Launcher::start(&code, &plugin.settings)?),
            Kind::Acquisition => drop(Buyer::start(&code, &plugin.settings)?),
            Kind::Cloud => drop(Cloud::start(&code, &plugin.settings)?),
        }
        Ok(plugin)
    }

    /// What the project's file says, with a placement policy from the command line if any.
    pub fn configuration(&self, placement: Option<Flag>) -> Result<Configuration> {
        self.configuration_with(Flags { placement, acquisition: None }, &Clouds::open(self, [])?)
    }

    pub fn budget(&self) -> Result<Option<Budget>> {
        let Project { config, source, .. } = self.project;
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

    pub fn configuration_with(&self, flags: Flags, clouds: &Clouds) -> Result<Configuration> {
        let Project { folder, machines, .. } = self.project;
        self.project.hide(clouds.adapters().flat_map(Adapter::credential_files));
        Ok(Configuration {
            project: folder.clone(),
            machines: machines.clone().into_iter().collect(),
            clouds: clouds.0.iter().map(|(name, (spec, _))| (name.clone(), spec.clone())).collect(),
            budget: self.budget()?,
            placement: self.policy(Kind::Placement, flags.placement)?,
            acquisition: self.policy(Kind::Acquisition, flags.acquisition)?,
        })
    }

    /// A policy from the command line outranks the file's, and keeps the file's settings only if it
    /// is the same plugin.
    pub fn policy(&self, kind: Kind, flag: Option<Flag>) -> Result<PolicyChoice> {
        let Project { config, source, .. } = self.project;
        let (table, config::Policy { plugin, settings }, default) = match kind {
            Kind::Acquisition => ("acquisition", &config.acquisition, DEFAULT_ACQUISITION),
            _ => ("placement", &config.placement, DEFAULT_PLACEMENT),
        };
        let name = plugin.as_deref().unwrap_or(default);
        let chosen = match &flag {
            Some((chosen, extra)) => {
                let inherited = settings.clone().into_iter().filter(|_| is_same(chosen, name));
                self.checked(chosen, kind, inherited.chain(extra.clone()).collect())?
            }
            None if plugin.is_none() && settings.is_empty() => PluginRef::builtin(name),
            None => (self.checked(name, kind, settings.clone()))
                .map_err(|error| source.error(&[table, "plugin"], error))?,
        };
        Ok(PolicyChoice { plugin: chosen, insist: flag.is_some() })
    }
}

/// A plugin's name and settings, from the command line.
pub type Flag<'a> = (&'a str, Map<String, Value>);

#[derive(Default)]
pub struct Flags<'a> {
    pub placement: Option<Flag<'a>>,
    pub acquisition: Option<Flag<'a>>,
}

impl<'a> Flags<'a> {
    /// Takes a policy, and gives its settings.
    pub fn choose(&mut self, name: &'a str, kind: Kind) -> Result<&mut Map<String, Value>> {
        let seat = match kind {
            Kind::Placement => &mut self.placement,
            Kind::Acquisition => &mut self.acquisition,
            Kind::Launcher | Kind::Cloud => {
                bail!("{name} is a {kind}, and a policy is needed here")
            }
        };
        ensure!(seat.is_none(), "give only one {kind}");
        Ok(&mut seat.insert((name, Map::new())).1)
    }
}

pub fn is_same(one: &str, other: &str) -> bool {
    one == other || builtin(one).is_some_and(|bytes| builtin(other) == Some(bytes))
}
