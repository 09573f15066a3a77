//! Decides which of a member's processes get the stop signal, and when.
//!
//! A program that handles the signal, such as a trainer that saves, must get it alone. Its children
//! would die of it, as a `DataLoader`'s workers do, and a shell or a launcher above it would die too
//! or pass the signal on to them. So those get the signal only once the program has ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::ExitStatus,
    time::{Duration, Instant},
};

use schedhost_protocol::process::Signal;
use serde::{Deserialize, Serialize};

use super::{
    descendants::Descendants,
    table::{self, Process, ProcessId},
};
use crate::{environment::invocation::exit_code, files::basic::read_text};

const SHELLS: [&str; 7] = ["sh", "ash", "bash", "dash", "ksh", "zsh", "busybox"];
/// These programs and Python modules only start others and wait for them.
const LAUNCHERS: [&str; 21] = [
    "accelerate",
    "accelerate.commands.launch",
    "deepspeed",
    "deepspeed.launcher.launch",
    "horovodrun",
    "hydra_pmi_proxy",
    "make",
    "mpiexec",
    "mpiexec.hydra",
    "mpirun",
    "orted",
    "orterun",
    "pixi",
    "prted",
    "prterun",
    "time",
    "torch.distributed.launch",
    "torch.distributed.run",
    "torchrun",
    "uv",
    "xargs",
];
/// PyTorch's name for a `DataLoader`'s worker, which handles TERM only to die of it.
const DATA_WORKER: &str = "pt_data_worker";
/// A process that was spared for a program's sake gets this long to end by itself afterwards.
const TIME_TO_FOLLOW: Duration = Duration::from_secs(2);
/// A tree is followed only this deep, which keeps a runaway job from exhausting the stack.
const MAX_DEPTH: usize = 64;
const KILLED_CODE: i32 = 137;

/// What has been done so far. It is stored, so that another agent can go on from it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    signal: Option<Signal>,
    signalled: BTreeSet<ProcessId>,
    /// The process groups that a launcher's command has signalled.
    exempt_groups: BTreeSet<i32>,
    /// A shell would go on with its script when its program ends, and would drop the exit code. So
    /// it is suspended, which leaves the program a zombie whose code can be read.
    suspended: BTreeSet<ProcessId>,
    /// The programs of the suspended shells, and the exit codes of those that have ended.
    programs: BTreeSet<ProcessId>,
    codes: Vec<i32>,
}

pub struct Signaller {
    signal: Signal,
    progress: Progress,
    /// The processes that were spared for a program's sake, and when that was last needed.
    spared: BTreeMap<ProcessId, Instant>,
}

impl Signaller {
    pub fn new(signal: Signal) -> Self {
        Self { signal, progress: Progress::default(), spared: BTreeMap::new() }
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// A stop that has begun with another signal goes on with that one.
    pub fn continue_from(&mut self, progress: Progress) {
        self.signal = progress.signal.unwrap_or(self.signal);
        self.progress = progress;
    }

    pub fn has_begun(&self) -> bool {
        self.progress.signal.is_some()
    }

    pub fn begin(&mut self, exempt_groups: BTreeSet<i32>) {
        self.progress.signal = Some(self.signal);
        self.progress.exempt_groups = exempt_groups;
    }

    /// Signals the processes whose turn has come. `record_codes` is given the exit codes of the
    /// suspended shells' programs before any of those shells goes on.
    pub fn advance(&mut self, found: &Descendants, record_codes: impl Fn(&[i32])) {
        let found = found.without_groups(&self.progress.exempt_groups);
        let tree = Tree { found: &found, signal: self.signal };
        let spared = found.iter().filter(|process| self.spared.contains_key(&process.id()));
        for process in found.roots().chain(spared).collect::<Vec<_>>() {
            self.visit(&tree, process, 0);
        }

        let is_suspended = |process: &Process| self.progress.suspended.contains(&process.id());
        let finished: Vec<_> =
            found.iter().filter(|it| tree.all_below(it, &is_suspended, 0)).collect();
        if finished.is_empty() {
            return;
        }
        self.collect_codes();
        record_codes(&self.progress.codes);
        for shell in finished {
            self.progress.suspended.remove(&shell.id());
            self.send(shell);
        }
    }

    fn visit(&mut self, tree: &Tree, process: &Process, depth: usize) {
        if self.progress.signalled.contains(&process.id()) {
            return;
        }
        let children = tree.found.children(process).filter(|_| depth < MAX_DEPTH);
        let is_suspended = self.progress.suspended.contains(&process.id());
        if is_suspended || (is_plain_shell(process) && tree.wraps_handler(process, 0)) {
            if !is_suspended {
                self.suspend(tree, process);
            }
            children.for_each(|child| self.visit(tree, child, depth + 1));
        } else if tree.wraps_handler(process, 0) {
            // A launcher keeps running, because its ranks may need it while they save.
            self.spared.insert(process.id(), Instant::now());
            let needed = children.filter(|child| tree.leads_to_handler(child, 0));
            needed.for_each(|child| self.visit(tree, child, depth + 1));
        } else if !tree.is_handler(process) && reads_pipe(process) && tree.has_handler() {
            // A program would get EPIPE from a `tee` that has gone.
            self.spared.insert(process.id(), Instant::now());
        } else if self.spared.get(&process.id()).is_none_or(|at| at.elapsed() > TIME_TO_FOLLOW) {
            self.send(process);
            // A shell runs its trap only once its foreground command has ended.
            if is_shell(process) {
                children.for_each(|child| self.visit(tree, child, depth + 1));
            }
        }
    }

    fn suspend(&mut self, tree: &Tree, shell: &Process) {
        shell.signal(Signal::Stop);
        self.progress.suspended.insert(shell.id());
        let children = tree.found.children(shell).filter(|child| !is_plain_shell(child));
        let programs = children.filter(|child| tree.leads_to_handler(child, 0));
        self.progress.programs.extend(programs.map(Process::id));
    }

    fn send(&mut self, process: &Process) {
        process.signal(self.signal);
        // A process that somebody has suspended must run to handle the signal.
        process.signal(Signal::Cont);
        self.progress.signalled.insert(process.id());
    }

    fn collect_codes(&mut self) {
        let Progress { programs, codes, .. } = &mut self.progress;
        programs.retain(|id| {
            match table::inspect(id.pid).filter(|found| found.id() == *id) {
                Some(found) if !found.has_exited => return true,
                Some(zombie) => codes.push(exit_code(ExitStatus::from_raw(zombie.exit_status))),
                None => codes.push(KILLED_CODE),
            }
            false
        });
    }
}

/// Returns the programs that handle the signal, and are not below another one that does.
pub fn topmost_handlers(found: &Descendants, signal: Signal) -> Vec<&Process> {
    let tree = Tree { found, signal };
    let mut level: Vec<_> = found.roots().collect();
    let mut handlers = Vec::new();
    for _ in 0..MAX_DEPTH {
        handlers.extend(level.extract_if(.., |process| tree.is_handler(process)));
        level = level.into_iter().flat_map(|process| found.children(process)).collect();
    }
    handlers
}

/// Classifies a member's processes for one signal.
struct Tree<'a> {
    found: &'a Descendants,
    signal: Signal,
}

impl Tree<'_> {
    /// Returns whether this is a program that may use the grace period.
    fn is_handler(&self, process: &Process) -> bool {
        process.catches(self.signal)
            && process.name != DATA_WORKER
            && !is_plain_shell(process)
            && !is_launcher(process)
    }

    fn has_handler(&self) -> bool {
        self.found.iter().any(|process| self.is_handler(process))
    }

    fn leads_to_handler(&self, process: &Process, depth: usize) -> bool {
        self.is_handler(process) || self.wraps_handler(process, depth)
    }

    /// Returns whether the process only waits for a handler below it. That is also assumed of a
    /// Python that starts further Pythons, but not of a trainer that starts a logging service.
    fn wraps_handler(&self, process: &Process, depth: usize) -> bool {
        if depth > MAX_DEPTH || self.is_handler(process) {
            return false;
        }
        let children = self.found.children(process);
        let mut candidates = children.filter(|child| self.leads_to_handler(child, depth + 1));
        candidates.any(|child| {
            is_shell(process)
                || is_launcher(process)
                || is_shell(child)
                || is_launcher(child)
                || executable(child) == executable(process)
        })
    }

    /// Returns whether `condition` holds for a process and for everything below it.
    fn all_below(
        &self,
        process: &Process,
        condition: &impl Fn(&Process) -> bool,
        depth: usize,
    ) -> bool {
        depth <= MAX_DEPTH
            && condition(process)
            && self.found.children(process).all(|child| self.all_below(child, condition, depth + 1))
    }
}

fn executable(process: &Process) -> PathBuf {
    fs::read_link(process.file("exe")).unwrap_or_default()
}

fn is_shell(process: &Process) -> bool {
    let executable = executable(process);
    let name = executable.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    // All of BusyBox's programs are one file, and only some of them are shells.
    let is_other_applet =
        || !arguments(process).first().is_some_and(|it| SHELLS.contains(&file_name(it)));
    SHELLS.contains(&name) && !(name == "busybox" && is_other_applet())
}

/// Returns whether this is a shell with no trap for TERM. Shells catch INT even without a trap.
fn is_plain_shell(process: &Process) -> bool {
    !process.catches(Signal::Term) && is_shell(process)
}

/// Looks at the program's name, or at the script or module that a Python runs.
fn is_launcher(process: &Process) -> bool {
    let arguments = arguments(process);
    let mut names = arguments.iter().filter(|word| !word.starts_with('-')).map(|it| file_name(it));
    let program = names.next();
    let name =
        if program.is_some_and(|it| it.starts_with("python")) { names.next() } else { program };
    name.is_some_and(|name| LAUNCHERS.contains(&name))
}

fn arguments(process: &Process) -> Vec<String> {
    read_text(&process.file("cmdline")).split('\0').take(8).map(String::from).collect()
}

fn file_name(path: &str) -> &str {
    Path::new(path).file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn reads_pipe(process: &Process) -> bool {
    let stdin = fs::read_link(process.file("fd/0")).unwrap_or_default();
    stdin.as_os_str().as_encoded_bytes().starts_with(b"pipe:")
}
