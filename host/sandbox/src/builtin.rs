//! The plugins that ship inside the binary. They pass through the same sandbox as any other.

pub const DEFAULT_PLACEMENT: &str = "policies/fifo.wasm";
pub const DEFAULT_ACQUISITION: &str = "policies/cheapest.wasm";
/// Makes the first plan of every job.
pub const PLAIN_LAUNCHER: &str = "launchers/plain.wasm";

macro_rules! embed {
    ($($path:literal),* $(,)?) => {
        &[$(($path, include_bytes!(concat!("../../../plugins/", $path)))),*]
    };
}

const BUILTINS: &[(&str, &[u8])] = embed![
    "policies/fifo.wasm",
    "policies/priority.wasm",
    "policies/backfill.wasm",
    "policies/srtf.wasm",
    "policies/las.wasm",
    "policies/tgs.wasm",
    "policies/cheapest.wasm",
    "policies/deadline.wasm",
    "policies/spot-train.wasm",
    "launchers/plain.wasm",
    "launchers/torch-env.wasm",
    "launchers/torchrun.wasm",
    "launchers/mpi.wasm",
    "launchers/docker.wasm",
    "launchers/tgs.wasm",
    "launchers/tf-config.wasm",
    "launchers/slurm.wasm",
    "launchers/arena.wasm",
    "clouds/vast.wasm",
    "clouds/gce.wasm",
    "clouds/compose.wasm",
];

/// A built-in, by its path (`policies/fifo.wasm`) or without the folder, the extension or both.
pub fn builtin(name: &str) -> Option<&'static [u8]> {
    let name = name.strip_suffix(".wasm").unwrap_or(name);
    let is_named = |path: &str| path.strip_suffix(".wasm") == Some(name) || short(path) == name;
    BUILTINS.iter().find(|(path, _)| is_named(path)).map(|(_, bytes)| *bytes)
}

pub(crate) fn is_builtin(bytes: &[u8]) -> bool {
    BUILTINS.iter().any(|(_, own)| *own == bytes)
}

/// The shortest name of each. Of two that share one, as the two called `tgs` do, the first has it.
pub fn builtin_names() -> impl Iterator<Item = &'static str> {
    BUILTINS.iter().enumerate().map(|(index, (path, _))| {
        let is_taken = BUILTINS[..index].iter().any(|(other, _)| short(other) == short(path));
        if is_taken { path.trim_end_matches(".wasm") } else { short(path) }
    })
}

fn short(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path).trim_end_matches(".wasm")
}
