//! One instance of a plugin, and the limits around each call into it.

use serde_json::{Map, Value};
use wasmtime::{
    ResourceLimiter, Store, Trap,
    component::{HasSelf, Instance, Linker},
};

use crate::{
    Error, Kind, Plugin, Problem,
    bindings::{self, log},
    cloud::{Overdue, Visit},
    loader::TICK,
};

const MAX_ANSWER_BYTES: usize = 64 << 20;
const MAX_TABLE_ELEMENTS: usize = 1 << 20;
const MAX_LOG_LINES: usize = 100;
const MAX_TEXT_CHARS: usize = 2000;

pub(crate) struct Guest<World> {
    pub plugin: Plugin,
    store: Store<Context>,
    world: World,
}

/// The generated bindings of one kind of plugin.
pub(crate) trait Bindings: Sized {
    const KIND: Kind;

    fn bind(store: &mut Store<Context>, instance: &Instance) -> wasmtime::Result<Self>;

    fn configure(
        &self,
        store: &mut Store<Context>,
        settings: &str,
    ) -> wasmtime::Result<Result<(), String>>;
}

macro_rules! bindings {
    ($kind:ident: $world:ty) => {
        impl Bindings for $world {
            const KIND: Kind = Kind::$kind;

            fn bind(store: &mut Store<Context>, instance: &Instance) -> wasmtime::Result<Self> {
                Self::new(store, instance)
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

impl<World: Bindings> Guest<World> {
    pub fn start(plugin: &Plugin, settings: &Map<String, Value>) -> Result<Self, Error> {
        if plugin.kind() != World::KIND {
            return Err(
                plugin.error(Problem::WrongKind { found: plugin.kind(), wanted: World::KIND })
            );
        }
        let incompatible = |error| plugin.error(Problem::Incompatible(format!("{error:#}")));
        let engine = plugin.component.engine();
        let mut linker = Linker::new(engine);
        log::add_to_linker::<_, HasSelf<_>>(&mut linker, |context| context)
            .map_err(incompatible)?;
        if World::KIND == Kind::Cloud {
            Visit::link(&mut linker).map_err(incompatible)?;
        }
        let linked = linker.instantiate_pre(&plugin.component).map_err(incompatible)?;

        let context = Context {
            name: plugin.name.clone(),
            memory_left: plugin.limits.memory_bytes,
            log_lines: 0,
            last_error: None,
            visit: None,
        };
        let mut store = Store::new(engine, context);
        store.limiter(|context| context);
        store.set_hostcall_fuel(MAX_ANSWER_BYTES);
        let instance = limited(plugin, &mut store, |store| linked.instantiate(store))?;
        let world = World::bind(&mut store, &instance).map_err(incompatible)?;

        let mut guest = Self { plugin: plugin.clone(), store, world };
        let accepted =
            guest.call(|world, store| world.configure(store, &bindings::json(settings)))?;
        accepted.map_err(|why| plugin.error(Problem::Settings(tame(&why))))?;
        Ok(guest)
    }

    /// After an error the instance is of no more use.
    pub fn call<T>(
        &mut self,
        call: impl FnOnce(&World, &mut Store<Context>) -> wasmtime::Result<T>,
    ) -> Result<T, Error> {
        limited(&self.plugin, &mut self.store, |store| call(&self.world, store))
    }
}

fn limited<T>(
    plugin: &Plugin,
    store: &mut Store<Context>,
    call: impl FnOnce(&mut Store<Context>) -> wasmtime::Result<T>,
) -> Result<T, Error> {
    store.set_epoch_deadline(plugin.limits.call_time.div_duration_f64(TICK) as u64 + 1);
    store.data_mut().log_lines = 0;
    store.data_mut().last_error = None;
    call(store).map_err(|error| {
        plugin.error(if error.downcast_ref::<Trap>() == Some(&Trap::Interrupt) {
            Problem::Timeout(plugin.limits.call_time)
        } else if let Some(Overdue(limit)) = error.downcast_ref() {
            Problem::Timeout(*limit)
        } else if error.is::<MemoryExhausted>() {
            Problem::OutOfMemory(plugin.limits.memory_bytes)
        } else {
            let last_error = store.data_mut().last_error.take();
            Problem::Trap(last_error.unwrap_or_else(|| error.root_cause().to_string()))
        })
    })
}

/// A plugin's text, made fit for one line of a terminal.
pub(crate) fn tame(text: &str) -> String {
    schedhost_core::one_line(text, MAX_TEXT_CHARS)
}

pub(crate) struct Context {
    name: String,
    /// Shared by all of the instance's memories.
    memory_left: usize,
    log_lines: usize,
    /// The SDK logs a panic's message just before the trap.
    last_error: Option<String>,
    /// A cloud adapter's way to the outside, during the calls that have one.
    pub visit: Option<Visit>,
}

impl log::Host for Context {
    fn log(&mut self, level: log::Level, message: String) {
        self.log_lines += 1;
        if self.log_lines > MAX_LOG_LINES {
            return;
        }
        let (plugin, message) = (self.name.as_str(), tame(&message));
        match level {
            log::Level::Debug => tracing::debug!(plugin, "{message}"),
            log::Level::Info => tracing::info!(plugin, "{message}"),
            log::Level::Warn => tracing::warn!(plugin, "{message}"),
            log::Level::Error => {
                tracing::error!(plugin, "{message}");
                self.last_error = Some(message);
            }
        }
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
