//! Holds the jobs' secrets and the environments that they were submitted from. These are kept only
//! in this process's memory.

use std::{collections::BTreeMap, env, sync::Arc};

use schedhost_api::Submitter;
use schedhost_core::{Job, JobId};
use schedhost_fleet::{Secrets, Variables};
use tokio::sync::watch;

use crate::member::JobSecrets;

#[derive(Default)]
pub(super) struct SecretKeeper(BTreeMap<JobId, Entry>);

#[derive(Default)]
struct Entry {
    secrets: watch::Sender<Secrets>,
    environment: Option<Arc<Variables>>,
}

impl SecretKeeper {
    /// Looks up the job's unknown secrets in `offered`, then in this process's environment. Returns
    /// the names of those that are still missing. A value that is known already is never replaced.
    pub fn supply(&mut self, job: &Job, offered: Option<&Arc<Variables>>) -> Vec<String> {
        let entry = self.0.entry(job.id).or_default();
        entry.environment = entry.environment.take().or(offered.cloned());
        let mut missing = Vec::new();
        for name in &job.spec.secrets {
            entry.secrets.send_modify(|known| {
                match known.get(name).cloned().or_else(|| find(name, offered)) {
                    Some(value) => {
                        known.insert(name.clone(), value);
                    }
                    None => missing.push(name.clone()),
                }
            });
        }
        missing
    }

    pub fn of(&self, job: &Job) -> JobSecrets {
        let values = match self.0.get(&job.id) {
            Some(entry) => entry.secrets.subscribe(),
            None => watch::channel(Secrets::new()).1,
        };
        JobSecrets::new(job.spec.secrets.clone(), values)
    }

    pub fn environment(&self, job: JobId) -> Option<Arc<Variables>> {
        self.0.get(&job)?.environment.clone()
    }

    pub fn forget(&mut self, job: JobId) {
        self.0.remove(&job);
    }

    /// Returns every job's environment and secrets, for the next daemon. Jobs that were submitted
    /// together share one copy.
    pub fn submitters(&self) -> Vec<Submitter> {
        let with_secrets = |entry: &Entry| {
            let environment = entry.environment.clone()?;
            let secrets = entry.secrets.borrow();
            let has_all = secrets.iter().all(|(name, value)| environment.get(name) == Some(value));
            let merged =
                || Arc::new((*environment).clone().into_iter().chain(secrets.clone()).collect());
            Some(if has_all { environment.clone() } else { merged() })
        };
        let own = Arc::new(current_environment());
        let mut submitters = Vec::<Submitter>::new();
        for (&job, entry) in &self.0 {
            let environment = with_secrets(entry).unwrap_or(own.clone());
            match submitters.last_mut() {
                Some(last) if last.environment == environment => last.jobs.push(job),
                _ => submitters.push(Submitter { jobs: vec![job], environment }),
            }
        }
        submitters
    }
}

pub(super) fn find(name: &str, offered: Option<&Arc<Variables>>) -> Option<String> {
    offered.and_then(|offered| offered.get(name).cloned()).or_else(|| env::var(name).ok())
}

/// Returns this process's environment variables, except those that are not valid UTF-8.
pub fn current_environment() -> Variables {
    env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .collect()
}
