//! Loads a plugin: checks its bytes, compiles them and links the imports.

use std::{
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::Duration,
};

use wasmtime::{
    Cache, CacheConfig, Config, Engine,
    component::{Component, InstancePre},
};

use crate::{
    Error, PluginKind, Problem,
    builtin::is_builtin,
    compiler::Compiler,
    guest::{Context, sanitize},
    interfaces,
    plugin_log::LogRateLimit,
};

pub const MAX_PLUGIN_BYTES: u64 = 128 << 20;
/// The interval at which a running plugin's deadline is checked.
pub(crate) const TICK: Duration = Duration::from_millis(100);

/// The time and memory that one plugin instance may use.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub compile_time: Duration,
    pub call_time: Duration,
    pub memory_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            compile_time: Duration::from_mins(10),
            call_time: Duration::from_secs(5),
            memory_bytes: 512 << 20,
        }
    }
}

#[derive(Clone)]
pub struct Sandbox {
    engine: Engine,
    limits: Limits,
    cache: Option<PathBuf>,
    compiler: Option<Compiler>,
}

/// Compiled code, from which any number of instances can be made.
#[derive(Clone)]
pub struct Plugin {
    pub(crate) name: String,
    pub(crate) linked: InstancePre<Context>,
    pub(crate) limits: Limits,
    pub(crate) log_rate_limit: LogRateLimit,
    pub(crate) seed: u32,
    kind: PluginKind,
    wit_version: String,
}

impl Sandbox {
    /// Creates a sandbox that caches compiled code under `cache`, if that folder is writable. The
    /// cached code is trusted like any native code, so the folder must be the user's own.
    pub fn new(cache: Option<&Path>, limits: Limits) -> Result<Self, String> {
        let engine = engine(cache)?;
        let weak = engine.weak();
        thread::spawn(move || {
            while let Some(engine) = weak.upgrade() {
                engine.increment_epoch();
                // The thread must not keep the engine alive while it sleeps.
                drop(engine);
                thread::sleep(TICK);
            }
        });
        Ok(Self { engine, limits, cache: cache.map(Path::to_owned), compiler: None })
    }

    /// Makes the sandbox compile in a child process, whose CPU time and memory can be limited.
    /// `program` must call [`crate::compiler_main`] when it is given [`crate::COMPILER_ARGUMENT`].
    #[must_use]
    pub fn with_compiler(self, program: PathBuf) -> Self {
        Self { compiler: Some(Compiler { program }), ..self }
    }

    /// Compiles and links a plugin. Errors and log lines refer to the plugin by `name`.
    pub fn load(&self, name: &str, bytes: &[u8]) -> Result<Plugin, Error> {
        let error = |problem| Error { plugin: name.to_owned(), problem };
        let component = match bytes {
            _ if bytes.len() as u64 > MAX_PLUGIN_BYTES => Err(Problem::TooLarge),
            [0, b'a', b's', b'm', 1, 0, 0, 0, ..] => Err(Problem::CoreModule),
            [0, b'a', b's', b'm', ..] => self.compile(bytes),
            _ => Err(Problem::NotWasm),
        };
        let component = component.map_err(error)?;
        let (kind, wit_version) = interfaces::identify(&component).map_err(error)?;
        let linked = interfaces::link(&component, kind, &wit_version).map_err(error)?;
        Ok(Plugin {
            name: name.to_owned(),
            linked,
            limits: self.limits,
            log_rate_limit: LogRateLimit::default(),
            seed: 0,
            kind,
            wit_version,
        })
    }

    /// Compiles a component. Compilation cannot be interrupted, so after a timeout its thread is
    /// left running.
    fn compile(&self, bytes: &[u8]) -> Result<Component, Problem> {
        // The built-ins are known to be small, and a child process for each would slow down every
        // command.
        if let Some(compiler) = self.compiler.as_ref().filter(|_| !is_builtin(bytes)) {
            compiler.compile(bytes, self.cache.as_deref(), self.limits.compile_time)?;
        }
        let engine = self.engine.clone();
        let bytes = bytes.to_vec();
        let (sender, compiled) = mpsc::channel();
        thread::spawn(move || sender.send(Component::new(&engine, bytes)).ok());
        match compiled.recv_timeout(self.limits.compile_time) {
            Ok(outcome) => {
                outcome.map_err(|e| Problem::Invalid(sanitize(&e.root_cause().to_string())))
            }
            Err(mpsc::RecvTimeoutError::Timeout) => {
                Err(Problem::SlowToCompile(self.limits.compile_time))
            }
            Err(_) => Err(Problem::Invalid("the compiler crashed on it".into())),
        }
    }
}

/// Creates the wasmtime engine. The compiler process uses this function too, because the engine's
/// settings are part of the cache key.
pub(crate) fn engine(cache: Option<&Path>) -> Result<Engine, String> {
    let cache = cache.and_then(|folder| {
        let mut config = CacheConfig::new();
        config.with_directory(folder);
        Cache::new(config).inspect_err(|error| tracing::debug!("no plugin cache: {error}")).ok()
    });
    let mut config = Config::new();
    config.epoch_interruption(true).cranelift_nan_canonicalization(true).cache(cache);
    Engine::new(&config).map_err(|error| format!("cannot run plugins: {error}"))
}

impl Plugin {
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

    pub(crate) fn error(&self, problem: Problem) -> Error {
        Error { plugin: self.name.clone(), problem }
    }
}
