//! A loaded plugin, from which instances are started.

use serde_json::{Map, Value};
use wasmtime::component::{Component, InstancePre};

use crate::{
    Description, Error, Limits, PluginKind, Problem, bindings,
    context::Context,
    guest::Guest,
    interfaces,
    plugin_log::{LogRateLimit, PluginLog},
    text::sanitize,
    wasi::Wasi,
    world::Bindings,
};

/// Compiled code, from which any number of instances can be made.
#[derive(Clone)]
pub struct Plugin {
    name: String,
    linked: InstancePre<Context>,
    limits: Limits,
    log_rate_limit: LogRateLimit,
    seed: u32,
    kind: PluginKind,
    wit_version: String,
}

impl Plugin {
    /// Identifies a component's kind, and links the imports that this kind may use.
    pub(crate) fn link(name: &str, component: &Component, limits: Limits) -> Result<Self, Problem> {
        let (kind, wit_version) = interfaces::identify(component)?;
        Ok(Self {
            name: name.to_owned(),
            linked: interfaces::link(component, kind, &wit_version)?,
            limits,
            log_rate_limit: LogRateLimit::default(),
            seed: 0,
            kind,
            wit_version,
        })
    }

    pub fn kind(&self) -> PluginKind {
        self.kind
    }

    /// Returns the version of `wit/` that the plugin was built for.
    pub fn wit_version(&self) -> &str {
        &self.wit_version
    }

    /// Returns a copy of the plugin with different clocks and random numbers, so that a test can
    /// check whether the plugin depends on them.
    #[must_use]
    pub fn reseeded(&self, seed: u32) -> Self {
        Self { seed, ..self.clone() }
    }

    /// Returns whether the plugin is a launcher that hands jobs to an external scheduler.
    pub fn delegates(&self) -> bool {
        self.kind == PluginKind::Launcher && interfaces::exports_delegation(self.linked.component())
    }

    /// Returns the plugin's description, from a new instance that has not been configured.
    pub fn describe(&self) -> Result<Description, Error> {
        fn describe_as<World: Bindings>(plugin: &Plugin) -> Result<Description, Error> {
            plugin.instantiate::<World>()?.call(World::describe)
        }
        match self.kind() {
            PluginKind::Placement => describe_as::<bindings::placement::PlacementPlugin>(self),
            PluginKind::Acquisition => {
                describe_as::<bindings::acquisition::AcquisitionPlugin>(self)
            }
            PluginKind::Launcher if self.delegates() => {
                describe_as::<bindings::delegation::DelegationPlugin>(self)
            }
            PluginKind::Launcher => describe_as::<bindings::launcher::LauncherPlugin>(self),
            PluginKind::Cloud => describe_as::<bindings::cloud::CloudPlugin>(self),
        }
    }

    /// Makes a new instance and configures it.
    pub(crate) fn start<World: Bindings>(
        &self,
        settings: &Map<String, Value>,
    ) -> Result<Guest<World>, Error> {
        let mut guest = self.instantiate::<World>()?;
        let accepted =
            guest.call(|world, store| world.configure(store, &bindings::json(settings)))?;
        accepted.map_err(|why| self.error(Problem::Settings(sanitize(&why))))?;
        Ok(guest)
    }

    pub(crate) fn error(&self, problem: Problem) -> Error {
        Error::new(&self.name, problem)
    }

    fn instantiate<World: Bindings>(&self) -> Result<Guest<World>, Error> {
        if self.kind != World::KIND {
            return Err(self.error(Problem::WrongKind { found: self.kind, wanted: World::KIND }));
        }
        let plugin_log = PluginLog::new(self.name.clone(), self.log_rate_limit.clone());
        let context = Context::new(self.limits.memory_bytes, plugin_log, Wasi::new(self.seed));
        Guest::instantiate(&self.name, &self.linked, &self.wit_version, self.limits, context)
    }
}
