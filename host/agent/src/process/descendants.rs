//! Finds all the processes that a member has started, even those that have detached.
//!
//! A supervisor is a subreaper, so orphans stay below it. Processes can also come in through a
//! launcher, or lose their supervisor. So each carries the member's mark twice: in the environment,
//! and in a resource limit that Linux ignores, which survives `env -i`.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::CStr,
    fs, process,
};

use memchr::memmem;
use schedhost_protocol::process::Member;

use super::{
    record::{self, Claim},
    table::{self, Process},
};
use crate::files::basic;

pub const MARK_VARIABLE: &str = "SCHEDHOST_MARK";
pub const SUPERVISOR_NAME: &CStr = c"schedhost-super";
pub const TIME_LIMIT_NAME: &CStr = c"schedhost-limit";
/// This file in a member's folder says that its processes' claims do not account for everything.
const SEARCH_REQUIRED: &str = "search";
/// As a limit in KiB, a mark exceeds any memory.
const MARKS: std::ops::Range<u64> = 1 << 51..1 << 52;

/// A member's running processes at one moment.
#[derive(Default)]
pub struct Descendants {
    processes: BTreeMap<i32, Process>,
    /// Whether a supervisor is between claiming a folder and starting its process.
    pub is_starting: bool,
}

impl Descendants {
    pub fn is_empty(&self) -> bool {
        self.processes.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Process> {
        self.processes.values()
    }

    /// Returns the processes whose parents are not the member's.
    pub fn roots(&self) -> impl Iterator<Item = &Process> {
        self.iter().filter(|process| !self.processes.contains_key(&process.parent))
    }

    pub fn children(&self, parent: &Process) -> impl Iterator<Item = &Process> + use<'_> {
        let parent = parent.pid;
        self.iter().filter(move |process| process.parent == parent)
    }

    pub fn without_groups(&self, groups: &BTreeSet<i32>) -> Self {
        let mut processes = self.processes.clone();
        processes.retain(|_, process| !groups.contains(&process.group));
        Self { processes, ..*self }
    }
}

pub fn find(member: &Member) -> Descendants {
    // Without `/proc` the claims are all there is. With it, they cover a limit that cannot be set.
    let (supervisors, groups) = claimed(member);
    let all = table::all();
    let is_named = |process: &Process, name: &CStr| process.name.as_bytes() == name.to_bytes();
    let is_supervisor =
        |it: &Process| is_named(it, SUPERVISOR_NAME) || supervisors.contains(&it.pid);
    let mut children = BTreeMap::<i32, Vec<&Process>>::new();
    all.iter().for_each(|process| children.entry(process.parent).or_default().push(process));

    let variable = format!("{MARK_VARIABLE}={}", member.mark);
    let is_marked = |process: &&Process| match mark_of(process) {
        Some(mark) => mark == member.mark,
        None if supervisors.contains(&process.pid) || groups.contains(&process.group) => true,
        None => {
            let environment = fs::read(process.file("environ")).unwrap_or_default();
            memmem::find(&environment, variable.as_bytes()).is_some()
        }
    };
    // What enforces the time limit, and the hooks that it runs, are not the member's.
    let mut seen = BTreeSet::new();
    let is_enforcer =
        |it: &&Process| is_named(it, TIME_LIMIT_NAME) || it.pid == process::id() as i32;
    let mut pending: Vec<_> = all.iter().filter(is_enforcer).collect();
    while let Some(process) = pending.pop() {
        if seen.insert(process.pid) && !is_supervisor(process) {
            let below = children.get(&process.pid).into_iter().flatten();
            pending.extend(below.filter(|child| !is_supervisor(child)));
        }
    }

    let mut found = Descendants::default();
    let mut pending: Vec<_> = all.iter().filter(is_marked).collect();
    while let Some(process) = pending.pop() {
        // A supervisor may have gone on to another member while the table was being read.
        let is_foreign = mark_of(process).is_some_and(|mark| mark != member.mark);
        if is_foreign || !seen.insert(process.pid) {
            continue;
        }
        let below = children.get(&process.pid);
        pending.extend(below.into_iter().flatten());
        if is_supervisor(process) {
            found.is_starting |= below.is_none() && !process.has_exited;
        } else if !process.has_exited && process.may_be_signalled() {
            found.processes.insert(process.pid, process.clone());
        }
    }
    found
}

/// A member's processes for the purpose of measuring them, so those that have exited are included.
#[derive(Default)]
pub struct Tree<'a> {
    pub supervisors: Vec<&'a Process>,
    pub processes: Vec<&'a Process>,
}

/// Finds the trees of many members in one table. Unlike [`find`], it reads no environments.
pub struct Trees<'a> {
    all: &'a [Process],
    children: BTreeMap<i32, Vec<&'a Process>>,
}

impl<'a> Trees<'a> {
    pub fn new(all: &'a [Process]) -> Self {
        let mut children = BTreeMap::<i32, Vec<&Process>>::new();
        all.iter().for_each(|process| children.entry(process.parent).or_default().push(process));
        Self { all, children }
    }

    pub fn of(&self, member: &Member) -> Tree<'a> {
        let (supervisors, _) = claimed(member);
        let is_root =
            |it: &&Process| mark_of(it) == Some(member.mark) || supervisors.contains(&it.pid);
        let mut pending: Vec<_> = self.all.iter().filter(is_root).collect();
        let mut seen = BTreeSet::new();
        let mut tree = Tree::default();
        while let Some(process) = pending.pop() {
            let is_foreign = mark_of(process).is_some_and(|mark| mark != member.mark);
            if is_foreign || !seen.insert(process.pid) {
                continue;
            }
            pending.extend(self.children.get(&process.pid).into_iter().flatten());
            let is_named = process.name.as_bytes() == SUPERVISOR_NAME.to_bytes();
            if is_named || supervisors.contains(&process.pid) {
                tree.supervisors.push(process);
            } else {
                tree.processes.push(process);
            }
        }
        tree
    }
}

/// Returns whether the claims show that nothing is left, which spares a short job the search.
pub fn are_known_to_be_gone(member: &Member, process_count: usize) -> bool {
    let is_empty = |index: usize| {
        Claim::read(&member.folder.join(index.to_string())).is_some_and(|claim| claim.is_empty)
    };
    process_count > 0
        && (0..process_count).all(is_empty)
        && !member.folder.join(SEARCH_REQUIRED).exists()
}

/// Records that the member has a process that is not among its planned ones.
pub fn require_search(member: &Member) {
    basic::touch(&member.folder.join(SEARCH_REQUIRED)).ok();
}

/// Marks this process and its future children. That fails only under a hard limit.
pub fn set_own_mark(mark: Option<u64>) {
    #[cfg(target_os = "linux")]
    {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        let maximum = getrlimit(Resource::Rss).maximum;
        let current = mark.map(|mark| mark << 10).or(maximum);
        setrlimit(Resource::Rss, Rlimit { current, maximum }).ok();
    }
    #[cfg(not(target_os = "linux"))]
    let _ = mark;
}

fn mark_of(process: &Process) -> Option<u64> {
    Some(process.resident_limit >> 10).filter(|mark| MARKS.contains(mark))
}

/// Returns the pids of the supervisors that still work for the member. Where processes cannot be
/// marked, it also returns the groups of their processes.
fn claimed(member: &Member) -> (BTreeSet<i32>, BTreeSet<i32>) {
    let mut folders = basic::children(&member.folder);
    if !table::HAS_PROC {
        // The tries of a set-up step are in the caches that the member uses.
        let uses = basic::read_text(&member.folder.join("uses"));
        folders.extend(uses.lines().flat_map(|cache| record::process_folders(cache.as_ref())));
    }
    let mut supervisors = BTreeSet::new();
    let mut groups = BTreeSet::new();
    for folder in folders {
        let is_working = |claim: &Claim| claim.mark == member.mark && !claim.is_empty;
        let Some(claim) = Claim::read(&folder).filter(is_working) else { continue };
        let Some(supervisor) = claim.supervisor() else { continue };
        if !table::HAS_PROC {
            supervisors.insert(supervisor.pid);
            groups.extend([supervisor.pid].into_iter().chain(record::started_pid(&folder)));
        } else if supervisor.name.as_bytes() == SUPERVISOR_NAME.to_bytes() {
            supervisors.insert(supervisor.pid);
        }
    }
    (supervisors, groups)
}
