//! Shows a run as it happens: with live bars on a terminal, with plain lines otherwise, or with
//! `tracing` events on request.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use schedhost_api::views::{Activity, EventDetail, EventView, JobView, LogView, RoundView};
use schedhost_core::{JobId, Level, counted, dollars, format_duration};

use super::{
    logs::LogPrinter,
    terminal::{BARS, sanitize, say, warn},
    text,
};
use crate::follow::Observer;

const MAX_BARS: usize = 10;

pub struct Progress {
    logs: Option<LogPrinter>,
    trace: bool,
    is_live: bool,
    /// Each job's progress bar and its status text.
    bars: BTreeMap<JobId, (ProgressBar, String)>,
    /// A running mean of the seconds that each job's rounds take.
    round_seconds: BTreeMap<JobId, f64>,
    /// What each job has cost so far, in dollars.
    costs: BTreeMap<JobId, f64>,
    last_wait: String,
}

impl Progress {
    pub fn new(logs: Option<LogPrinter>, trace: bool) -> Self {
        Self {
            logs,
            trace,
            is_live: io::stderr().is_terminal() && !BARS.is_hidden() && !trace,
            bars: BTreeMap::new(),
            round_seconds: BTreeMap::new(),
            costs: BTreeMap::new(),
            last_wait: String::new(),
        }
    }

    fn update_bar(&mut self, job: &JobView) {
        let committed_rounds = job.training.map_or(0, |training| training.committed_rounds);
        let is_launched = job.attempts.last().is_some_and(|attempt| attempt.launched.is_some());
        let prints_raw_logs = is_launched
            && job.training.is_none()
            && self.logs.as_ref().is_some_and(|logs| logs.is_raw(job));
        let Some(activity) = job.activity.filter(|_| !prints_raw_logs) else {
            return self.remove_bar(job.id);
        };
        // The last round's status says more than "running" does.
        let shows_round = committed_rounds > 0 && self.bars.contains_key(&job.id);
        let status = match activity {
            Activity::Stopping => Some("stopping"),
            Activity::QueuedExternally => Some("queued"),
            _ if shows_round => None,
            Activity::Running => Some("running"),
            Activity::SettingUp => Some("setting up"),
        };
        if let Some(status) = status {
            self.set_status(job, status.into());
        }
        if let Some((bar, _)) = self.bars.get(&job.id) {
            bar.set_position(committed_rounds.into());
        }
    }

    /// Sets the status on the job's bar, adding a bar if there is room. Returns whether the job has
    /// a bar.
    fn set_status(&mut self, job: &JobView, status: String) -> bool {
        if self.is_live && self.bars.len() < MAX_BARS && !self.bars.contains_key(&job.id) {
            let template = match job.training {
                Some(_) => "{spinner} {prefix:.bold} [{bar:16}] {wide_msg}",
                None => "{spinner} {prefix:.bold} {elapsed} {wide_msg}",
            };
            let style = ProgressStyle::with_template(template)
                .unwrap_or_else(|_| ProgressStyle::default_spinner());
            let bar = ProgressBar::new(total_rounds(job).into());
            let bar =
                BARS.add(bar.with_style(style.progress_chars("=> ")).with_prefix(text::label(job)));
            self.bars.insert(job.id, (bar, String::new()));
        }
        let Some((_, shown)) = self.bars.get_mut(&job.id) else { return false };
        *shown = status;
        true
    }

    /// Puts the job's status on its bar, with any line that one of its processes is redrawing.
    fn show_status(&self, id: JobId) {
        let Some((bar, status)) = self.bars.get(&id) else { return };
        let status = self.with_cost(id, status);
        match self.logs.as_ref().and_then(|logs| logs.redrawn_line(id)) {
            Some(line) => bar.set_message(format!("{status} | {line}")),
            None => bar.set_message(status),
        }
    }

    /// Appends the job's cost so far to a status, if the job has cost anything.
    fn with_cost(&self, id: JobId, status: &str) -> String {
        match self.costs.get(&id).copied().filter(|cost| *cost > 0.0) {
            Some(cost) => format!("{status}, {} so far", dollars(cost)),
            None => status.to_owned(),
        }
    }

    fn remove_bar(&mut self, id: JobId) {
        if let Some((bar, _)) = self.bars.remove(&id) {
            bar.finish_and_clear();
            BARS.remove(&bar);
        }
    }
}

impl Observer for Progress {
    async fn job(&mut self, job: &JobView) -> Result<()> {
        self.costs.insert(job.id, job.cost);
        self.update_bar(job);
        if let Some(logs) = &mut self.logs {
            logs.job(job).await?;
        }
        if job.has_ended() {
            say(text::ending(job));
        }
        Ok(())
    }

    fn event(&mut self, job: &JobView, event: &EventView) {
        match &event.detail {
            EventDetail::Note { level, text } if self.trace => match level {
                Level::Info => tracing::info!(job = job.id.0, "{}", sanitize(text)),
                Level::Warning => tracing::warn!(job = job.id.0, "{}", sanitize(text)),
            },
            EventDetail::Note { level, text } => {
                let line = format!("{}: {}", text::label(job), sanitize(text));
                match level {
                    Level::Info => say(line),
                    Level::Warning => warn(line),
                }
            }
            EventDetail::Span { slot, phase, round, duration } => {
                let seconds = duration.as_secs_f64();
                tracing::info!(job = job.id.0, worker = slot, round, seconds, "{phase}");
            }
        }
    }

    fn round(&mut self, job: &JobView, round: &RoundView) {
        let total = total_rounds(job);
        let workers = round.workers;
        let seconds = round.seconds();
        let metrics = text::metrics(job, &round.metrics);
        if self.trace {
            return tracing::info!(
                job = job.id.0,
                round = round.number,
                workers,
                seconds,
                metrics,
                "averaged"
            );
        }
        let mean_seconds = self.round_seconds.entry(job.id).or_insert(seconds);
        *mean_seconds += (seconds - *mean_seconds) * 0.3;
        let left = Duration::from_secs(
            (*mean_seconds * f64::from(total.saturating_sub(round.number))).ceil() as u64,
        );
        let parts = [
            Some(format!("round {}/{total}", round.number)),
            (!metrics.is_empty()).then_some(metrics),
            Some(counted(workers, "worker")),
            (!left.is_zero()).then(|| format!("{} left", format_duration(left))),
        ];
        let status = parts.into_iter().flatten().collect::<Vec<_>>().join(", ");
        let has_bar = self.set_status(job, status.clone());
        if !has_bar {
            say(format_args!("{}: {}", text::label(job), self.with_cost(job.id, &status)));
        }
    }

    fn waiting(&mut self, job: &JobView, why: &str) {
        let line = format!("{} {}", text::label(job), sanitize(why));
        if line != self.last_wait {
            say(&line);
            self.last_wait = line;
        }
    }

    fn should_stop(&self) -> bool {
        self.logs.as_ref().is_some_and(LogPrinter::should_stop)
    }

    fn wants_logs(&self) -> bool {
        self.logs.is_some()
    }

    async fn log(&mut self, job: &JobView, log: LogView) -> Result<()> {
        if let Some(logs) = &mut self.logs {
            logs.log(job, log).await?;
        }
        self.show_status(job.id);
        Ok(())
    }

    fn tick(&mut self) {
        for (id, (bar, _)) in &self.bars {
            self.show_status(*id);
            bar.tick();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        let ids: Vec<_> = self.bars.keys().copied().collect();
        for id in ids {
            self.remove_bar(id);
        }
    }
}

fn total_rounds(job: &JobView) -> u32 {
    job.training.map_or(0, |training| training.total_rounds)
}
