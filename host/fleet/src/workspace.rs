//! Manages one member's folder on its machine, and the processes that the member starts there.

use std::{
    collections::BTreeMap,
    env,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use schedhost_core::{
    Limits, MemberId, PlannedProcess, Signal, Timestamp, WorkspaceInfo, is_variable_name,
};
use tokio::time::{Instant, sleep};

use crate::{
    Access, Error, Machine, Mask, Process, Status, monitor,
    probe::Facts,
    quote::{command_line, exports, sh},
    session::Lane,
};

/// Secrets by name. They reach a process through its supervisor's environment, never through a file
/// or argv.
pub type Secrets = Variables;
pub type Variables = BTreeMap<String, String>;

#[derive(Clone)]
pub struct Workspace {
    pub(crate) machine: Arc<Machine>,
    pub(crate) facts: Arc<Facts>,
    /// The member's own name, which its folder gets once it has ended.
    name: String,
    pub(crate) folder: String,
    /// The number that all the member's descendants carry: see `descendants` in `sh/library.sh`.
    pub(crate) mark: u64,
    pub(crate) inherited: Option<Arc<Variables>>,
    pub(crate) limits: Limits,
}

impl Workspace {
    /// Waits for the machine, and creates nothing. `submitted` distinguishes the job from one that
    /// has the same id in a copy of the state folder.
    pub async fn open(machine: Arc<Machine>, member: MemberId, submitted: Timestamp) -> Self {
        let facts = machine.facts().await;
        let name = member_name(member, submitted);
        let hash = blake3::hash(format!("{}/{name}", machine.owner_id).as_bytes());
        let random = hash.as_bytes().first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
        // As a limit in KiB, the mark exceeds any memory, yet in bytes it fits shell arithmetic.
        let mark = 1 << 51 | random >> 13;
        Self {
            folder: format!("{}/members/{name}", facts.root),
            machine,
            facts,
            name,
            mark,
            inherited: None,
            limits: Limits::default(),
        }
    }

    /// Uses the folder that is named after `first`, the first member in its slot. All members of a
    /// slot then have the same path, so absolute paths in a checkpoint stay valid.
    pub fn in_slot_of(self, first: MemberId, submitted: Timestamp) -> Self {
        let folder = format!("{}/members/{}", self.root(), member_name(first, submitted));
        Self { folder, ..self }
    }

    /// Takes the slot's folder for this member, once `predecessors` have ended. They are the
    /// earlier members of the slot on this machine.
    pub async fn take_over(&self, predecessors: &[Self]) -> Result<(), Error> {
        for predecessor in predecessors {
            predecessor.discard().await?;
        }
        if self.folder.ends_with(&self.name) {
            return Ok(());
        }
        // The folder appears together with its `owner` file, so that nobody mistakes it for the
        // folder of the slot's first member.
        let script = sh!(
            r#"folder={0}; new=${{folder%/*}}/.{1}-new; owner={2}
            [ -d "$folder" ] || {{ mkdir -p "$new"; jot "$new/owner" "$owner"; mv "$new" "$folder"; }}
            grep -qsxF {1} "$folder/owner" || fail "an earlier attempt still has the folder $folder""#,
            self.folder,
            self.name,
            format!("{}\n", self.name)
        );
        self.machine.run(Lane::Quick, &script).await.map(drop)
    }

    /// A rented machine has one user and one state folder. Its members get a root that is the same
    /// on every rental, so that their paths also survive the move to a replacement.
    fn root(&self) -> String {
        match self.machine.spec().access {
            Access::Rented(_) => format!("{}/work/rented", self.facts.workdir),
            _ => self.facts.root.clone(),
        }
    }

    /// Returns shell text that creates the parent of the member's folder.
    pub(crate) fn create_root(&self) -> String {
        let members = self.folder.rsplit_once('/').map_or("", |(members, _)| members);
        sh!("[ -d {0} ] || mkdir -p {0}\n", members)
    }

    /// Uses the folder that the member was given when it was prepared.
    pub fn at(self, workspace_info: &WorkspaceInfo) -> Self {
        match workspace_info.folder.strip_suffix("/project") {
            Some(folder) => Self { folder: folder.to_owned(), ..self },
            None => self,
        }
    }

    /// Makes processes on the local machine start from the environment of the command that
    /// submitted the job, if that is known, and not from the scheduler's.
    pub fn inheriting(self, submitter: Option<Arc<Variables>>) -> Self {
        Self {
            inherited: submitter.filter(|_| self.machine.spec().access == Access::Local),
            ..self
        }
    }

    pub fn limited(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Returns the path of the member's copy of the project.
    pub fn project_folder(&self) -> String {
        format!("{}/project", self.folder)
    }

    pub fn process(&self, index: usize) -> Process {
        self.process_in(format!("{}/{index}", self.folder))
    }

    /// Starts a planned process, unless it has ever been started.
    pub async fn start(
        &self,
        index: usize,
        plan: &PlannedProcess,
        secrets: &Secrets,
    ) -> Result<(), Error> {
        let process = self.process(index);
        let script = [
            sh!(
                r#"export SCHEDHOST_EXCHANGE={}/exchange
                export TGS_LOG_FILE_PATH="$SCHEDHOST_EXCHANGE/throughput"
                . {}/prelude
                "#,
                process.folder,
                self.folder
            ),
            exports(&plan.env),
            // A container gets the job's `PATH` as it is, since it does not use our environment.
            if plan.clean_up.is_some() { "schedhost_first= schedhost_aliases=\n" } else { "" }
                .to_owned(),
            format!("extend_python_path\nexec {}\n", command_line(&plan.argv)),
        ];
        self.launch(&process, &script.concat(), secrets)
            .await
            .map_err(|error| error.during("starting"))
    }

    /// Passes on a signal that is not meant to end the member.
    pub async fn notify(&self, plans: &[&PlannedProcess], signal: Signal) -> Result<(), Error> {
        let exemptions = self.relay(plans, signal).await;
        let script = exemptions + &sh!("notify {} {} {}", self.mark, self.folder, signal);
        self.machine.run(Lane::Quick, &script).await.map(drop)
    }

    /// Signals all the member's descendants, and kills those that outlast `grace`. Once none is
    /// left and the clean-up commands have run, returns the last status of each process. Nothing
    /// can be started in the workspace afterwards.
    pub async fn stop(
        &self,
        plans: &[&PlannedProcess],
        signal: Signal,
        grace: Duration,
    ) -> Result<Vec<Status>, Error> {
        // This uses `true`, since a failed redirection of `:` on a full disk would end the shell.
        let forbid_starts = sh!("true >{}/stopped || true; ", self.folder);
        if plans.iter().any(|plan| plan.signal.is_some()) {
            self.machine.run(Lane::Quick, &forbid_starts).await?;
        }
        let exemptions = self.relay(plans, signal).await;
        let mut swept = self
            .sweep_after(&(forbid_starts + &exemptions), &signal.to_string(), plans.len())
            .await?;
        swept.found_any |= !exemptions.is_empty();
        let signalled = Instant::now();
        let mut pause = Duration::from_millis(10);
        let mut is_overdue = false;
        while swept.found_any {
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(250));
            if !is_overdue && signalled.elapsed() >= grace {
                is_overdue = true;
                self.relay(plans, Signal::Kill).await;
            }
            swept =
                self.sweep_after("", if is_overdue { "KILL" } else { "0" }, plans.len()).await?;
        }
        self.clean_up(plans).await?;
        self.machine.stops.fetch_add(1, Ordering::SeqCst);
        Ok(swept.statuses)
    }

    /// Moves the member's folder among the ended ones, of which only the newest are kept.
    pub async fn discard(&self) -> Result<(), Error> {
        self.machine.retire(&self.folder, &self.name).await
    }

    /// Exempts the member's folder from all clean-up, because some of it was not downloaded.
    pub async fn keep(&self) -> Result<(), Error> {
        self.machine.run(Lane::Quick, &sh!("true >{}/keep || true", self.folder)).await.map(drop)
    }

    pub(crate) fn process_in(&self, folder: String) -> Process {
        Process {
            machine: self.machine.clone(),
            folder,
            mask: Mask::default(),
            max_log: self.limits.log_bytes,
        }
    }

    /// Runs `script` under a supervisor as part of this member, unless `process` was ever started.
    pub(crate) async fn launch(
        &self,
        process: &Process,
        script: &str,
        secrets: &Secrets,
    ) -> Result<(), Error> {
        let supervise = sh!(
            "supervise {}/supervise.sh {} {} {} {} {}/run.$$",
            self.facts.kit,
            process.folder,
            self.folder,
            self.mark,
            self.facts.wake_fifo(),
            process.folder
        );
        let prepare = sh!(
            r#"folder={}; [ ! -s "$folder/pid" ] || exit 0
            [ -d {} ] || fail 'its folder has been removed'
            [ ! -f "$environment_file" ] || sh -n "$environment_file" || fail 'correct that file, or remove it'
            [ -d "$folder/exchange" ] || mkdir -p "$folder/exchange"; jot "$folder/run.$$" {}"#,
            process.folder,
            self.folder,
            script,
        );
        let secrets = self.inheritance() + &exports(secrets);
        let script = format!(
            r#"{prepare}
            complaint=$({secrets}{supervise} 2>&1) || :
            [ -s "$folder/pid" ] || fail "cannot claim $folder (is the disk full?) $complaint""#
        );
        self.machine.run(Lane::Quick, &script).await.map(drop)
    }

    /// Returns shell text that turns a shell's environment into the inherited one. The machine's
    /// environment file overrides inherited variables, as it overrides a login's.
    pub(crate) fn inheritance(&self) -> String {
        let Some(inherited) = &self.inherited else { return String::new() };
        let own = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let unwanted = own.filter(|name| is_variable_name(name) && !inherited.contains_key(name));
        unwanted.map(|name| format!("unset {name}\n")).collect::<String>()
            + &exports(inherited.iter().filter(|(name, _)| is_variable_name(name)))
            + "load_environment\n"
    }

    /// Signals the member's descendants, and returns whether there were any.
    pub(crate) async fn sweep(&self, signal: &str) -> Result<bool, Error> {
        Ok(self.sweep_after("", signal, 0).await?.found_any)
    }

    /// Runs the shell text `first`, sweeps, and polls `count` processes, all in one request.
    async fn sweep_after(
        &self,
        first: &str,
        signal: &str,
        count: usize,
    ) -> Result<SweepResult, Error> {
        let sweep = sh!("sweep {} {} {}", self.mark, self.folder, signal);
        let poll = monitor::script((0..count).map(|index| self.process(index).folder));
        let output = self.machine.run(Lane::Quick, &format!("{first}{sweep}; {poll} || :")).await?;
        let (found, polled) = output.split_once('\n').unwrap_or_default();
        let statuses = monitor::parse(polled, count).unwrap_or_default();
        Ok(SweepResult { found_any: found != "0", statuses })
    }
}

/// Returns a name that no other member of any job has.
pub(crate) fn member_name(member: MemberId, submitted: Timestamp) -> String {
    format!("{member}-{:x}", submitted.0)
}

struct SweepResult {
    found_any: bool,
    statuses: Vec<Status>,
}
