//! Making a member ready: its files, packages, data and set-up.
//!
//! All of that happens in a *mirror* of the project, which stays on the machine and so is updated
//! by differences. The member then gets a copy of its own, which no later job can disturb.

mod bare;
mod data;
mod mirror;
mod packages;
mod prelude;
mod setup;

use std::{collections::BTreeMap, ops::Range, path::Path, sync::atomic::Ordering};

use itertools::Itertools;
pub use packages::Packages;
use prelude::Prelude;
use schedhost_core::{JobSpec, Mount, Site};
use schedhost_snapshot::{Snapshot, Vault};

use crate::{Error, Logs, Process, Secrets, Workspace, error::blocking, quote::sh, session::Lane};

/// Below the range that Linux gives to outgoing connections.
const PORTS: Range<u32> = 20000..32000;
/// At a step of set-up, counting those that fail for others. Each leaves logs on the host.
const MAX_TRIES: usize = 100;
const PORTS_PER_MEMBER: usize = 2;
/// Those that [`Workspace::start`] gives to each process.
const OWN_VARIABLES: [&str; 2] = ["SCHEDHOST_EXCHANGE", "TGS_LOG_FILE_PATH"];

pub struct Preparation<'a> {
    pub spec: &'a JobSpec,
    pub vault: &'a Vault,
    /// The host's own variables for this member, which the job's outrank.
    pub variables: BTreeMap<String, String>,
    /// The indexes of the member's devices.
    pub devices: &'a [u32],
    pub secrets: &'a Secrets,
    /// Whether the member gets nowhere without the host, so that a watchdog may stop its machine.
    pub waits_for_host: bool,
    /// The folder on the host for the logs of set-up commands.
    pub logs: &'a Path,
    /// Told of each step that may take a while.
    pub doing: &'a (dyn Fn(String) + Sync),
}

/// One member's preparation, under way.
struct Preparer<'a> {
    workspace: &'a Workspace,
    request: &'a Preparation<'a>,
    snapshot: &'a Snapshot,
    mirror: String,
    /// The project's tree, in the mirror's template of a member's folder.
    tree: String,
}

impl Workspace {
    pub async fn prepare(&self, request: &Preparation<'_>) -> Result<Site, Error> {
        if !request.spec.has_files() {
            return self.prepare_bare(request).await;
        }
        let (vault, spec, machine) =
            (request.vault.clone(), request.spec.clone(), self.machine.spec());
        let (snapshot, packages) = blocking(move || {
            let snapshot = vault.load(&spec.snapshot)?;
            let read = |path: &Path| Ok(vault.read(&snapshot, path)?);
            let packages = Packages::choose(&spec.environment, machine.activate.as_deref(), &read)?;
            Ok((snapshot, packages))
        })
        .await?;
        // Jobs that share a mirror wait for the same things, so one's lock costs the others
        // nothing.
        let JobSpec { project, environment, setup, data, .. } = request.spec;
        let identity = format!(
            "{project:?} {environment:?} {:?} {data:?}",
            setup.as_ref().map(|s| &s.command)
        );
        let mirror = format!("{}/mirrors/{}", self.facts.root, digest([identity]));
        let tree = format!("{mirror}/template/project");
        let preparer = Preparer { workspace: self, request, snapshot: &snapshot, mirror, tree };
        let bare = Prelude { workspace: self, request, packages: &packages, environment: None };
        let is_snapshot_alone = setup.is_none() && data.is_empty();
        let needs_only_files = is_snapshot_alone && !matches!(packages, Packages::Install(_));
        if !(needs_only_files && preparer.copy_if_current(&bare).await?) {
            preparer.update_and_copy(&packages).await?;
        }
        if is_snapshot_alone {
            preparer.restock().await;
        }

        Ok(Site {
            restored: false,
            folder: self.project_folder(),
            enter: vec!["sh".into(), format!("{}/enter", self.folder)],
            address: self.facts.address.clone(),
            interface: self.facts.interface.clone(),
            // `plain` alone opens no port.
            ports: if request.spec.launchers.len() > 1 {
                self.free_ports().await?
            } else {
                Vec::new()
            },
            device_ids: bare.device_ids(),
            mounts: self.mounts(&bare).await?,
            variables: bare.variables().into_keys().chain(OWN_VARIABLES.map(Into::into)).collect(),
            user: self.facts.user.clone(),
        })
    }

    /// Each is at its own path, so that no link or variable needs translating.
    async fn mounts(&self, prelude: &Prelude<'_>) -> Result<Vec<Mount>, Error> {
        let mount = |path: String, writable| Mount { source: path.clone(), target: path, writable };
        let mut mounts = vec![
            mount(self.folder.clone(), true),
            mount(prelude.module_folder(), false),
            mount(self.facts.belfry(), false),
        ];
        for link in prelude.request.spec.data.keys() {
            // The job's set-up may have put something else there.
            let script = sh!("readlink {}/{} || :", self.project_folder(), link.display());
            let target = self.machine.run(Lane::Quick, &script).await?;
            let is_path = |target: &&str| target.starts_with('/') && target.len() <= 4096;
            let target = target.strip_suffix('\n').filter(is_path);
            mounts.extend(target.map(|target| mount(target.to_owned(), true)));
        }
        Ok(mounts)
    }

    async fn free_ports(&self) -> Result<Vec<u16>, Error> {
        let sockets =
            self.machine.run(Lane::Quick, "cat /proc/net/tcp /proc/net/tcp6 || :").await?;
        let local_port = |line: &str| {
            u32::from_str_radix(line.split_whitespace().nth(1)?.rsplit(':').next()?, 16).ok()
        };
        let taken = sockets.lines().filter_map(local_port).collect_vec();
        let next = || {
            PORTS.start
                + self.machine.port_cursor.fetch_add(1, Ordering::Relaxed) % PORTS.len() as u32
        };
        let free = PORTS.map(|_| next()).filter(|port| !taken.contains(port));
        Ok(free.take(PORTS_PER_MEMBER).map(|port| port as u16).collect())
    }
}

impl Preparer<'_> {
    async fn run(&self, lane: Lane, script: &str) -> Result<String, Error> {
        self.workspace.machine.run(lane, script).await
    }

    /// All that a job without set-up takes, once an earlier one has brought the mirror up to date.
    async fn copy_if_current(&self, prelude: &Prelude<'_>) -> Result<bool, Error> {
        let _lock = self.workspace.machine.share(&self.mirror).await;
        let check =
            sh!("holds {} {} || {{ echo stale; exit; }}; ", self.mirror, self.snapshot.id());
        Ok(self.copy(&check, prelude, &[]).await?.is_empty())
    }

    async fn update_and_copy(&self, packages: &Packages) -> Result<(), Error> {
        let Self { workspace, request, .. } = *self;
        let _lock = workspace.machine.lock(&self.mirror).await;
        self.sync().await.map_err(|error| error.during("copying the project"))?;
        let environment = self.install(packages).await?;
        let prelude = Prelude { workspace, request, packages, environment: environment.as_deref() };
        let data = self.link_data(&prelude).await?;
        self.set_up(&prelude, &data).await?;
        self.copy("", &prelude, &data).await.map(drop)
    }

    /// Gives the member its own copy of the mirror, and its scripts, after the shell text `first`.
    async fn copy(
        &self,
        first: &str,
        prelude: &Prelude<'_>,
        data: &[String],
    ) -> Result<String, Error> {
        let Workspace { folder, facts, .. } = self.workspace;
        let uses = [facts.kit.as_str()].into_iter().chain(prelude.environment);
        let uses = uses.chain(data.iter().map(String::as_str));
        let copy = sh!(
            "furnish {} {} {}; jot uses {}; jot prelude {}; jot enter {}",
            folder,
            self.mirror,
            self.snapshot.id(),
            uses.map(|folder| format!("{folder}\n")).join(""),
            prelude.script(&self.workspace.project_folder()),
            prelude.enter_script(),
        );
        let waits = if self.request.waits_for_host { "jot waits ''; " } else { "" };
        let roles = self.request.spec.given_roles().iter();
        let commands =
            roles.flat_map(|role| [&role.command].into_iter().chain(&role.resume_command));
        let scripts = commands.filter_map(|command| crate::ScriptFile::of(command));
        let scripts =
            scripts.map(|script| sh!("jot {} {}; ", script.name(), script.text())).join("");
        let script = format!("{first}{copy}; {scripts}{waits}jot ready ''");
        self.run(Lane::Slow, &script).await.map_err(|error| error.during("copying the project"))
    }

    /// Sees that `script` has succeeded once on this machine, whoever ran it; `cached` keeps count.
    ///
    /// Each try is a detached process in a numbered folder. Claiming it is the lock, so hosts
    /// that share the machine, and a host that was restarted, wait for the same try. Another's
    /// failed try is followed by one of our own.
    async fn once(&self, cached: &str, activity: &str, script: &str) -> Result<(), Error> {
        let workspace = self.workspace;
        let check = sh!("mkdir -p {}; current_try {}", workspace.folder, cached);
        let latest = self.run(Lane::Quick, &check).await.map_err(|error| error.during(activity))?;
        if latest.is_empty() {
            return Ok(());
        }
        (self.request.doing)(activity.to_owned());
        let script = format!(
            "{script}\n{}",
            sh!("status=$?; [ $status = 0 ] || exit $status; touch {}/done", cached)
        );
        let first: u32 = latest.trim().parse().unwrap_or(1);
        for number in (first..u32::MAX).take(MAX_TRIES) {
            let process =
                workspace.process_in(format!("{cached}/{number}")).masking(self.request.secrets);
            workspace.launch(&process, &script, self.request.secrets).await?;
            let is_ours = process.watch().until(|_| true).await.mark == Some(workspace.mark);
            let logs =
                Logs::at(&self.request.logs.join(format!("setup-{}", digest([&process.folder]))));
            let status = match is_ours {
                true => process.follow(&logs).await?,
                false => process.watch().until(|status| status.has_ended()).await,
            };
            if status.code == Some(0) {
                return Ok(());
            }
            // With no exit code it was the machine that failed, not the command.
            if is_ours && let Some(code) = status.code {
                process.settle(&logs, Process::LAST_WORDS).await?;
                let words = logs.last_words().map(|words| format!(": {words}")).unwrap_or_default();
                return Err(Error::new(format!("{activity} failed with code {code}{words}"))
                    .with_code(code));
            }
        }
        Err(Error::new(format!("{activity} was cut short {MAX_TRIES} times; check the machine")))
    }
}

/// A short name for a folder that stands for these parts.
fn digest(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(blake3::hash(part.as_ref()).as_bytes());
    }
    hasher.finalize().to_hex()[..16].to_owned()
}
