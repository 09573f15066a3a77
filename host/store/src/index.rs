//! The index of jobs by name, tag, state and project, and searches through it.

use std::{
    collections::BTreeSet,
    ops::RangeInclusive,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use schedhost_core::{Job, JobId, State};

use crate::{
    Error,
    database::Database,
    keys::{Key, Table},
};

pub(crate) const STATES: [State; 5] =
    [State::Queued, State::Running, State::Succeeded, State::Failed, State::Cancelled];

/// Something that a job can be found by, such as one of its tags.
#[derive(Clone, PartialEq)]
pub(crate) struct Term(Key);

impl Term {
    /// The length is part of the key, so that no term is a prefix of another.
    fn new(kind: u8, text: &[u8]) -> Self {
        Self(Key::from(Table::Index).and_bytes(&[kind]).and(text.len() as u64).and_bytes(text))
    }

    fn name(name: &str) -> Self {
        Self::new(b'n', name.as_bytes())
    }

    fn tag(tag: &str) -> Self {
        Self::new(b't', tag.as_bytes())
    }

    fn project(folder: &Path) -> Self {
        let normalized: PathBuf = folder.components().collect();
        Self::new(b'p', normalized.as_os_str().as_bytes())
    }

    pub fn state(state: State) -> Self {
        let letter = match state {
            State::Queued => b"q",
            State::Running => b"r",
            State::Succeeded => b"s",
            State::Failed => b"f",
            State::Cancelled => b"c",
        };
        Self::new(b's', letter)
    }

    /// Returns all the terms of a job. Only its state ever changes.
    pub fn all_of(job: &Job) -> Vec<Self> {
        let spec = &job.spec;
        let mut terms =
            vec![Self::state(job.state()), Self::project(&spec.project), Self::name(&spec.name)];
        if spec.entry_name() != spec.name {
            terms.push(Self::name(spec.entry_name()));
        }
        terms.extend(spec.tags.iter().map(|tag| Self::tag(tag)));
        terms
    }

    pub fn prefix(&self) -> &Key {
        &self.0
    }

    pub fn key(&self, job: JobId) -> Key {
        self.0.clone().and(job.0)
    }
}

/// The conditions that a job must all meet to be found. The default finds every job.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// The job has this name, with or without the `[values]` of a sweep.
    pub name: Option<String>,
    /// The job has all of these tags.
    pub tags: Vec<String>,
    /// The job is in one of these states.
    pub states: Option<Vec<State>>,
    /// The job was submitted from one of these folders.
    pub projects: Option<Vec<PathBuf>>,
    /// The job has this id or a higher one.
    pub min_id: Option<JobId>,
    /// The job has this id or a lower one.
    pub max_id: Option<JobId>,
}

impl Filter {
    pub fn matches(&self, job: &Job) -> bool {
        Query::new(self).matches(job)
    }
}

/// A [`Filter`] in terms of the index.
#[derive(Clone)]
pub(crate) struct Query {
    /// A job must have at least one term of each clause. The most selective clause comes first.
    clauses: Vec<Vec<Term>>,
    pub ids: RangeInclusive<JobId>,
    pub wants_ended_jobs: bool,
}

impl Query {
    pub fn new(filter: &Filter) -> Self {
        let Filter { name, tags, states, projects, min_id, max_id } = filter;
        let mut clauses = Vec::new();
        clauses.extend(name.iter().map(|name| vec![Term::name(name)]));
        clauses.extend(tags.iter().map(|tag| vec![Term::tag(tag)]));
        if let Some(states) = states {
            clauses.push(states.iter().copied().map(Term::state).collect());
        }
        if let Some(projects) = projects {
            clauses.push(projects.iter().map(|folder| Term::project(folder)).collect());
        }
        let states = states.as_deref().unwrap_or(&STATES);
        Self {
            clauses,
            ids: min_id.unwrap_or(JobId(0))..=max_id.unwrap_or(JobId(u64::MAX)),
            wants_ended_jobs: states.iter().any(|state| state.has_ended()),
        }
    }

    /// Returns whether every clause has a term that `has_term` accepts.
    pub fn is_met(&self, has_term: impl Fn(&Term) -> bool) -> bool {
        self.clauses.iter().all(|clause| clause.iter().any(&has_term))
    }

    pub fn matches(&self, job: &Job) -> bool {
        let terms = Term::all_of(job);
        self.ids.contains(&job.id) && self.is_met(|term| terms.contains(term))
    }

    /// Returns the ids of the matching jobs in one database, newest first.
    pub fn search(&self, database: &Database) -> Result<Vec<JobId>, Error> {
        let prefixes = match self.clauses.first() {
            Some(clause) => clause.iter().map(|term| term.prefix().clone()).collect(),
            None => vec![Key::from(Table::Summaries)],
        };
        let mut found = BTreeSet::new();
        for prefix in prefixes {
            for id in database.ids(prefix) {
                let id = JobId(id?);
                if self.ids.contains(&id) && self.meets_other_clauses(database, id)? {
                    found.insert(id);
                }
            }
        }
        Ok(found.into_iter().rev().collect())
    }

    fn meets_other_clauses(&self, database: &Database, job: JobId) -> Result<bool, Error> {
        for clause in self.clauses.iter().skip(1) {
            let mut has_term = false;
            for term in clause {
                has_term = has_term || database.contains(&term.key(job))?;
            }
            if !has_term {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
