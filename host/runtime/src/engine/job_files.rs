//! Carries out the actions on a job's files on the host, away from the engine's thread.

use std::{collections::BTreeMap, fs, sync::Arc};

use anyhow::Result;
use schedhost_core::{Input, Job, JobId, MemberId};

use super::gather::gather;
use crate::{
    StateFolder, debug_log,
    models::Models,
    reports::ReportSender,
    tasks::{Panic, TaskGroup},
};

pub(super) struct JobFiles {
    state: StateFolder,
    tasks: TaskGroup,
    reports: ReportSender,
}

impl JobFiles {
    pub fn new(state: StateFolder, tasks: TaskGroup, reports: ReportSender) -> Self {
        Self { state, tasks, reports }
    }

    pub fn models(&self, job: &Job) -> Models {
        self.state.job(job.id).models(job)
    }

    pub fn average(
        &self,
        job: &Job,
        round: u32,
        results: Vec<(MemberId, u64)>,
        steps: BTreeMap<MemberId, u64>,
    ) {
        let id = job.id;
        let models = self.models(job);
        let reports = self.reports.clone();
        let average = move || {
            let averaged = models.average(round, &results, &steps)?;
            for warning in averaged.warnings {
                reports.warn(id, warning);
            }
            Ok(averaged.left_out)
        };
        self.start(id, average, move |left_out| Input::Averaged { job: id, round, left_out });
    }

    pub fn gather(&self, job: Arc<Job>) {
        let id = job.id;
        let folder = self.state.job(id);
        let reports = self.reports.clone();
        let work = move || gather(&job, &folder, |text| reports.warn(id, text));
        self.start(id, work, move |outcome| Input::Gathered(id, outcome));
    }

    pub fn delete_model(&self, job: &Job, round: u32) {
        let models = self.models(job);
        self.tasks.spawn_blocking(move || models.remove(round), Panic::log_if_any);
    }

    /// Deletes the models of all rounds. The job's saved model is kept.
    pub fn delete_round_models(&self, job: &Job) {
        let folder = self.models(job).folder;
        self.tasks.spawn_blocking(move || fs::remove_dir_all(folder).ok(), Panic::log_if_any);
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
