//! Prepares a member: its files, packages, data and setup.
//!
//! A machine caches a mirror of the project, environments, data sets and the results of `setup`.
//! No job runs in any of those. Each member gets its own copy of them all, so nothing that it can
//! reach changes under it, and nothing that it writes reaches another job. docs/caches.md lists
//! what the key of each cache covers.

mod bare;
mod build;
mod data;
mod environment;
mod inputs;
mod mirror;
mod prelude;
mod references;
mod step;
mod strict;
mod template;
mod upload;

use std::{collections::BTreeMap, ops::Range, path::Path, sync::atomic::Ordering};

pub use inputs::{InputFile, Inputs};
use itertools::Itertools;
use prelude::Prelude;
use schedhost_core::{JobSpec, Level, Mount, WorkspaceInfo};
use schedhost_snapshot::{BlobStore, Snapshot};
use template::Template;

use crate::{
    Error, Packages, ScriptFile, Secrets, Workspace, error::blocking, quote::sh, session::Lane,
    written,
};

/// The ports for members, which lie below the range that Linux uses for outgoing connections.
const PORTS: Range<u32> = 20000..32000;
const PORTS_PER_MEMBER: usize = 2;
/// The variables that [`Workspace::start`] sets for each process.
const OWN_VARIABLES: [&str; 2] = ["SCHEDHOST_EXCHANGE", "TGS_LOG_FILE_PATH"];

pub struct Preparation<'a> {
    pub spec: &'a JobSpec,
    pub blob_store: &'a BlobStore,
    /// The host's own variables for this member. The job's variables override them.
    pub variables: BTreeMap<String, String>,
    /// The indexes of the member's devices.
    pub devices: &'a [u32],
    pub secrets: &'a Secrets,
    /// The outputs of the jobs that this one depends on.
    pub inputs: &'a Inputs,
    /// Whether the member cannot progress without the host, so a watchdog may stop its machine.
    pub waits_for_host: bool,
    /// The folder on the host for the logs of setup commands.
    pub logs: &'a Path,
    /// Receives warnings, and the name of each step that may take a while.
    pub note: &'a (dyn Fn(Level, String) + Sync),
}

/// What every step of one member's preparation needs.
#[derive(Clone, Copy)]
struct Preparer<'a> {
    workspace: &'a Workspace,
    request: &'a Preparation<'a>,
    snapshot: &'a Snapshot,
    mirror: &'a str,
}

impl Workspace {
    pub async fn prepare(&self, request: &Preparation<'_>) -> Result<WorkspaceInfo, Error> {
        if !request.spec.has_files() {
            return self.prepare_bare(request).await;
        }
        let blob_store = request.blob_store.clone();
        let spec = request.spec.clone();
        let activate = self.machine.spec().activate;
        let (snapshot, packages) = blocking(move || {
            let snapshot = blob_store.load(&spec.snapshot)?;
            let read = |path: &Path| Ok(blob_store.read(&snapshot, path)?);
            let packages = Packages::choose(&spec.environment, activate.as_deref(), &read)?;
            Ok((snapshot, packages))
        })
        .await?;
        // A mirror is locked while its job is set up, so only jobs with the same setup share one.
        let JobSpec { project, environment, setup, data, .. } = request.spec;
        let command = setup.as_ref().map(|setup| &setup.command);
        let identity = format!("mirror of {project:?} {environment:?} {command:?} {data:?}");
        let mirror = format!("{}/mirrors/{}", self.facts.root, digest([identity]));
        let preparer = Preparer { workspace: self, request, snapshot: &snapshot, mirror: &mirror };
        let template = preparer.fill_folder(&packages).await?;
        if !template.is_build {
            mirror::start_spare_copy(preparer).await;
        }

        let prelude = Prelude::new(self, request, &packages);
        Ok(WorkspaceInfo {
            restored: false,
            folder: self.project_folder(),
            enter: vec!["sh".into(), format!("{}/enter", self.folder)],
            address: self.facts.address.clone(),
            interface: self.facts.interface.clone(),
            // Every job has the default launcher, `plain`, and only further ones open ports.
            ports: if request.spec.launchers.len() > 1 {
                self.free_ports().await?
            } else {
                Vec::new()
            },
            device_ids: prelude.device_ids(),
            mounts: self.mounts(&prelude, &template),
            variables: prelude
                .variables()
                .into_keys()
                .chain(OWN_VARIABLES.map(Into::into))
                .collect(),
            user: self.facts.user.clone(),
        })
    }

    /// Returns a container's mounts. Each keeps its own path, so no link or variable has to change.
    fn mounts(&self, prelude: &Prelude, template: &Template) -> Vec<Mount> {
        let mount = |path: String, writable| Mount { source: path.clone(), target: path, writable };
        let mut mounts = vec![
            mount(self.folder.clone(), true),
            mount(prelude.module_folder(), false),
            mount(self.facts.wake_folder(), false),
        ];
        let external = template.data.iter().filter_map(|data| data.external_path());
        mounts.extend(external.map(|path| mount(path.to_owned(), true)));
        mounts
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

    fn announce(&self, activity: impl Into<String>) {
        (self.request.note)(Level::Info, activity.into());
    }

    /// Updates the machine's caches and copies them to the member's folder.
    async fn fill_folder(self, packages: &Packages) -> Result<Template, Error> {
        let Self { workspace, request, mirror, .. } = self;
        let mut template = Template::of_mirror(mirror);
        let needs_only_files = request.spec.setup.is_none()
            && request.spec.data.is_empty()
            && packages.recipe().is_none();
        if needs_only_files {
            // Any number of members may copy a mirror that is up to date.
            let _lock = workspace.machine.lock_shared(mirror).await;
            let check = sh!("holds {} {} || {{ echo stale; exit; }}\n", mirror, self.snapshot.id());
            if self.copy_to_member(&check, &template, packages).await? {
                return Ok(template);
            }
        }

        let _lock = workspace.machine.lock(mirror).await;
        mirror::sync(self, mirror).await.map_err(|error| error.during("copying the project"))?;
        let mut environment = None;
        if let Some(recipe) = packages.recipe() {
            environment = environment::install(self, recipe, &template).await?;
            template.environment = environment.as_ref().map(|it| it.folder.clone());
        }
        data::provide(self, packages, environment.as_ref(), &mut template).await?;
        let template = build::build(self, packages, environment.as_ref(), template).await?;
        self.copy_to_member("", &template, packages).await?;
        Ok(template)
    }

    /// Returns false if the shell text `check` found the template stale.
    async fn copy_to_member(
        self,
        check: &str,
        template: &Template,
        packages: &Packages,
    ) -> Result<bool, Error> {
        let Self { workspace, request, .. } = self;
        let mut script = check.to_owned();
        script += &workspace.create_root();
        script += &sh!("claim_member {}\n", workspace.folder);
        script += &template.copy_script(workspace, &workspace.folder, Some(self.snapshot.id()));
        script += &self.member_files(template, packages);
        // The baseline comes last, so that the inputs do not count as the job's own outputs.
        let baseline = written::baseline_script(request.spec);
        let finish = sh!("cd {}\n", workspace.folder) + &baseline + "jot ready ''";
        if request.inputs.is_empty() {
            script += &finish;
        }
        let reply = self.run(Lane::Slow, &script).await;
        let reply = reply.map_err(|error| error.during("copying the project"))?;
        if reply.is_empty() && !request.inputs.is_empty() {
            inputs::send(self, template, &workspace.folder).await?;
            self.run(Lane::Slow, &finish).await?;
        }
        Ok(reply.trim() != "stale")
    }

    /// Returns shell text that writes the member's scripts and markers.
    fn member_files(&self, template: &Template, packages: &Packages) -> String {
        let Self { workspace, request, .. } = *self;
        let prelude = Prelude::within(*self, packages, template);
        let caches = [workspace.facts.kit.as_str()].into_iter().chain(template.caches());
        let mut script = sh!(
            "cd {}; [ -z \"$begun\" ] || jot begun \"$begun\n\"; jot uses {}; jot prelude {}; jot enter {}\n",
            workspace.folder,
            caches.map(|folder| format!("{folder}\n")).join(""),
            prelude.script(&workspace.folder),
            prelude.enter_script(),
        );
        for role in request.spec.given_roles() {
            let commands = [&role.command].into_iter().chain(&role.resume_command);
            for file in commands.filter_map(|command| ScriptFile::of(command)) {
                script += &sh!("jot {} {}\n", file.name(), file.text());
            }
        }
        if request.waits_for_host {
            script += "jot waits ''\n";
        }
        script
    }
}

/// Hashes `parts` into a short name for a cache folder.
fn digest(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(blake3::hash(part.as_ref()).as_bytes());
    }
    hasher.finalize().to_hex()[..16].to_owned()
}
