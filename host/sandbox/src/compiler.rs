//! Compiles a plugin in a child process, which can be stopped if it uses too much time or memory.
//!
//! The child process writes the compiled code to the cache, and the parent loads it from there.

use std::{
    ffi::OsString,
    io::{self, Read, Write},
    num::NonZero,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{self, Command, ExitCode, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use wasmtime::component::Component;

use crate::{MAX_PLUGIN_BYTES, Problem, engine, text::sanitize};

/// The first argument that makes the `schedhost` program a compiler.
pub const COMPILER_ARGUMENT: &str = "--internal-compile-plugin";

const EXIT_INVALID: u8 = 3;
const EXIT_OUT_OF_MEMORY: u8 = 4;
/// Each thread uses memory, so the number of threads must not grow with the number of cores.
const MAX_THREADS: usize = 4;
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Returns the compiler's memory limit in bytes. A policy written in Python is 18 MB, and needs
/// less than half of its limit.
fn memory_limit(plugin_bytes: usize) -> usize {
    (512 << 20) + 24 * plugin_bytes
}

/// Returns the compiler's CPU time limit. The limit is on CPU time rather than elapsed time, so
/// that a busy machine does not reject a good plugin.
fn cpu_limit(plugin_bytes: usize) -> Duration {
    Duration::from_secs(20 + ((15 * plugin_bytes as u64) >> 20))
}

#[derive(Clone)]
pub(crate) struct Compiler {
    pub program: PathBuf,
}

impl Compiler {
    pub fn compile(
        &self,
        bytes: &[u8],
        cache: Option<&Path>,
        timeout: Duration,
    ) -> Result<(), Problem> {
        let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
        let mut child = Command::new(&self.program)
            .arg(COMPILER_ARGUMENT)
            .args(cache)
            .env("RAYON_NUM_THREADS", threads.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .map_err(|error| Problem::NoCompiler(error.to_string()))?;
        if let Some(mut stdin) = child.stdin.take() {
            // If the write fails, the compiler has exited, and its exit status says why.
            stdin.write_all(bytes).ok();
        }

        let started = Instant::now();
        while child.try_wait().is_ok_and(|status| status.is_none()) {
            if started.elapsed() >= timeout {
                child.kill().and_then(|()| child.wait()).ok();
                return Err(Problem::SlowToCompile(timeout));
            }
            thread::sleep(POLL_INTERVAL);
        }
        let output =
            child.wait_with_output().map_err(|error| Problem::NoCompiler(error.to_string()))?;
        match output.status.code().and_then(|code| u8::try_from(code).ok()) {
            Some(0) => Ok(()),
            Some(EXIT_INVALID) => {
                Err(Problem::Invalid(String::from_utf8_lossy(&output.stdout).into()))
            }
            Some(EXIT_OUT_OF_MEMORY) => Err(Problem::CompileMemory(memory_limit(bytes.len()))),
            _ if output.status.signal() == Some(Signal::XCPU.as_raw()) => {
                Err(Problem::CompileCpuTime(cpu_limit(bytes.len())))
            }
            _ => Err(Problem::NoCompiler(format!("it ended with {}", output.status))),
        }
    }
}

/// Runs the compiler process, which reads the plugin from stdin.
pub fn compiler_main(cache: Option<OsString>) -> ExitCode {
    let mut bytes = Vec::new();
    if io::stdin().take(MAX_PLUGIN_BYTES).read_to_end(&mut bytes).is_err() {
        return ExitCode::FAILURE;
    }
    limit_cpu_time(cpu_limit(bytes.len()));
    limit_memory(memory_limit(bytes.len()));
    let Ok(engine) = engine::new(cache.as_deref().map(Path::new)) else {
        return ExitCode::FAILURE;
    };
    match Component::new(&engine, bytes) {
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            print!("{}", sanitize(&error.root_cause().to_string()));
            EXIT_INVALID.into()
        }
    }
}

/// Limits this process's CPU time and turns off core dumps. Errors are ignored, because setting a
/// limit fails only if a stricter one already applies.
fn limit_cpu_time(limit: Duration) {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).ok();
    let seconds = limit.as_secs();
    setrlimit(Resource::Cpu, Rlimit { current: Some(seconds), maximum: Some(seconds + 5) }).ok();
}

/// Starts a thread that exits the process if its resident memory exceeds `limit`. The thread polls
/// because macOS does not enforce a resource limit on memory.
fn limit_memory(limit: usize) {
    thread::spawn(move || {
        while let Some(usage) = memory_stats::memory_stats() {
            if usage.physical_mem > limit {
                process::exit(EXIT_OUT_OF_MEMORY.into());
            }
            thread::sleep(POLL_INTERVAL);
        }
    });
}
