//! The plugins that ship inside the binary. They pass through the same sandbox as any other.

pub const DEFAULT_PLACEMENT: &str = "policies/fifo.wasm";
pub const DEFAULT_ACQUISITION: &str = "policies/cheapest.wasm";
/// The launcher that makes the first plan of every job.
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

/// Returns the bytes of a built-in plugin. `name` is its path (`policies/fifo.wasm`), from which
/// the folder, the extension or both may be omitted.
pub fn builtin(name: &str) -> Option<&'static [u8]> {
    let name = name.strip_suffix(".wasm").unwrap_or(name);
    let is_named =
        |path: &str| path.strip_suffix(".wasm") == Some(name) || short_name(path) == name;
    BUILTINS.iter().find(|(path, _)| is_named(path)).map(|(_, bytes)| *bytes)
}

pub(crate) fn is_builtin(bytes: &[u8]) -> bool {
    BUILTINS.iter().any(|(_, embedded)| *embedded == bytes)
}

/// Returns the shortest name of each built-in plugin. If two have the same file name, as the two
/// called `tgs` do, the first gets the short name and the second keeps its folder.
pub fn builtin_names() -> impl Iterator<Item = &'static str> {
    BUILTINS.iter().enumerate().map(|(index, (path, _))| {
        let is_taken =
            BUILTINS[..index].iter().any(|(other, _)| short_name(other) == short_name(path));
        if is_taken { path.trim_end_matches(".wasm") } else { short_name(path) }
    })
}

fn short_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path).trim_end_matches(".wasm")
}
