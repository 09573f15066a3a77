//! Jobs' secrets, which live in this process's memory alone.

use std::{collections::BTreeMap, env};

use schedhost_core::{Job, JobId};
use schedhost_fleet::Secrets;
use tokio::sync::watch;

#[derive(Default)]
pub(super) struct SecretKeeper(BTreeMap<JobId, watch::Sender<Secrets>>);

impl SecretKeeper {
    /// Fills the job's gaps from `offered`, then from this process's environment, and names the
    /// secrets that are still missing. A value that it has is never replaced.
    pub fn supply(&mut self, job: &Job, offered: &Secrets) -> Vec<String> {
        let mut missing = Vec::new();
        for name in &job.spec.secrets {
            self.0.entry(job.id).or_default().send_modify(|known| {
                match known.get(name).cloned().or_else(|| find(name, offered)) {
                    Some(value) => drop(known.insert(name.clone(), value)),
                    None => missing.push(name.clone()),
                }
            });
        }
        missing
    }

    pub fn subscribe(&self, job: JobId) -> watch::Receiver<Secrets> {
        self.0.get(&job).map_or_else(|| watch::channel(Secrets::new()).1, watch::Sender::subscribe)
    }

    pub fn forget(&mut self, job: JobId) {
        self.0.remove(&job);
    }

    pub fn all(&self) -> BTreeMap<u64, Secrets> {
        self.0.iter().map(|(job, secrets)| (job.0, secrets.borrow().clone())).collect()
    }
}

pub(super) fn find(name: &str, offered: &Secrets) -> Option<String> {
    offered.get(name).cloned().or_else(|| env::var(name).ok())
}
