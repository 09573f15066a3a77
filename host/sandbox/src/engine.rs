//! Creates the wasmtime engine, and advances the clock by which calls time out.

use std::{path::Path, thread, time::Duration};

use wasmtime::{Cache, CacheConfig, Config, Engine};

/// The interval at which a running plugin's deadline is checked.
pub(crate) const TICK: Duration = Duration::from_millis(100);

/// Creates the wasmtime engine. The compiler process uses this function too, because the engine's
/// settings are part of the cache key.
pub(crate) fn new(cache: Option<&Path>) -> Result<Engine, String> {
    let cache = cache.and_then(|folder| {
        let mut config = CacheConfig::new();
        config.with_directory(folder);
        Cache::new(config).inspect_err(|error| tracing::debug!("no plugin cache: {error}")).ok()
    });
    let mut config = Config::new();
    config.epoch_interruption(true).cranelift_nan_canonicalization(true).cache(cache);
    Engine::new(&config).map_err(|error| format!("cannot run plugins: {error}"))
}

/// Starts a thread that advances the engine's epoch at every tick, until the engine is dropped.
pub(crate) fn start_ticking(engine: &Engine) {
    let weak = engine.weak();
    thread::spawn(move || {
        while let Some(engine) = weak.upgrade() {
            engine.increment_epoch();
            // The thread must not keep the engine alive while it sleeps.
            drop(engine);
            thread::sleep(TICK);
        }
    });
}
