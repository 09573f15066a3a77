//! Works out which outputs of earlier jobs a job starts with, and where they go.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use schedhost_core::{Job, JobId};
use schedhost_fleet::{InputFile, Inputs};
use schedhost_store::Store;
use walkdir::WalkDir;

use super::record::MemberRecord;
use crate::{StateFolder, reports::ReportSender, tasks::TaskGroup};

/// The folder of the project in which a job's outputs get a folder of their own.
const OWN_FOLDERS: &str = "inputs";
const MAX_NAME_CHARS: usize = 60;

/// A job that this one depends on, directly or through others.
struct Dependency {
    job: Job,
    /// The files that the job left on the host, keyed by their paths in its project.
    files: BTreeMap<PathBuf, PathBuf>,
}

#[derive(Clone)]
pub(super) struct InputFinder {
    store: Store,
    state: StateFolder,
    tasks: TaskGroup,
    reports: ReportSender,
}

impl InputFinder {
    pub fn new(store: Store, state: StateFolder, tasks: TaskGroup, reports: ReportSender) -> Self {
        Self { store, state, tasks, reports }
    }

    /// Returns the files that a member gets from its job's dependencies.
    pub async fn find(&self, record: &MemberRecord) -> Result<Inputs> {
        if record.job().after.is_empty() || !record.spec().has_files() {
            return Ok(Inputs::default());
        }
        let finder = self.clone();
        let record = record.clone();
        self.tasks.run_blocking(move || Ok(arrange(&finder.dependencies(record.job())?))).await?
    }

    fn dependencies(&self, job: &Job) -> Result<BTreeMap<JobId, Dependency>> {
        let mut found = BTreeMap::new();
        let mut pending = job.after.clone();
        while let Some(id) = pending.pop() {
            if found.contains_key(&id) {
                continue;
            }
            let earlier =
                self.store.job(id)?.with_context(|| format!("job {id} is not on record"))?;
            pending.extend(&earlier.after);
            let files = match results(&earlier, &self.state) {
                // The user named only the direct dependencies, and may have deleted older results.
                Err(error) if !job.after.contains(&id) => {
                    self.reports.warn(job.id, format!("{error:#}"));
                    BTreeMap::new()
                }
                files => files?,
            };
            found.insert(id, Dependency { job: earlier, files });
        }
        Ok(found)
    }
}

/// Decides where the files of these dependencies go. Each file goes to the path at which it
/// was written. If several jobs wrote a path, one that came after the others wins. Otherwise those
/// jobs get a folder each, as the jobs of a sweep always do.
fn arrange(dependencies: &BTreeMap<JobId, Dependency>) -> Inputs {
    let mut writers = BTreeMap::<&Path, Vec<JobId>>::new();
    for (id, dependency) in dependencies {
        for path in dependency.files.keys() {
            writers.entry(path).or_default().push(*id);
        }
    }
    for jobs in writers.values_mut().filter(|jobs| jobs.len() > 1) {
        let superseded = ancestors(jobs, dependencies);
        jobs.retain(|id| !superseded.contains(id));
    }

    let contested = writers.iter().filter(|(_, jobs)| jobs.len() > 1).collect_vec();
    let conflicting_jobs: BTreeSet<_> =
        contested.iter().flat_map(|(_, jobs)| jobs.iter()).collect();
    let name_counts = dependencies.values().map(|dependency| folder_name(&dependency.job)).counts();
    let mut inputs = Inputs::default();
    for (id, dependency) in dependencies {
        let mut name = folder_name(&dependency.job);
        if name_counts[&name] > 1 {
            name += &format!("-{id}");
        }
        let has_own_folder =
            conflicting_jobs.contains(id) || !dependency.job.spec.matrix.is_empty();
        let spec = &dependency.job.spec;
        inputs.declared.extend(spec.outputs.iter().cloned());
        inputs.declared.extend(spec.checkpoint.as_ref().map(|checkpoint| checkpoint.path.clone()));
        let own_folder = has_own_folder.then(|| Path::new(OWN_FOLDERS).join(name));
        for (path, source) in &dependency.files {
            let mut paths = Vec::from_iter(own_folder.as_ref().map(|folder| folder.join(path)));
            if writers[path.as_path()] == [*id] {
                paths.push(path.clone());
            }
            inputs.files.push(InputFile { source: source.clone(), paths });
        }
    }
    inputs.declared = inputs.declared.into_iter().unique().collect();
    inputs.contested = contested.into_iter().map(|(path, _)| path.to_path_buf()).collect();
    inputs
}

/// Returns the jobs that any of `jobs` depends on, directly or through others.
fn ancestors(jobs: &[JobId], dependencies: &BTreeMap<JobId, Dependency>) -> BTreeSet<JobId> {
    let mut found = BTreeSet::new();
    let mut pending = jobs.to_vec();
    while let Some(id) = pending.pop() {
        for &earlier in &dependencies[&id].job.after {
            let is_new = found.insert(earlier);
            if is_new {
                pending.push(earlier);
            }
        }
    }
    found
}

/// Returns the files of a job's checkpoint, averaged model and outputs.
fn results(job: &Job, state: &StateFolder) -> Result<BTreeMap<PathBuf, PathBuf>> {
    let folder = state.job(job.id);
    let mut roots = Vec::new();
    if let Some((checkpoint, copy)) = job.spec.checkpoint.as_ref().zip(folder.first_checkpoint(job))
    {
        roots.push((checkpoint.path.clone(), copy));
    }
    roots.extend(folder.model(job).map(|model| ("model.safetensors".into(), model)));
    if job.spec.has_outputs() {
        roots.push((PathBuf::new(), folder.outputs(job)));
    }

    let mut files = BTreeMap::new();
    for (path, root) in roots {
        ensure!(
            root.exists(),
            "the results of job {} cannot be passed on, as {} is gone; run that job again if they are needed",
            job.id,
            root.display()
        );
        for entry in WalkDir::new(&root) {
            let entry = entry?;
            if !entry.file_type().is_dir() {
                let within = path.join(entry.path().strip_prefix(&root)?);
                files.insert(within.components().collect(), entry.into_path());
            }
        }
    }
    Ok(files)
}

/// Returns the job's name as `ps` shows it, changed as needed to make a valid folder name.
fn folder_name(job: &Job) -> String {
    let name: String = job.spec.name.replace('/', "_").chars().take(MAX_NAME_CHARS).collect();
    if name.starts_with('.') { format!("_{name}") } else { name }
}
