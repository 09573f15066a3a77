//! Queues drafts as jobs: takes the snapshot, orders the drafts and resolves their dependencies.

use std::{collections::HashMap, path::Path, process::ExitCode};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use schedhost_core::{DataSource, Dependency, JobSpec, Submission};
use schedhost_runtime::protocol::{Configuration, JobStatus, Projects, Scope, Selection};
use schedhost_spec::draft::Draft;

use super::{approval::approve, watch::JobWatcher};
use crate::{
    args::View,
    git,
    output::terminal::{self, warn},
    project::Project,
    session::Session,
};

/// Snapshots the project, queues the drafts and follows their jobs as `view` says.
pub async fn submit(
    project: &Project,
    configuration: &Configuration,
    drafts: Vec<Draft>,
    view: &View,
    may_ask: bool,
) -> Result<ExitCode> {
    let (watcher, session, jobs) = queue(project, configuration, drafts, view, may_ask).await?;
    watcher.follow_own(session, jobs).await
}

/// Records the project and the data sets as they are now, so that no job reads a later state.
pub fn record_files<'a>(
    project: &Project,
    specs: impl Iterator<Item = &'a mut JobSpec>,
) -> Result<()> {
    let specs = specs.filter(|spec| spec.has_files()).collect_vec();
    if specs.is_empty() {
        return Ok(());
    }
    let blob_store = project.state.blob_store()?;
    let (snapshot, warnings) = blob_store.capture(&project.folder, &project.rules())?;
    warnings.into_iter().for_each(warn);
    let revision = git::revision(&project.folder);
    let snapshot_bytes = snapshot.bytes();
    let mut data_versions = HashMap::new();
    for spec in specs {
        let mut scripts = spec.roles.iter().filter_map(|role| script_of(&role.command));
        if let Some(script) = scripts
            .find(|path| snapshot.file(path).is_none() && project.folder.join(path).is_file())
        {
            bail!(
                "job {} runs {}, which is not among the files that are sent; \
                 `--dry-run` names the rule",
                spec.entry_name(),
                script.display()
            );
        }
        spec.snapshot = snapshot.id().to_owned();
        spec.revision.clone_from(&revision);
        spec.upload_bytes += snapshot_bytes;
        for (path, source) in &spec.data {
            let DataSource::Path(source) = source else { continue };
            if !data_versions.contains_key(source) {
                let listing = schedhost_snapshot::list(source)?;
                project.refuse_secrets_in_data(path, source, &listing)?;
                data_versions.insert(source.clone(), blob_store.put_listing(&listing)?);
            }
            spec.data_versions.insert(path.clone(), data_versions[source].clone());
        }
    }
    Ok(())
}

/// Snapshots the project and queues the drafts. This is the first half of [`submit`].
pub async fn queue<'a>(
    project: &Project,
    configuration: &Configuration,
    mut drafts: Vec<Draft>,
    view: &'a View,
    may_ask: bool,
) -> Result<(JobWatcher<'a>, Session, Vec<JobStatus>)> {
    record_files(project, drafts.iter_mut().flat_map(|draft| &mut draft.specs))?;
    let mut session = JobWatcher::session(project, view).await?;
    let queue = async {
        session.configure(configuration).await?;
        approve(&mut session, configuration, &mut drafts, may_ask).await?;
        let submissions = with_dependencies(project, drafts, &mut session).await?;
        if may_ask && terminal::is_interactive() {
            session.connect_machines(false).await?;
        }
        let watcher = JobWatcher::begin(view)?;
        let ids = session.request(async |client| client.submit(submissions.clone()).await).await?;
        let jobs = session.statuses(ids).await?;
        session.offer_environment(&jobs);
        Ok((watcher, jobs))
    };
    match queue.await {
        Ok((watcher, jobs)) => Ok((watcher, session, jobs)),
        Err(error) => session.close().await.and(Err(error)),
    }
}

/// Returns the Python file that a command runs, if it plainly runs one.
pub fn script_of(argv: &[String]) -> Option<&Path> {
    let words = argv.iter().take_while(|word| *word != "-c").take(4);
    words
        .map(Path::new)
        .find(|word| word.is_relative() && word.extension().is_some_and(|e| e == "py"))
}

/// Turns drafts into submissions. A name in `after` means a job of this run if there is one, and
/// otherwise an earlier job of this project.
async fn with_dependencies(
    project: &Project,
    drafts: Vec<Draft>,
    session: &mut Session,
) -> Result<Vec<Submission>> {
    let mut submissions = Vec::new();
    let mut earlier = Vec::new();
    for Draft { name, specs, max_parallel, after: names } in drafts {
        let mut after = Vec::new();
        for other in names {
            if let Some(index) = earlier.iter().position(|name| *name == other) {
                after.push(Dependency::Earlier(index));
                continue;
            }
            let selection = Selection {
                names: vec![other.clone()],
                tags: Vec::new(),
                scope: Scope::Current,
                projects: Projects::Only(project.folder.clone()),
            };
            let jobs = session.request(async |client| client.jobs(selection.clone()).await).await;
            let jobs = jobs.with_context(|| {
                format!("job {name} comes after {other}, which is not part of this run")
            })?;
            after.extend(jobs.iter().map(|status| Dependency::Job(status.job.id)));
        }
        earlier.push(name);
        submissions.push(Submission { specs, max_parallel, after });
    }
    Ok(submissions)
}
