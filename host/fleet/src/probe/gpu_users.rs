//! Decides which processes and claims on a GPU make it unavailable to our jobs.
//!
//! Memory alone cannot tell a desktop's helper from a training job, because a job that has only
//! just opened CUDA holds as little as a helper does.

use std::collections::BTreeMap;

use schedhost_core::Device;
use schedhost_protocol::{gpu_claims::ForeignClaim, machine::GpuProcess};
use tokio::sync::watch;

use crate::{IgnoredGpuProcesses, error::sanitize, facts::Facts};

const MAX_CLAIMS: usize = 256;
/// These programs never train. The MPS server stays when its clients have gone, and the clients are
/// listed by themselves.
const HELPERS: [&str; 33] = [
    "anydesk",
    "brave",
    "chrome",
    "chromium",
    "code",
    "cursor",
    "dcvagent",
    "discord",
    "electron",
    "firefox",
    "gnome-control-center",
    "gnome-remote-desktop-daemon",
    "gnome-shell",
    "kwin_wayland",
    "kwin_x11",
    "msedge",
    "nautilus",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nxcodec.bin",
    "nxnode.bin",
    "parsecd",
    "plasmashell",
    "rustdesk",
    "slack",
    "snapd-desktop-integration",
    "steamwebhelper",
    "sunshine",
    "teamviewer_desktop",
    "xdg-desktop-portal-gnome",
    "xorg",
    "xwayland",
    "zoom",
];
/// A process that holds this much is not a helper, whatever it is called.
const LARGEST_HELPER_MIB: u64 = 4096;
/// Any other installed program is taken for a helper while it holds less than this.
const SMALL_MIB: u64 = 1024;
const SYSTEM_FOLDERS: [&str; 4] = ["/usr/", "/opt/", "/snap/", "/app/"];
/// These run other people's programs. A version may follow the name, as in `python3.12`.
const INTERPRETERS: [&str; 10] =
    ["python", "ipython", "pypy", "julia", "java", "r", "rscript", "matlab", "luajit", "dotnet"];

/// Keeps the agent's latest lists of who uses a machine's GPUs.
#[derive(Default)]
pub(crate) struct GpuUsers(watch::Sender<Lists>);

#[derive(Default)]
pub(crate) struct Lists {
    processes: Vec<GpuProcess>,
    claims: Vec<ForeignClaim>,
}

impl GpuUsers {
    pub fn update(&self, processes: Vec<GpuProcess>) {
        self.0.send_modify(|lists| lists.processes = processes);
    }

    pub fn update_claims(&self, mut claims: Vec<ForeignClaim>) {
        claims.truncate(MAX_CLAIMS);
        self.0.send_modify(|lists| lists.claims = claims);
    }

    pub fn subscribe(&self) -> watch::Receiver<Lists> {
        self.0.subscribe()
    }

    /// Gives `report` a description of a user of each device that is in use. The lists cannot
    /// change meanwhile, so an older report never follows a newer one.
    pub fn report(
        &self,
        facts: &Facts,
        ignored: &IgnoredGpuProcesses,
        report: impl FnOnce(BTreeMap<u32, String>),
    ) {
        let lists = self.0.borrow();
        let user = |listed: &GpuProcess| {
            let process = Some(Process::new(listed)).filter(|it| !it.is_ignored(ignored))?;
            Some((*facts.uuids.get(&listed.uuid)?, process.describe()))
        };
        let owner = |device: &Device| {
            let gpu = facts.gpu(device.index);
            let claim = lists.claims.iter().find(|claim| claim.gpu.is_same(&gpu))?;
            Some((device.index, describe_claim(claim)))
        };
        let mut users: BTreeMap<_, _> = lists.processes.iter().filter_map(user).collect();
        if *ignored != IgnoredGpuProcesses::All {
            users.extend(facts.capacity.devices.iter().filter_map(owner));
        }
        report(users);
    }
}

pub(crate) fn describe_claim(ForeignClaim { job, user, .. }: &ForeignClaim) -> String {
    format!("job {job} of another project (user {})", sanitize(user.as_bytes()))
}

/// A [`GpuProcess`] whose texts are safe to print.
struct Process {
    pid: u32,
    user: String,
    memory_mib: Option<u64>,
    command: String,
}

impl Process {
    fn new(GpuProcess { pid, user, memory_mib, command, .. }: &GpuProcess) -> Self {
        let [user, command] = [user, command].map(|text| sanitize(text.as_bytes()));
        Self { pid: *pid, user, memory_mib: *memory_mib, command }
    }

    /// Returns the program's file name in lower case.
    fn name(&self) -> String {
        self.command.split_whitespace().next().map(file_name).unwrap_or_default()
    }

    /// Returns whether any word of the command names an interpreter. Each word counts, since the
    /// program's path may contain spaces.
    fn is_interpreter(&self) -> bool {
        self.command.split_whitespace().map(file_name).any(|name| {
            let unversioned = name.split(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
            INTERPRETERS.contains(&unversioned) || name.starts_with("python")
        })
    }

    fn is_helper(&self) -> bool {
        let is_known = HELPERS.contains(&self.name().as_str());
        let is_large = self.memory_mib.is_some_and(|mib| mib >= LARGEST_HELPER_MIB);
        let is_installed = SYSTEM_FOLDERS.iter().any(|folder| self.command.starts_with(folder));
        let is_small = self.memory_mib.is_some_and(|mib| mib < SMALL_MIB);
        !self.is_interpreter() && ((is_known && !is_large) || (is_installed && is_small))
    }

    fn is_ignored(&self, ignored: &IgnoredGpuProcesses) -> bool {
        match ignored {
            IgnoredGpuProcesses::Helpers => self.is_helper(),
            IgnoredGpuProcesses::All => true,
            IgnoredGpuProcesses::Below(limit) => match self.memory_mib {
                Some(mib) if !HELPERS.contains(&self.name().as_str()) => mib < *limit,
                _ => self.is_helper(),
            },
            IgnoredGpuProcesses::Named(names) => {
                self.is_helper() || names.iter().any(|name| name.to_lowercase() == self.name())
            }
        }
    }

    fn describe(&self) -> String {
        let mut text = format!("process {}", self.pid);
        if !self.user.is_empty() {
            text += &format!(" of {}", self.user);
        }
        // nvidia-smi puts what it cannot find out in brackets.
        let name = Some(self.name()).filter(|name| !name.is_empty() && !name.starts_with('['));
        let memory = self.memory_mib.map(|mib| format!("{mib} MiB"));
        let details: Vec<_> = name.into_iter().chain(memory).collect();
        if !details.is_empty() {
            text += &format!(" ({})", details.join(", "));
        }
        text
    }
}

fn file_name(path: &str) -> String {
    path.rsplit('/').next().unwrap_or_default().to_lowercase()
}
