//! The errors from loading a plugin or calling it.

use std::time::Duration;

use crate::{
    PluginKind, WIT_VERSION,
    limits::{MAX_ANSWER_BYTES, MAX_PLUGIN_BYTES},
    text::sanitize,
};

/// A problem, together with the name of the plugin that has it.
#[derive(Debug, thiserror::Error)]
#[error("plugin {plugin} {problem}")]
pub struct Error {
    pub plugin: String,
    pub problem: Problem,
}

impl Error {
    pub(crate) fn new(plugin: &str, problem: Problem) -> Self {
        Self { plugin: plugin.to_owned(), problem }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("is larger than the limit of {} MiB; build it for release", MAX_PLUGIN_BYTES >> 20)]
    TooLarge,
    #[error("did not compile within {0:?}; build it for release, or make it smaller")]
    SlowToCompile(Duration),
    #[error(
        "needs more than {0:?} of CPU time to compile; build it for release, or make it smaller"
    )]
    CompileCpuTime(Duration),
    #[error(
        "needs more than {} MiB of memory to compile; build it for release, or make it smaller",
        .0 >> 20
    )]
    CompileMemory(usize),
    #[error("could not be compiled, because the compiler's process failed ({0}); try again")]
    NoCompiler(String),
    #[error("is not WebAssembly; give the .wasm file of a schedhost plugin, or a built-in's name")]
    NotWasm,
    #[error("is a core module, not a component; `schedhost plugin build` makes one")]
    CoreModule,
    #[error("is not a valid WebAssembly component ({0}); build it again")]
    Invalid(String),
    #[error("exports no schedhost interface; build it with the SDK, or against the worlds in wit/")]
    NoInterface,
    #[error("is {} {found}, and {} {wanted} is needed here", article(*.found), article(*.wanted))]
    WrongKind { found: PluginKind, wanted: PluginKind },
    #[error(
        "was built for version {0} of the plugin interfaces, and this schedhost has {WIT_VERSION}; \
         build it again with this one's SDK, or use the schedhost that it was made for"
    )]
    OtherVersion(String),
    #[error(
        "does not fit version {WIT_VERSION} of the plugin interfaces, which this schedhost has \
         (it was built for {version}: {why}); build it again with this one's SDK"
    )]
    Incompatible { version: String, why: String },
    #[error("imports {import}, which no {kind} may use")]
    Forbidden { import: String, kind: PluginKind },
    #[error("rejected its settings: {0}")]
    Settings(String),
    #[error("timed out after {0:?} without an answer")]
    Timeout(Duration),
    #[error("was stopped when it asked for more than {} MiB of memory", .0 >> 20)]
    OutOfMemory(usize),
    #[error("was stopped when it passed the host more than {} MiB at once", MAX_ANSWER_BYTES >> 20)]
    AnswerTooLarge,
    #[error("crashed: {0}")]
    Trap(String),
    #[error("refused the job: {0}")]
    Refused(String),
    #[error("gave an unusable answer: {0}")]
    InvalidReply(String),
}

impl Problem {
    pub(crate) fn incompatible(version: &str, error: &wasmtime::Error) -> Self {
        Self::Incompatible { version: sanitize(version), why: sanitize(&format!("{error:#}")) }
    }
}

fn article(kind: PluginKind) -> &'static str {
    if kind == PluginKind::Acquisition { "an" } else { "a" }
}
