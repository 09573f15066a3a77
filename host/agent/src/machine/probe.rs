//! Sets up a scheduler's folders, and describes the machine.

use std::{
    fs::{self, DirBuilder, Permissions},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{self, Path, PathBuf},
    thread,
};

use rustix::process::{getegid, geteuid};
use schedhost_protocol::{
    Failure,
    machine::{MachineFacts, Probe},
};

use crate::{
    environment::base::{self, Environment},
    failure::{Context, Result},
    files::{basic::create_folder, pattern},
    mode,
};

pub fn probe(Probe { workdir, owner_id }: &Probe) -> Result<MachineFacts> {
    let workdir = choose_workdir(workdir, owner_id)?;
    let root = workdir.join("work").join(owner_id);
    make_private(&root)?;
    for name in ["members", "ended", "mirrors", "belfry"] {
        create_folder(&root.join(name))?;
    }
    #[cfg(target_os = "linux")]
    spread_subfolders(&root.join("members")).ok();
    let cache_name = set_up_cache(&workdir, &root)?;
    let environment = Environment::of_machine();
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    Ok(MachineFacts {
        workdir: workdir.to_string_lossy().into(),
        cache_name,
        wake_fifo: root.join("belfry/bell").to_string_lossy().into(),
        agent: mode::own_path().to_string_lossy().into(),
        user_id: geteuid().as_raw(),
        group_id: getegid().as_raw(),
        cpus: cpu_count(),
        memory_mib: memory_bytes() >> 20,
        ssh_connection: environment.text("SSH_CONNECTION"),
        visible_devices: environment.text("CUDA_VISIBLE_DEVICES"),
        interfaces: interfaces.map(|it| (it.name.clone(), it.ip())).collect(),
    })
}

/// Tells ext4 that the subfolders are unrelated, as `chattr +T` does. Otherwise it keeps them in one
/// block group, and each new file may have to search past all that earlier jobs have just deleted.
#[cfg(target_os = "linux")]
fn spread_subfolders(folder: &Path) -> std::io::Result<()> {
    use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};
    let folder = fs::File::open(folder)?;
    Ok(ioctl_setflags(&folder, ioctl_getflags(&folder)? | IFlags::TOPDIR)?)
}

pub fn bound_ports() -> Vec<u16> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    let local_port = |line: &str| {
        let address = line.split_whitespace().nth(1)?;
        u16::from_str_radix(address.rsplit(':').next()?, 16).ok()
    };
    let lines = tables.iter().flatten().flat_map(|table| table.lines());
    let mut ports: Vec<_> = lines.filter_map(local_port).collect();
    ports.sort_unstable();
    ports.dedup();
    ports
}

/// Returns the workdir. It may be shared, and whoever comes second gets a folder within it.
fn choose_workdir(configured: &str, owner_id: &str) -> Result<PathBuf> {
    let workdir = path::absolute(base::expand_home(configured)).cannot("find", configured)?;
    let workdir: PathBuf = workdir.components().collect();
    create_folder(&workdir)?;
    if workdir == base::home().join(".schedhost") {
        make_private(&workdir)?;
    }
    for name in ["work", "cache"] {
        create_private(&workdir.join(name)).ok();
    }
    let own = workdir.join(format!("user-{}", geteuid().as_raw()));
    let has_root = |workdir: &Path| workdir.join("work").join(owner_id).is_dir();
    let is_first = is_ours(&workdir.join("work")) || has_root(&workdir);
    if (is_first && !has_root(&own)) || make_private(&own).is_err() {
        return Ok(workdir);
    }
    // The agent's folder is known to be ours, even on a share that shows another owner for it.
    let owner = |path: &Path| fs::symlink_metadata(path).map(|found| found.uid()).ok();
    if !is_ours(&own) && owner(&own) != owner(mode::own_path()) {
        return Err(Failure::new(format!(
            "{} belongs to another user; remove it, or set another `workdir`",
            own.display()
        )));
    }
    Ok(own)
}

/// Creates the machine's cache, and returns its name.
fn set_up_cache(workdir: &Path, root: &Path) -> Result<String> {
    let mut name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let caches = workdir.join("cache");
    // On a share that shows no file as ours, another owner means nothing.
    if is_ours(root) && caches.join(&name).exists() && !is_ours(&caches.join(&name)) {
        name += &format!("-{}", geteuid().as_raw());
    }
    make_private(&caches.join(&name))?;
    // Release 0.1.0 left these open, also for the other machines that share this workdir.
    make_private(&workdir.join("trash")).ok();
    for used in pattern::expand(&caches, "*/kit-*/used") {
        used.ancestors().nth(2).map_or(Ok(()), make_private)?;
    }
    Ok(name)
}

fn create_private(folder: &Path) -> Result {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).cannot("create", folder)
}

/// Closes a top folder to other users. The umask of jobs and the modes within stay as they are.
fn make_private(folder: &Path) -> Result {
    create_private(folder)?;
    let mode = fs::metadata(folder).cannot("inspect", folder)?.mode();
    if is_ours(folder) && mode & 0o77 != 0 {
        // Some file systems have no modes.
        fs::set_permissions(folder, Permissions::from_mode(mode & 0o7700)).ok();
    }
    Ok(())
}

fn is_ours(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.uid() == geteuid().as_raw())
}

fn cpu_count() -> u32 {
    #[cfg(target_os = "linux")]
    if let Ok(cpus) = rustix::thread::sched_getaffinity(None) {
        return cpus.count();
    }
    thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

#[cfg(target_os = "linux")]
fn memory_bytes() -> u64 {
    // A container may show its own limit in this file, and not in the system call.
    let table = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let total = table.lines().find_map(|line| line.strip_prefix("MemTotal:"));
    total.and_then(|text| text.split_whitespace().next()?.parse::<u64>().ok()).unwrap_or(0) << 10
}

#[cfg(not(target_os = "linux"))]
fn memory_bytes() -> u64 {
    let read = |name| {
        let output = std::process::Command::new("/usr/sbin/sysctl").args(["-n", name]).output();
        String::from_utf8_lossy(&output.ok()?.stdout).trim().parse().ok()
    };
    read("hw.memsize").or_else(|| read("hw.physmem")).unwrap_or(0)
}
