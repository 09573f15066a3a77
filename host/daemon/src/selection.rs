//! Finds the stored jobs that a selection matches, one page at a time.

use std::{cmp::Reverse, path::PathBuf};

use itertools::Itertools;
use schedhost_api::{ApiError, Projects, Scope, Selection, requests::PageCursor};
use schedhost_core::{Job, JobId, State};
use schedhost_runtime::paths_of_project;
use schedhost_store::{Filter, Store};

use crate::error::Result;

pub(crate) struct Page {
    /// The jobs, newest first.
    pub jobs: Vec<Job>,
    pub next: Option<PageCursor>,
}

/// Returns up to `limit` of the selected jobs. An id or name that no job has is an error.
pub(crate) fn select(
    store: &Store,
    selection: &Selection,
    cursor: Option<PageCursor>,
    limit: usize,
) -> Result<Page> {
    let newest = match cursor {
        Some(cursor) => cursor.newest,
        None => JobId(store.last_job_id()?),
    };
    let search = Search {
        store,
        scope: selection.scope,
        newest,
        max_id: cursor.map_or(newest, |cursor| JobId(cursor.before.0.saturating_sub(1))),
        // One more job than the page holds shows whether there is another page.
        limit: limit.saturating_add(1),
    };
    let filter = filter_of(store, selection)?;
    let mut jobs = Vec::new();
    if selection.names.is_empty() {
        jobs = search.in_scope(&filter)?;
    }
    // Ids are taken from the highest down, so that those of later pages need not be read.
    let id_of = |name: &&String| name.parse::<u64>().ok();
    let mut found_by_id = 0;
    for name in selection.names.iter().unique().sorted_by_key(|name| Reverse(id_of(name))) {
        let is_id = id_of(&name).is_some();
        if !is_id || found_by_id < search.limit {
            let found = search.named(name, &filter)?;
            found_by_id += if is_id { found.len() } else { 0 };
            jobs.extend(found);
        }
    }
    jobs.sort_by_key(|job| Reverse(job.id));
    jobs.dedup_by_key(|job| job.id);

    let has_more = jobs.len() > limit;
    jobs.truncate(limit);
    let last = jobs.last().filter(|_| has_more);
    Ok(Page { next: last.map(|last| PageCursor { before: last.id, newest }), jobs })
}

/// Returns the filter for a selection's tags and projects.
pub(crate) fn filter_of(store: &Store, selection: &Selection) -> Result<Filter> {
    let projects = project_paths(store, &selection.projects)?;
    Ok(Filter { tags: selection.tags.clone(), projects, ..Filter::default() })
}

pub(crate) fn unended(filter: &Filter) -> Filter {
    Filter { states: Some(vec![State::Queued, State::Running]), ..filter.clone() }
}

pub(crate) fn newest_match(store: &Store, filter: &Filter) -> Result<Option<Job>> {
    Ok(store.find(filter)?.next().transpose()?)
}

/// Returns the project paths whose jobs count, or `None` if all do.
fn project_paths(store: &Store, projects: &Projects) -> Result<Option<Vec<PathBuf>>> {
    match projects {
        Projects::All => Ok(None),
        Projects::Only(project) => Ok(Some(paths_of_project(store, project)?)),
        Projects::OnlyIfUsed(folder) => {
            let projects = Some(paths_of_project(store, folder)?);
            let filter = Filter { projects, ..Filter::default() };
            Ok(newest_match(store, &filter)?.and(filter.projects))
        }
    }
}

/// The search for one page's jobs.
struct Search<'a> {
    store: &'a Store,
    scope: Scope,
    /// The newest job that counts when the latest submission is looked for.
    newest: JobId,
    /// The highest id that the page may have.
    max_id: JobId,
    limit: usize,
}

impl Search<'_> {
    /// Returns the job with this id, or else the matching jobs with this name.
    fn named(&self, name: &str, filter: &Filter) -> Result<Vec<Job>> {
        if let Ok(id) = name.parse().map(JobId) {
            let is_on_earlier_page = self.max_id < id && id <= self.newest;
            if is_on_earlier_page {
                return Ok(Vec::new());
            }
            if let Some(job) = self.store.job(id)?.filter(|_| id <= self.newest) {
                let has_tags = filter.tags.iter().all(|tag| job.spec.tags.contains(tag));
                return Ok(Vec::from_iter(has_tags.then_some(job)));
            }
        }
        let jobs = self.in_scope(&Filter { name: Some(name.to_owned()), ..filter.clone() })?;
        if jobs.is_empty() {
            self.check_name_is_known(name, filter.projects.clone())?;
        }
        Ok(jobs)
    }

    fn in_scope(&self, filter: &Filter) -> Result<Vec<Job>> {
        match self.scope {
            Scope::All => self.find(filter, |_| true),
            Scope::Unended => self.find(&unended(filter), |_| true),
            Scope::Current => {
                let mut jobs = self.find(&unended(filter), |_| true)?;
                jobs.extend(self.latest_submission(filter)?);
                Ok(jobs)
            }
        }
    }

    fn latest_submission(&self, filter: &Filter) -> Result<Vec<Job>> {
        let until_newest = Filter { max_id: Some(self.newest), ..filter.clone() };
        let Some(latest) = newest_match(self.store, &until_newest)? else { return Ok(Vec::new()) };
        let since_batch = Filter { min_id: Some(latest.batch), ..filter.clone() };
        self.find(&since_batch, |job| job.batch == latest.batch)
    }

    fn find(&self, filter: &Filter, is_wanted: impl Fn(&Job) -> bool) -> Result<Vec<Job>> {
        let filter = Filter { max_id: Some(self.max_id), ..filter.clone() };
        Ok(self.store.find(&filter)?.filter_ok(is_wanted).take(self.limit).try_collect()?)
    }

    fn check_name_is_known(&self, name: &str, projects: Option<Vec<PathBuf>>) -> Result<()> {
        let anywhere = Filter { name: Some(name.to_owned()), ..Filter::default() };
        if newest_match(self.store, &Filter { projects, ..anywhere.clone() })?.is_some() {
            return Ok(());
        }
        let message = match newest_match(self.store, &anywhere)? {
            Some(other) => format!(
                "no job has the id or name {name:?} in this project; job {} of the project {} has \
                 that name, so give its id or use -C",
                other.id,
                other.spec.project.display()
            ),
            None => format!("no job has the id or name {name:?}; `schedhost ps --all` lists them"),
        };
        Err(ApiError::not_found(message).into())
    }
}
