//! Carries out the actions on a job's files on the host, away from the engine's thread.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use anyhow::Result;
use schedhost_core::{Input, Job, JobId, MemberId, WorkerCommand};
use schedhost_rounds::WeightsFile;

use super::gather::gather;
use crate::{
    StateFolder, debug_log,
    member::RoundRequest,
    models::{ModelCache, Models, RoundResult, RoundStream},
    reports::ReportSender,
    tasks::{Panic, TaskGroup},
};

pub(super) struct JobFiles {
    state: StateFolder,
    tasks: TaskGroup,
    reports: ReportSender,
    /// What the workers of each running local-SGD job share.
    caches: HashMap<JobId, Arc<ModelCache>>,
    /// The round that each job's workers are training in, by job and attempt.
    streams: HashMap<(JobId, usize), Arc<RoundStream>>,
}

impl JobFiles {
    pub fn new(state: StateFolder, tasks: TaskGroup, reports: ReportSender) -> Self {
        Self { state, tasks, reports, caches: HashMap::new(), streams: HashMap::new() }
    }

    fn models(&self, job: &Job) -> Models {
        self.state.job(job.id).models(job)
    }

    pub fn round_request(
        &mut self,
        job: Arc<Job>,
        member: MemberId,
        command: WorkerCommand,
    ) -> RoundRequest {
        let models = self.models(&job);
        let new_cache = || ModelCache::new(models.folder.clone()).into();
        let cache = self.caches.entry(job.id).or_insert_with(new_cache).clone();
        let seat = match command {
            WorkerCommand::Train { round, .. } => {
                let new_stream = || RoundStream::new(round, models.clone());
                let stream =
                    self.streams.entry((job.id, job.attempts.len())).or_insert_with(new_stream);
                Some(stream.seat(member, job.members[member.index].slot()))
            }
            _ => None,
        };
        RoundRequest { member, command, job, models, cache, seat }
    }

    pub fn average(
        &mut self,
        job: &Job,
        round: u32,
        results: Vec<(MemberId, u64)>,
        steps: BTreeMap<MemberId, u64>,
    ) {
        let id = job.id;
        let models = self.models(job);
        let reports = self.reports.clone();
        let stream = self.streams.remove(&(id, job.attempts.len()));
        let results = Vec::from_iter(results.into_iter().map(|(member, samples)| RoundResult {
            member,
            samples,
            steps: steps.get(&member).copied().unwrap_or(0),
        }));
        let average = move || {
            let pending = match stream.and_then(|stream| stream.take_average(&results)) {
                Some(pending) => pending,
                None => models.average(round, &results, |_, path| WeightsFile::open(path), drop)?,
            };
            let averaged = models.commit(round, &results, pending)?;
            for warning in averaged.warnings {
                reports.warn(id, warning);
            }
            Ok(averaged.left_out)
        };
        self.start(id, average, move |left_out| Input::Averaged { job: id, round, left_out });
    }

    /// Gathers the results of an attempt that has ended.
    pub fn gather(&mut self, job: Arc<Job>) {
        let id = job.id;
        self.forget(id);
        let folder = self.state.job(id);
        let reports = self.reports.clone();
        let work = move || gather(&job, &folder, |text| reports.warn(id, text));
        self.start(id, work, move |outcome| Input::Gathered(id, outcome));
    }

    /// Drops what the workers of a job shared.
    pub fn forget(&mut self, id: JobId) {
        self.caches.remove(&id);
        self.streams.retain(|&(job, _), _| job != id);
    }

    pub fn delete_model(&self, job: &Job, round: u32) {
        let models = self.models(job);
        self.tasks.spawn_blocking(move || models.remove(round), Panic::log_if_any);
    }

    /// Deletes the models of all rounds. The job's saved model is kept.
    pub fn delete_round_models(&self, job: &Job) {
        let models = self.models(job);
        let round = job.training.committed;
        self.tasks.spawn_blocking(move || models.remove_all(round), Panic::log_if_any);
    }

    /// Starts `work`, and reports its outcome as an input. A panic counts as a failure.
    fn start<T>(
        &self,
        job: JobId,
        work: impl FnOnce() -> Result<T> + Send + 'static,
        to_input: impl FnOnce(Result<T, String>) -> Input + Send + 'static,
    ) {
        let reports = self.reports.clone();
        let _span = debug_log::job_span(job).entered();
        self.tasks.spawn_blocking(work, move |outcome| {
            let outcome = outcome.unwrap_or_else(|panic| Err(panic.into()));
            reports.input(to_input(outcome.map_err(|error| format!("{error:#}"))));
        });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::reports::Report;

    #[tokio::test]
    async fn a_panic_becomes_a_failed_input() {
        let (sender, received) = mpsc::channel();
        let reports = ReportSender::new(move |report| sender.send(report).unwrap());
        let tasks = TaskGroup::default();
        let files = JobFiles::new(StateFolder::new("unused".into()), tasks.clone(), reports);
        files.start(JobId(1), || panic!("boom"), |outcome| Input::Gathered(JobId(1), outcome));
        tasks.wait().await;
        let Ok(Report::Input(Input::Gathered(_, Err(why)))) = received.try_recv() else {
            panic!("no failure was reported");
        };
        assert_eq!(why, "schedhost had an internal error: boom");
    }
}
