//! Decides which of the processes on a GPU make it unavailable to our jobs.
//!
//! Memory alone cannot tell a desktop's helper from a training job, because a job that has only
//! just opened CUDA holds as little as a helper does.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU32, Ordering},
};

use crate::{IgnoredGpuProcesses, error::sanitize, link::Connection, session::Lane};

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

/// Looks for other people's processes on a machine's GPUs.
#[derive(Default)]
pub(crate) struct GpuUserCheck {
    /// Counts the members that have been stopped.
    stops: AtomicU32,
}

impl GpuUserCheck {
    pub fn record_member_stop(&self) {
        self.stops.fetch_add(1, Ordering::SeqCst);
    }

    /// Describes a process on each device that is in use. Returns `None` if the machine has no
    /// GPUs, or if the answer cannot be trusted.
    pub async fn run(
        &self,
        Connection { session, facts }: &Connection,
        ignored: &IgnoredGpuProcesses,
    ) -> Option<BTreeMap<u32, String>> {
        if facts.uuids.is_empty() {
            return None;
        }
        let stops_before = self.stops.load(Ordering::SeqCst);
        let output = session.run(Lane::Quick, include_str!("../../sh/gpu-users.sh")).await.ok()?;
        // A member that was stopped during the check would look like somebody else's process.
        let is_current = stops_before == self.stops.load(Ordering::SeqCst);
        is_current.then(|| parse(&output, &facts.uuids, ignored))
    }
}

struct Process<'a> {
    uuid: &'a str,
    pid: &'a str,
    /// The user's name, which is unknown for a process in another container.
    user: &'a str,
    /// The GPU memory, which is unknown under WSL and wherever the driver does not manage it.
    memory_mib: Option<u64>,
    /// This is the program's path, which some programs follow with arguments or replace by a title.
    command: &'a str,
}

impl<'a> Process<'a> {
    /// Parses `kim, GPU-1a2b, 4242, 312, /usr/bin/python3`.
    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.splitn(5, ',').map(str::trim);
        Some(Self {
            user: fields.next()?,
            uuid: fields.next()?,
            pid: fields.next()?,
            memory_mib: fields.next().and_then(|memory| memory.parse().ok()),
            command: fields.next().unwrap_or_default(),
        })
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

/// Describes a process on each device that is in use, from the output of `gpu-users.sh`.
fn parse(
    output: &[u8],
    uuids: &BTreeMap<String, u32>,
    ignored: &IgnoredGpuProcesses,
) -> BTreeMap<u32, String> {
    let user = |line: &[u8]| {
        let line = sanitize(line);
        let process = Process::parse(&line).filter(|process| !process.is_ignored(ignored))?;
        Some((*uuids.get(process.uuid)?, process.describe()))
    };
    output.split(|&byte| byte == b'\n').filter_map(user).collect()
}
