use std::time::Duration;

use crate::{Kind, MAX_PLUGIN_BYTES};

/// What went wrong, and with which plugin.
#[derive(Debug, thiserror::Error)]
#[error("plugin {plugin} {problem}")]
pub struct Error {
    pub plugin: String,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("is larger than the limit of {} MiB", MAX_PLUGIN_BYTES >> 20)]
    TooLarge,
    #[error("is not WebAssembly; give the .wasm file of a schedhost plugin, or a built-in's name")]
    NotWasm,
    #[error("is a core module, not a component; convert it with `wasm-tools component new`")]
    CoreModule,
    #[error("is not a valid WebAssembly component ({0}); build it again")]
    Invalid(String),
    #[error("exports no schedhost interface; build it with the SDK, or against the worlds in wit/")]
    NoInterface,
    #[error("is a {found}, and a {wanted} is needed here")]
    WrongKind { found: Kind, wanted: Kind },
    #[error("does not match this host's interfaces ({0}); build it against this version's wit/")]
    Incompatible(String),
    #[error("rejected its settings: {0}")]
    Settings(String),
    #[error("was stopped after {0:?} without an answer")]
    Timeout(Duration),
    #[error("was stopped when it asked for more than {} MiB of memory", .0 >> 20)]
    OutOfMemory(usize),
    #[error("crashed: {0}")]
    Trap(String),
    #[error("refused the job: {0}")]
    Refused(String),
    #[error("gave an unusable answer: {0}")]
    Nonsense(String),
}
