//! Chooses the folder in which this machine's GPU claims are kept.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::environment::base::{self, Environment};

pub const FOLDER_VARIABLE: &str = "SCHEDHOST_GPU_CLAIMS_DIR";
/// This path ignores `TMPDIR`, which differs between users.
const SHARED_FOLDER: &str = "/tmp/schedhost-gpu-claims";
/// These are the device nodes of NVIDIA's driver, of WSL's and of AMD's.
const DRIVER_NODES: [&str; 3] = ["/dev/nvidiactl", "/dev/dxg", "/dev/kfd"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Location {
    pub path: PathBuf,
    /// Whether other users keep their claims there too.
    pub is_shared: bool,
}

impl Location {
    pub fn of_this_machine() -> Self {
        let chosen = Environment::of_machine().text(FOLDER_VARIABLE);
        if let Some(path) = chosen.filter(|path| !path.is_empty()) {
            return Self { path: base::expand_home(&path), is_shared: true };
        }
        if DRIVER_NODES.iter().any(|node| Path::new(node).exists()) {
            return Self { path: SHARED_FOLDER.into(), is_shared: true };
        }
        // Several machines may share the home folder.
        let host_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Self { path: base::home().join(".schedhost/gpu-claims").join(host_name), is_shared: false }
    }
}
