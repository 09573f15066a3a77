//! Observes a replay: shows its progress on stderr, and writes its rows to the results file.

use std::{collections::BTreeMap, io};

use anyhow::Result;
use schedhost_api::views::{EventView, JobView};
use schedhost_compat::tgs::{Measurement, Recorder, ResultsFile, Task};
use schedhost_core::{JobId, Timestamp};
use schedhost_runtime::now;

use crate::{follow::Observer, output::progress::Progress};

pub struct ReplayObserver<'a> {
    progress: Progress,
    began: Timestamp,
    /// When the next job is due, at which time following has to pause.
    pub until: Option<Timestamp>,
    jobs: BTreeMap<JobId, Watched<'a>>,
    recorder: Recorder<'a>,
    file: ResultsFile,
    rows: Vec<Measurement>,
    /// The first write error. A full disk does not end the jobs, so it is reported at the end.
    written: io::Result<()>,
}

struct Watched<'a> {
    task: &'a Task,
    /// The job's last reported throughput and progress.
    report: (Option<f64>, Option<f64>),
    /// How many times the job's attempts have been launched or have ended.
    transitions: usize,
}

impl<'a> ReplayObserver<'a> {
    pub fn new(began: Timestamp, file: ResultsFile) -> Self {
        Self {
            progress: Progress::new(None, false),
            began,
            until: None,
            jobs: BTreeMap::new(),
            recorder: Recorder::default(),
            file,
            rows: Vec::new(),
            written: Ok(()),
        }
    }

    pub fn watch(&mut self, id: JobId, task: &'a Task) {
        self.jobs.insert(id, Watched { task, report: (None, None), transitions: 0 });
    }

    /// Returns all the rows, or the error if one could not be written.
    pub fn into_rows(self) -> io::Result<Vec<Measurement>> {
        self.written.map(|()| self.rows)
    }
}

impl Observer for ReplayObserver<'_> {
    async fn job(&mut self, job: &JobView) -> Result<()> {
        self.progress.job(job).await?;
        let Some(watched) = self.jobs.get_mut(&job.id) else { return Ok(()) };
        let throughput = job.metrics.get("throughput").copied();
        let report = (throughput, job.metrics.get("progress").copied());
        let previous_report = std::mem::replace(&mut watched.report, report);
        if previous_report != report
            && let Some(throughput) = throughput
        {
            self.recorder.report(watched.task, throughput);
        }
        let launched = job.attempts.iter().filter(|attempt| attempt.launched.is_some());
        let transitions = launched.map(|attempt| 1 + usize::from(attempt.closed.is_some())).sum();
        if watched.transitions != transitions {
            watched.transitions = transitions;
            for row in self.recorder.record(now().since(self.began)) {
                if self.written.is_ok() {
                    self.written = self.file.append(&row);
                }
                self.rows.push(row);
            }
        }
        Ok(())
    }

    fn event(&mut self, job: &JobView, event: &EventView) {
        self.progress.event(job, event);
    }

    fn waiting(&mut self, job: &JobView, why: &str) {
        self.progress.waiting(job, why);
    }

    fn tick(&mut self) {
        self.progress.tick();
    }

    fn should_stop(&self) -> bool {
        self.until.is_some_and(|due| due <= now())
    }
}
