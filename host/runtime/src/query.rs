//! Reads the stored records, which needs no running scheduler.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    path::PathBuf,
};

use anyhow::{Result, bail};
use itertools::Itertools;
use schedhost_core::{Job, JobId, State};
use schedhost_store::{Filter, Store};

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

    /// Returns whether it is known, without opening the store, that `selection` matches no job.
    pub fn is_known_empty(state: &StateFolder, _: &Lock, selection: &Selection) -> bool {
        selection.names.is_empty()
            && selection.scope == Scope::Unended
            && Store::is_finalized(&state.database())
    }

    pub fn close(self) {
        self.0.close();
    }

    /// Returns the selected jobs in the order of their ids, without saying why they wait. An id or
    /// name that no job has is an error.
    pub fn statuses(&self, selection: &Selection) -> Result<Vec<JobStatus>> {
        let mut statuses = Vec::new();
        // The jobs of a sweep share their rentals, so each is read once.
        let mut known_rentals = BTreeMap::new();
        for job in self.select(selection)? {
            let mut rentals = Vec::new();
            for id in self.0.rental_ids_of(job.id)? {
                let rental = match known_rentals.entry(id) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(unknown) => unknown.insert(self.0.rental(id)?),
                };
                rentals.extend(rental.clone());
            }
            statuses.push(JobStatus { job, waiting: None, rentals });
        }
        Ok(statuses)
    }

    pub fn history(&self, id: JobId) -> Result<History> {
        let events = self.0.events(id)?.into_iter().map(|(_, event)| event).collect();
        Ok(History { events, rounds: self.0.rounds(id)? })
    }

    fn select(&self, selection: &Selection) -> Result<Vec<Job>> {
        let filter = Filter {
            tags: selection.tags.clone(),
            projects: self.project_paths(&selection.projects)?,
            ..Filter::default()
        };
        let mut jobs = Vec::new();
        if selection.names.is_empty() {
            jobs = self.in_scope(&filter, selection.scope)?;
        }
        for name in &selection.names {
            if let Ok(id) = name.parse()
                && let Some(job) = self.0.job(JobId(id))?
            {
                if selection.tags.iter().all(|tag| job.spec.tags.contains(tag)) {
                    jobs.push(job);
                }
                continue;
            }
            let named = Filter { name: Some(name.clone()), ..filter.clone() };
            let found = self.in_scope(&named, selection.scope)?;
            if found.is_empty() {
                self.check_name_is_known(name, filter.projects.clone())?;
            }
            jobs.extend(found);
        }
        jobs.sort_by_key(|job| job.id);
        jobs.dedup_by_key(|job| job.id);
        Ok(jobs)
    }

    fn in_scope(&self, filter: &Filter, scope: Scope) -> Result<Vec<Job>> {
        if scope == Scope::All {
            return Ok(self.0.find(filter)?.try_collect()?);
        }
        let unended =
            Filter { states: Some(vec![State::Queued, State::Running]), ..filter.clone() };
        let mut jobs: Vec<Job> = self.0.find(&unended)?.try_collect()?;
        if scope == Scope::Current
            && let Some(newest) = self.newest(filter)?
        {
            let since_batch = Filter { min_id: Some(newest.batch), ..filter.clone() };
            for job in self.0.find(&since_batch)?.filter_ok(|job| job.batch == newest.batch) {
                jobs.push(job?);
            }
        }
        Ok(jobs)
    }

    fn check_name_is_known(&self, name: &str, projects: Option<Vec<PathBuf>>) -> Result<()> {
        let anywhere = Filter { name: Some(name.to_owned()), ..Filter::default() };
        if self.newest(&Filter { projects, ..anywhere.clone() })?.is_some() {
            return Ok(());
        }
        match self.newest(&anywhere)? {
            Some(other) => bail!(
                "no job has the id or name {name:?} in this project; job {} of the project {} has \
                 that name, so give its id or use -C",
                other.id,
                other.spec.project.display()
            ),
            None => bail!("no job has the id or name {name:?}; `schedhost ps --all` lists them"),
        }
    }

    /// Returns the project paths whose jobs count, or `None` if all do.
    fn project_paths(&self, projects: &Projects) -> Result<Option<Vec<PathBuf>>> {
        match projects {
            Projects::All => Ok(None),
            Projects::Only(project) => paths_of_project(&self.0, project).map(Some),
            Projects::OnlyIfUsed(folder) => {
                let projects = Some(paths_of_project(&self.0, folder)?);
                let filter = Filter { projects, ..Filter::default() };
                Ok(self.newest(&filter)?.and(filter.projects))
            }
        }
    }

    fn newest(&self, filter: &Filter) -> Result<Option<Job>> {
        Ok(self.0.find(filter)?.next().transpose()?)
    }
}
