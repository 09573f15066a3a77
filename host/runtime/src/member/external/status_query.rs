//! Shares the runs of a status command among jobs, so that a sweep queries the external scheduler
//! no more often than one job does.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use schedhost_core::{CommandOutput, ExternalJob};
use tokio::time::{Instant, sleep_until};

use super::error::CommandError;
use crate::member::files::Workspaces;

type Answer = Result<CommandOutput, CommandError>;

#[derive(Default)]
pub(in crate::member) struct SharedStatusQueries(
    Mutex<HashMap<blake3::Hash, Weak<SharedStatusQuery>>>,
);

/// The latest result of one status command, and the time at which that run started.
#[derive(Default)]
pub(in crate::member) struct SharedStatusQuery(tokio::sync::Mutex<Option<(Instant, Answer)>>);

impl SharedStatusQueries {
    /// Returns the shared query for this job's status command. Jobs share a command that they run
    /// on the same machine and in the same environment. The jobs of a sweep count as having the
    /// same environment, whatever values the sweep fills in.
    pub fn join(&self, workspaces: &Workspaces, job: &ExternalJob) -> Arc<SharedStatusQuery> {
        let Workspaces { record, machine, environment } = workspaces;
        let spec = record.spec();
        let variables = record.job().sweep.as_ref().map(|sweep| sweep.first).ok_or(&spec.env);
        let inherited = environment.as_ref().filter(|_| machine.spec().destination().is_none());
        let place = (machine.name(), &spec.project, &spec.environment, variables, inherited);
        let key = blake3::hash(format!("{place:?} {:?}", job.commands.status).as_bytes());

        let mut all = self.0.lock();
        all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            all.retain(|_, shared_query| shared_query.strong_count() > 0);
            let shared_query = Arc::default();
            all.insert(key, Arc::downgrade(&shared_query));
            shared_query
        })
    }
}

impl SharedStatusQuery {
    /// Returns the result of a run that started after `since`. It awaits `ask` only if there is no
    /// such result yet, and at most once in any period of length `gap`.
    pub async fn answer(
        &self,
        since: Instant,
        gap: Duration,
        ask: impl Future<Output = Answer>,
    ) -> Answer {
        let mut latest = self.0.lock().await;
        match &*latest {
            Some((asked, answer)) if *asked > since => return answer.clone(),
            Some((asked, _)) => sleep_until(*asked + gap).await,
            None => {}
        }
        let asked = Instant::now();
        let answer = ask.await;
        *latest = Some((asked, answer.clone()));
        answer
    }
}
