//! One instance of a plugin, and the limits around each call into it.

use wasmtime::{Store, Trap, component::InstancePre};

use crate::{
    Error, Limits, Problem,
    call_state::TimedOut,
    context::{Context, MemoryExhausted},
    engine::TICK,
    limits::MAX_ANSWER_BYTES,
    text::sanitize,
    world::Bindings,
};

pub(crate) struct Guest<World> {
    plugin_name: String,
    limits: Limits,
    store: Store<Context>,
    world: World,
}

impl<World: Bindings> Guest<World> {
    pub fn instantiate(
        plugin_name: &str,
        linked: &InstancePre<Context>,
        wit_version: &str,
        limits: Limits,
        context: Context,
    ) -> Result<Self, Error> {
        let mut store = Store::new(linked.engine(), context);
        store.limiter(|context| context);
        store.set_hostcall_fuel(MAX_ANSWER_BYTES);
        let instance = call_with_limits(limits, &mut store, |store| linked.instantiate(store))
            .map_err(|problem| Error::new(plugin_name, problem))?;
        let world = World::bind(&mut store, &instance)
            .map_err(|error| Error::new(plugin_name, Problem::incompatible(wit_version, &error)))?;
        Ok(Self { plugin_name: plugin_name.to_owned(), limits, store, world })
    }

    /// Calls the plugin within its limits. After an error, the instance must not be used again.
    pub fn call<T>(
        &mut self,
        call: impl FnOnce(&World, &mut Store<Context>) -> wasmtime::Result<T>,
    ) -> Result<T, Error> {
        call_with_limits(self.limits, &mut self.store, |store| call(&self.world, store))
            .map_err(|problem| self.error(problem))
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn error(&self, problem: Problem) -> Error {
        Error::new(&self.plugin_name, problem)
    }
}

fn call_with_limits<T>(
    limits: Limits,
    store: &mut Store<Context>,
    call: impl FnOnce(&mut Store<Context>) -> wasmtime::Result<T>,
) -> Result<T, Problem> {
    store.set_epoch_deadline(limits.call_time.div_duration_f64(TICK) as u64 + 1);
    let outcome = call(store);
    let error_line = store.data_mut().plugin_log.end_call();
    outcome.map_err(|error| {
        let cause = error.root_cause().to_string();
        if error.downcast_ref::<Trap>() == Some(&Trap::Interrupt) {
            Problem::Timeout(limits.call_time)
        } else if let Some(TimedOut(limit)) = error.downcast_ref() {
            Problem::Timeout(*limit)
        } else if error.is::<MemoryExhausted>() {
            Problem::OutOfMemory(limits.memory_bytes)
        } else if cause.contains("fuel allocated for hostcalls") {
            // The error is matched by its text, because wasmtime does not export its type.
            Problem::AnswerTooLarge
        } else {
            let error_line = error_line.filter(|_| error.is::<Trap>());
            Problem::Trap(error_line.unwrap_or_else(|| sanitize(&cause)))
        }
    })
}
