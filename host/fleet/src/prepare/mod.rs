//! Prepares a member: its files, packages, data and setup.
//!
//! A machine caches a mirror of the project, environments, data sets and the results of `setup`.
//! No job runs in any of those. Each member gets its own copy of them all, so nothing that it can
//! reach changes under it, and nothing that it writes reaches another job.
//!
//! The key of each cache must cover every input. docs/reference/caches.md lists what each key
//! covers, so a change that adds a cache or an input must also update that page.

mod build;
mod context;
mod data;
mod data_check;
mod data_set;
mod environment;
mod inputs;
mod job_environment;
mod key;
mod member_copy;
mod mirror;
mod references;
mod send_inputs;
mod step;
mod strict;
mod template;

use std::path::Path;

use context::Context;
pub use context::Preparation;
pub(crate) use data_check::check_data;
pub use inputs::{InputFile, Inputs};
use job_environment::JobEnvironments;
use schedhost_core::{JobSpec, Mount, WorkspaceInfo};
use schedhost_protocol::member::DescribeFolder;
use template::Template;

use crate::{
    Error, Packages,
    error::blocking,
    member::{MemberFolder, Spawner},
};

const PORTS_PER_MEMBER: usize = 2;

/// Fills the member's folder with the project, its packages and its data.
pub(crate) async fn with_project(
    spawner: Spawner<'_>,
    request: &Preparation<'_>,
) -> Result<WorkspaceInfo, Error> {
    let member = spawner.member;
    let blob_store = request.blob_store.clone();
    let spec = request.spec.clone();
    let activate = member.machine().spec().activate;
    let (snapshot, packages) = blocking(move || {
        let snapshot = blob_store.load(&spec.snapshot)?;
        let read = |path: &Path| Ok(blob_store.read(&snapshot, path)?);
        let packages = Packages::choose(&spec.environment, activate.as_deref(), &read)?;
        Ok((snapshot, packages))
    })
    .await?;
    let facts = member.facts();
    let mirror = format!("{}/mirrors/{}", facts.root, key::mirror_key(request.spec));
    let context = Context { member, spawner, request, snapshot: &snapshot, mirror: &mirror };
    let template = member_copy::fill_folder(context, &packages).await?;
    if !template.is_build {
        mirror::start_spare_copy(context).await;
    }

    // Every job has the default launcher, `plain`, and only further ones open ports.
    let ports = if request.spec.launchers.len() > 1 {
        member.machine().allocate_ports(PORTS_PER_MEMBER).await?
    } else {
        Vec::new()
    };
    let environments = JobEnvironments::new(member, request, &packages);
    let process_variables = Spawner::PROCESS_VARIABLES.map(Into::into);
    Ok(WorkspaceInfo {
        restored: false,
        folder: member.project(),
        enter: vec!["sh".into(), format!("{}/enter", member.path())],
        address: facts.address.clone(),
        interface: facts.interface.clone(),
        ports,
        device_ids: environments.device_ids(),
        mounts: mounts(member, &environments, &template),
        variables: environments.variables().into_keys().chain(process_variables).collect(),
        user: facts.user.clone(),
    })
}

/// Prepares a member that only talks to an external scheduler, and does not need the project. It
/// gets an empty folder, and whatever environment `activate` provides.
pub(crate) async fn bare(
    member: &MemberFolder,
    request: &Preparation<'_>,
) -> Result<WorkspaceInfo, Error> {
    let activate = member.machine().spec().activate;
    let packages = Packages::choose(&request.spec.environment, activate.as_deref(), &|_| Ok(None))?;
    // The job's variables are for its image, and a PATH among them would hide the external
    // scheduler's commands.
    let spec = JobSpec { env: Default::default(), ..request.spec.clone() };
    let request = &Preparation { spec: &spec, variables: request.variables.clone(), ..*request };
    let environment = JobEnvironments::new(member, request, &packages).of(member.path());
    member.link().call(DescribeFolder { folder: member.path().into(), environment }).await?;
    let folder = member.project();
    Ok(WorkspaceInfo { folder, user: member.facts().user.clone(), ..WorkspaceInfo::default() })
}

/// Returns a container's mounts. Each keeps its own path, so no link or variable has to change.
fn mounts(
    member: &MemberFolder,
    environments: &JobEnvironments,
    template: &Template,
) -> Vec<Mount> {
    let mount = |path: String, writable| Mount { source: path.clone(), target: path, writable };
    let mut mounts = vec![
        mount(member.path().to_owned(), true),
        mount(environments.module_folder(), false),
        mount(member.facts().wake_folder(), false),
        mount(member.facts().agent.clone(), false),
    ];
    let external = template.data.iter().filter_map(|data| data.external_path());
    mounts.extend(external.map(|path| mount(path.to_owned(), true)));
    mounts
}
