//! Sharing the runs of a status command, so that a sweep asks its engine no more than one job does.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use schedhost_core::{CommandOutput, ExternalJob};
use tokio::time::{Instant, sleep_until};

use super::MemberRunner;

type Answer = Result<CommandOutput, String>;

#[derive(Default)]
pub(crate) struct SharedStatusQueries(Mutex<HashMap<blake3::Hash, Weak<SharedStatusQuery>>>);

/// One question's latest answer, and when it was asked.
#[derive(Default)]
pub(super) struct SharedStatusQuery(tokio::sync::Mutex<Option<(Instant, Answer)>>);

impl SharedStatusQueries {
    /// Jobs share a command that they run on the same machine and in the same environment. Those
    /// of a sweep count as having that, whatever values it fills in.
    pub(super) fn join(&self, runner: &MemberRunner, job: &ExternalJob) -> Arc<SharedStatusQuery> {
        let spec = &runner.job.spec;
        let variables = runner.job.sweep.as_ref().map(|sweep| sweep.first).ok_or(&spec.env);
        let inherited =
            runner.environment.as_ref().filter(|_| runner.machine.spec().destination().is_none());
        let place = (runner.machine.name(), &spec.project, &spec.environment, variables, inherited);
        let key = blake3::hash(format!("{place:?} {:?}", job.commands.status).as_bytes());

        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            all.retain(|_, inquiry| inquiry.strong_count() > 0);
            let inquiry = Arc::default();
            all.insert(key, Arc::downgrade(&inquiry));
            inquiry
        })
    }
}

impl SharedStatusQuery {
    /// An answer that was asked for after `since`. It asks at most once in any `gap`.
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
        latest.insert((asked, ask.await)).1.clone()
    }
}
