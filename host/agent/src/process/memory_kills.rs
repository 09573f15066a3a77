//! Notices when the kernel kills a process for lack of memory.
//!
//! Without root, the kernel tells only how many such kills there have been. Other jobs may share the
//! counter, so only a kill shortly before a process's end is connected with it.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::LazyLock,
    time::{Duration, Instant},
};

use crate::files::basic::read_text;

/// A kill is recent for one to two of these periods. torchrun can take one to end after a worker.
const PERIOD: Duration = Duration::from_secs(30);

static MACHINE_COUNTER: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/vmstat").ok());
static CGROUP_COUNTER: LazyLock<Option<File>> = LazyLock::new(open_cgroup_counter);

pub struct MemoryKills {
    counter: Option<&'static File>,
    /// The last two readings, the older one first.
    counts: [Option<u64>; 2],
    next_reading: Instant,
}

impl MemoryKills {
    /// Begins to count. A container has a cgroup of its own, so only the machine's counter sees it.
    pub fn from_now(is_in_container: bool) -> Self {
        let of_cgroup = if is_in_container { None } else { CGROUP_COUNTER.as_ref() };
        let counter = of_cgroup.or_else(|| MACHINE_COUNTER.as_ref());
        let count = counter.and_then(read_count);
        Self { counter, counts: [count; 2], next_reading: Instant::now() + PERIOD }
    }

    /// Returns when [`forget_old`](Self::forget_old) should next be called.
    pub fn next_reading(&self) -> Instant {
        self.next_reading
    }

    pub fn forget_old(&mut self, now: Instant) {
        if now >= self.next_reading {
            self.counts = [self.counts[1], self.counter.and_then(read_count)];
            self.next_reading = now + PERIOD;
        }
    }

    pub fn has_recent(&self) -> bool {
        let counts = self.counts[0].zip(self.counter.and_then(read_count));
        counts.is_some_and(|(earlier, present)| present > earlier)
    }
}

/// Opens the counter of the nearest cgroup that has one, from this process's own upwards.
fn open_cgroup_counter() -> Option<File> {
    let memberships = read_text("/proc/self/cgroup".as_ref());
    let mut candidates = memberships.lines().flat_map(counter_paths);
    candidates.find_map(|path| File::open(path).ok().filter(|file| read_count(file).is_some()))
}

/// Lists the possible counters for a line such as `4:memory:/a/b`, or `0::/a/b` in version 2.
fn counter_paths(membership: &str) -> Vec<PathBuf> {
    let mut fields = membership.splitn(3, ':').skip(1);
    let (mount, name) = match fields.next() {
        Some("") => ("/sys/fs/cgroup", "memory.events"),
        Some("memory") => ("/sys/fs/cgroup/memory", "memory.oom_control"),
        _ => return Vec::new(),
    };
    let cgroup = Path::new(fields.next().unwrap_or_default().trim_start_matches('/'));
    cgroup.ancestors().map(|folder| Path::new(mount).join(folder).join(name)).collect()
}

/// The file stays open, so this usually costs one system call. The kernel returns whole lines.
fn read_count(counter: &File) -> Option<u64> {
    let mut buffer = [0; 8 << 10];
    let mut offset = 0;
    loop {
        let length = counter.read_at(&mut buffer, offset).ok().filter(|&length| length > 0)?;
        let text = str::from_utf8(&buffer[..length]).ok()?;
        if let Some(count) = text.lines().find_map(|line| line.strip_prefix("oom_kill ")) {
            return count.parse().ok();
        }
        offset += length as u64;
    }
}
