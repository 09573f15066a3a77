//! Reading the records, which needs no scheduler.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Result, bail};
use itertools::Itertools;
use schedhost_core::{Job, JobId, Rental};
use schedhost_store::Store;

use crate::{
    Lock, StateFolder,
    protocol::{History, JobStatus, Projects, Scope, Selection},
    state::location::paths_of_project,
};

#[derive(Clone)]
pub struct Records(pub(crate) Store);

impl Records {
    pub fn open(state: &StateFolder, lock: &Lock) -> Result<Self> {
        state.open_store(lock).map(Self)
    }

    /// Whether it is known, without opening the records, that `selection` matches no job.
    pub fn rule_out(state: &StateFolder, _: &Lock, selection: &Selection) -> bool {
        selection.names.is_empty()
            && selection.scope == Scope::Unended
            && Store::is_settled(&state.database())
    }

    pub fn close(self) {
        self.0.close();
    }

    /// In the order of their ids, with no word on why they wait. An id or name that no job has is
    /// an error.
    pub fn statuses(&self, selection: &Selection) -> Result<Vec<JobStatus>> {
        let jobs = self.select(selection)?;
        let mut rentals = BTreeMap::<JobId, Vec<Rental>>::new();
        if jobs.iter().any(|job| !job.rentals.is_empty()) {
            for rental in self.0.rentals()? {
                for job in rental.stays.iter().map(|stay| stay.job).unique() {
                    rentals.entry(job).or_default().push(rental.clone());
                }
            }
        }
        let status = |job: Job| JobStatus {
            rentals: rentals.remove(&job.id).unwrap_or_default(),
            waiting: None,
            job,
        };
        Ok(jobs.into_iter().map(status).collect())
    }

    fn select(&self, selection: &Selection) -> Result<Vec<Job>> {
        let paths = self.project_paths(&selection.projects)?;
        let is_ours =
            |job: &Job| paths.as_ref().is_none_or(|paths| paths.contains(&job.spec.project));
        let mut jobs = Vec::new();
        if selection.names.is_empty() {
            jobs = self.matching(selection, is_ours)?;
        }
        for name in &selection.names {
            if let Some(job) = name.parse().ok().and_then(|id| self.0.job(JobId(id)).transpose()) {
                jobs.extend(Some(job?).filter(|job| has_tags(job, selection)));
                continue;
            }
            let is_named = |job: &Job| job.spec.name == *name || job.spec.entry_name() == name;
            let is_meant = |job: &Job| is_named(job) && is_ours(job);
            if self.newest(is_meant)?.is_none() {
                match self.newest(is_named)? {
                    Some(other) => bail!(
                        "no job has the id or name {name:?} in this project; job {} of the project \
                         {} has that name, so give its id or use -C",
                        other.id,
                        other.spec.project.display()
                    ),
                    None => {
                        bail!("no job has the id or name {name:?}; `schedhost ps --all` lists them")
                    }
                }
            }
            jobs.extend(self.matching(selection, is_meant)?);
        }
        jobs.sort_by_key(|job| job.id);
        jobs.dedup_by_key(|job| job.id);
        Ok(jobs)
    }

    /// Returns the project paths whose jobs count, or `None` if all do.
    fn project_paths(&self, projects: &Projects) -> Result<Option<Vec<PathBuf>>> {
        match projects {
            Projects::All => Ok(None),
            Projects::Only(project) => paths_of_project(&self.0, project).map(Some),
            Projects::OnlyIfUsed(folder) => {
                let paths = paths_of_project(&self.0, folder)?;
                let job = self.newest(|job| paths.contains(&job.spec.project))?;
                Ok(job.map(|_| paths))
            }
        }
    }

    fn newest(&self, is_wanted: impl Fn(&Job) -> bool) -> Result<Option<Job>> {
        Ok(self.0.jobs().rev().filter_ok(is_wanted).next().transpose()?)
    }

    pub fn history(&self, id: JobId) -> Result<History> {
        let events = self.0.events(id)?.into_iter().map(|(_, event)| event).collect();
        Ok(History { events, rounds: self.0.rounds(id)? })
    }

    fn matching(&self, selection: &Selection, is_named: impl Fn(&Job) -> bool) -> Result<Vec<Job>> {
        let matches = |job: &Job| is_named(job) && has_tags(job, selection);
        let newest_first = || self.0.jobs().rev().filter_ok(matches);
        if selection.scope == Scope::All {
            return Ok(newest_first().try_collect()?);
        }
        let mut jobs = self.0.unsettled_jobs()?;
        jobs.retain(|job| job.ending.is_none() && matches(job));
        if selection.scope == Scope::Current {
            let mut batch = None;
            newest_first().process_results(|all| {
                jobs.extend(all.take_while(|job| *batch.get_or_insert(job.batch) == job.batch));
            })?;
        }
        Ok(jobs)
    }
}

fn has_tags(job: &Job, selection: &Selection) -> bool {
    selection.tags.iter().all(|tag| job.spec.tags.contains(tag))
}
