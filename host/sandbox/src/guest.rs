//! One instance of a plugin, and the limits around each call into it.

use serde_json::{Map, Value};
use wasmtime::{ResourceLimiter, Store, Trap, component::Instance};

use crate::{
    Error, Plugin, PluginKind, Problem,
    bindings::{self, log},
    cloud::{CallState, TimedOut},
    loader::TICK,
    plugin_log::PluginLog,
    wasi::Wasi,
};

pub(crate) const MAX_ANSWER_BYTES: usize = 64 << 20;
const MAX_TABLE_ELEMENTS: usize = 1 << 20;
pub(crate) const MAX_TEXT_CHARS: usize = 2000;

/// The metadata that a plugin reports about itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    pub name: String,
    pub version: String,
    pub summary: String,
    pub settings: Vec<String>,
}

pub(crate) struct Guest<World> {
    pub plugin: Plugin,
    store: Store<Context>,
    world: World,
}

/// The generated bindings of one kind of plugin.
pub(crate) trait Bindings: Sized {
    const KIND: PluginKind;

    fn bind(store: &mut Store<Context>, instance: &Instance) -> wasmtime::Result<Self>;

    fn describe(&self, store: &mut Store<Context>) -> wasmtime::Result<Description>;

    fn configure(
        &self,
        store: &mut Store<Context>,
        settings: &str,
    ) -> wasmtime::Result<Result<(), String>>;
}

macro_rules! bindings {
    ($kind:ident: $world:ty) => {
        impl Bindings for $world {
            const KIND: PluginKind = PluginKind::$kind;

            fn bind(store: &mut Store<Context>, instance: &Instance) -> wasmtime::Result<Self> {
                Self::new(store, instance)
            }

            fn describe(&self, store: &mut Store<Context>) -> wasmtime::Result<Description> {
                let reported = self.schedhost_plugin_plugin().call_describe(store)?;
                Ok(Description {
                    name: sanitize(&reported.name),
                    version: sanitize(&reported.version),
                    summary: sanitize(&reported.summary),
                    settings: reported.settings.iter().map(|name| sanitize(name)).collect(),
                })
            }

            fn configure(
                &self,
                store: &mut Store<Context>,
                settings: &str,
            ) -> wasmtime::Result<Result<(), String>> {
                self.schedhost_plugin_plugin().call_configure(store, settings)
            }
        }
    };
}
bindings!(Placement: bindings::placement::PlacementPlugin);
bindings!(Acquisition: bindings::acquisition::AcquisitionPlugin);
bindings!(Cloud: bindings::cloud::CloudPlugin);
bindings!(Launcher: bindings::launcher::LauncherPlugin);
bindings!(Launcher: bindings::delegation::DelegationPlugin);

impl Plugin {
    /// Returns the plugin's description, from a new instance that has not been configured.
    pub fn describe(&self) -> Result<Description, Error> {
        fn describe_as<World: Bindings>(plugin: &Plugin) -> Result<Description, Error> {
            Guest::<World>::instantiate(plugin)?.call(World::describe)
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
}

impl<World: Bindings> Guest<World> {
    pub fn start(plugin: &Plugin, settings: &Map<String, Value>) -> Result<Self, Error> {
        let mut guest = Self::instantiate(plugin)?;
        let accepted =
            guest.call(|world, store| world.configure(store, &bindings::json(settings)))?;
        accepted.map_err(|why| plugin.error(Problem::Settings(sanitize(&why))))?;
        Ok(guest)
    }

    fn instantiate(plugin: &Plugin) -> Result<Self, Error> {
        if plugin.kind() != World::KIND {
            return Err(
                plugin.error(Problem::WrongKind { found: plugin.kind(), wanted: World::KIND })
            );
        }
        let context = Context {
            memory_left: plugin.limits.memory_bytes,
            plugin_log: PluginLog::new(plugin.name.clone(), plugin.log_rate_limit.clone()),
            wasi: Wasi::new(plugin.seed),
            call_state: None,
        };
        let mut store = Store::new(plugin.linked.engine(), context);
        store.limiter(|context| context);
        store.set_hostcall_fuel(MAX_ANSWER_BYTES);
        let instance =
            call_with_limits(plugin, &mut store, |store| plugin.linked.instantiate(store))?;
        let world = World::bind(&mut store, &instance)
            .map_err(|error| plugin.error(Problem::incompatible(plugin.wit_version(), &error)))?;
        Ok(Self { plugin: plugin.clone(), store, world })
    }

    /// Calls the plugin within its limits. After an error, the instance must not be used again.
    pub fn call<T>(
        &mut self,
        call: impl FnOnce(&World, &mut Store<Context>) -> wasmtime::Result<T>,
    ) -> Result<T, Error> {
        call_with_limits(&self.plugin, &mut self.store, |store| call(&self.world, store))
    }
}

fn call_with_limits<T>(
    plugin: &Plugin,
    store: &mut Store<Context>,
    call: impl FnOnce(&mut Store<Context>) -> wasmtime::Result<T>,
) -> Result<T, Error> {
    store.set_epoch_deadline(plugin.limits.call_time.div_duration_f64(TICK) as u64 + 1);
    let outcome = call(store);
    let error_line = store.data_mut().plugin_log.end_call();
    outcome.map_err(|error| {
        let cause = error.root_cause().to_string();
        plugin.error(if error.downcast_ref::<Trap>() == Some(&Trap::Interrupt) {
            Problem::Timeout(plugin.limits.call_time)
        } else if let Some(TimedOut(limit)) = error.downcast_ref() {
            Problem::Timeout(*limit)
        } else if error.is::<MemoryExhausted>() {
            Problem::OutOfMemory(plugin.limits.memory_bytes)
        } else if cause.contains("fuel allocated for hostcalls") {
            // The error is matched by its text, because wasmtime does not export its type.
            Problem::AnswerTooLarge
        } else {
            Problem::Trap(
                error_line.filter(|_| error.is::<Trap>()).unwrap_or_else(|| sanitize(&cause)),
            )
        })
    })
}

/// Returns a plugin's text as one line of limited length that is safe to print to a terminal.
pub(crate) fn sanitize(text: &str) -> String {
    schedhost_core::one_line(text, MAX_TEXT_CHARS)
}

pub(crate) struct Context {
    /// The number of bytes that the instance may still allocate, across all of its memories.
    memory_left: usize,
    pub plugin_log: PluginLog,
    pub wasi: Wasi,
    /// A cloud adapter's access to cloud I/O. It is set only during the calls that may use I/O.
    pub call_state: Option<CallState>,
}

impl log::Host for Context {
    fn log(&mut self, level: log::Level, message: String) {
        self.plugin_log.log(level, &message);
    }
}

#[derive(Debug, thiserror::Error)]
#[error("memory limit reached")]
struct MemoryExhausted;

impl ResourceLimiter for Context {
    fn memory_growing(
        &mut self,
        from: usize,
        to: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.memory_left = self.memory_left.checked_sub(to - from).ok_or(MemoryExhausted)?;
        Ok(true)
    }

    fn table_growing(&mut self, _: usize, to: usize, _: Option<usize>) -> wasmtime::Result<bool> {
        Ok(to <= MAX_TABLE_ELEMENTS)
    }

    fn instances(&self) -> usize {
        128
    }

    fn tables(&self) -> usize {
        16
    }

    fn memories(&self) -> usize {
        8
    }
}
