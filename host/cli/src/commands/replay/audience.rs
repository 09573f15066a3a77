//! Watching a replay: its progress on stderr, and its rows in the results file.

use std::{collections::BTreeMap, io};

use schedhost_compat::tgs::{Measurement, Recorder, ResultsFile, Task};
use schedhost_core::{Event, Job, JobId, Timestamp};
use schedhost_runtime::now;

use crate::{follow::Observer, output::progress::Progress};

pub struct Audience<'a> {
    progress: Progress,
    began: Timestamp,
    /// When the next job is due, and the following has to pause.
    pub until: Option<Timestamp>,
    jobs: BTreeMap<JobId, Watched<'a>>,
    recorder: Recorder<'a>,
    file: ResultsFile,
    rows: Vec<Measurement>,
    /// A full disk does not end the jobs, so it is kept for the end.
    written: io::Result<()>,
}

struct Watched<'a> {
    task: &'a Task,
    /// Its last throughput and progress.
    report: (Option<f64>, Option<f64>),
    /// How often its processes have started or ended.
    turns: usize,
}

impl<'a> Audience<'a> {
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
        self.jobs.insert(id, Watched { task, report: (None, None), turns: 0 });
    }

    /// All the rows, if they were all written.
    pub fn leave(self) -> io::Result<Vec<Measurement>> {
        self.written.map(|()| self.rows)
    }
}

impl Observer for Audience<'_> {
    fn job(&mut self, job: &Job) {
        self.progress.job(job);
        let Some(watched) = self.jobs.get_mut(&job.id) else { return };
        let progress = job.progress();
        let report = (progress.throughput, progress.fraction);
        if std::mem::replace(&mut watched.report, report) != report
            && let Some(throughput) = progress.throughput
        {
            self.recorder.report(watched.task, throughput);
        }
        let launched = job.attempts.iter().filter(|attempt| attempt.launched.is_some());
        let turns = launched.map(|attempt| 1 + usize::from(attempt.closed.is_some())).sum();
        if std::mem::replace(&mut watched.turns, turns) != turns {
            for row in self.recorder.record(now().since(self.began)) {
                if self.written.is_ok() {
                    self.written = self.file.append(&row);
                }
                self.rows.push(row);
            }
        }
    }

    fn event(&mut self, job: &Job, event: &Event) {
        self.progress.event(job, event);
    }

    fn waiting(&mut self, job: &Job, why: &str) {
        self.progress.waiting(job, why);
    }

    fn tick(&mut self) {
        self.progress.tick();
    }

    fn is_deserted(&self) -> bool {
        self.until.is_some_and(|due| due <= now())
    }
}
