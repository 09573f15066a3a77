//! Loads a plugin: checks its bytes, compiles them and links the imports.

use std::{
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
};

use wasmtime::{Engine, component::Component};

use crate::{
    Error, Limits, MAX_PLUGIN_BYTES, Plugin, Problem, builtin::is_builtin, compiler::Compiler,
    engine, text::sanitize,
};

#[derive(Clone)]
pub struct Sandbox {
    engine: Engine,
    limits: Limits,
    cache: Option<PathBuf>,
    compiler: Option<Compiler>,
}

impl Sandbox {
    /// Creates a sandbox that caches compiled code under `cache`, if that folder is writable. The
    /// cached code is trusted like any native code, so the folder must be the user's own.
    pub fn new(cache: Option<&Path>, limits: Limits) -> Result<Self, String> {
        let engine = engine::new(cache)?;
        engine::start_ticking(&engine);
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
        let component = match bytes {
            _ if bytes.len() as u64 > MAX_PLUGIN_BYTES => Err(Problem::TooLarge),
            [0, b'a', b's', b'm', 1, 0, 0, 0, ..] => Err(Problem::CoreModule),
            [0, b'a', b's', b'm', ..] => self.compile(bytes),
            _ => Err(Problem::NotWasm),
        };
        component
            .and_then(|component| Plugin::link(name, &component, self.limits))
            .map_err(|problem| Error::new(name, problem))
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
