//! Shows a run as it happens: with live bars on a terminal, with plain lines otherwise, or with
//! `tracing` events on request.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, IsTerminal},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};
use schedhost_core::{
    Event, EventKind, Job, JobId, Level, Rental, Round, Stage, State, counted, dollars,
    format_duration,
};

use super::{
    logs::LogPrinter,
    rentals,
    terminal::{BARS, sanitize, say, warn},
    text,
};
use crate::follow::Observer;

const MAX_BARS: usize = 10;

pub struct Progress {
    pub logs: Option<LogPrinter>,
    trace: bool,
    is_live: bool,
    /// Each job's progress bar and its status text.
    bars: BTreeMap<JobId, (ProgressBar, String)>,
    /// A running mean of the seconds that each job's rounds take.
    round_seconds: BTreeMap<JobId, f64>,
    rentals: BTreeMap<JobId, Vec<Rental>>,
    ended: BTreeSet<JobId>,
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
            rentals: BTreeMap::new(),
            ended: BTreeSet::new(),
            last_wait: String::new(),
        }
    }

    /// Sets the status on the job's bar, adding a bar if there is room. Returns whether the job has
    /// a bar.
    fn set_status(&mut self, job: &Job, status: String) -> bool {
        if self.is_live && self.bars.len() < MAX_BARS && !self.bars.contains_key(&job.id) {
            let template = match job.spec.local_sgd {
                Some(_) => "{spinner} {prefix:.bold} [{bar:16}] {wide_msg}",
                None => "{spinner} {prefix:.bold} {elapsed} {wide_msg}",
            };
            let style = ProgressStyle::with_template(template)
                .unwrap_or_else(|_| ProgressStyle::default_spinner());
            let bar = ProgressBar::new(job.spec.local_sgd.map_or(0, |sgd| sgd.rounds.into()));
            let bar =
                BARS.add(bar.with_style(style.progress_chars("=> ")).with_prefix(text::label(job)));
            self.bars.insert(job.id, (bar, String::new()));
        }
        let Some((_, shown)) = self.bars.get_mut(&job.id) else { return false };
        *shown = status;
        true
    }

    /// Appends the job's cost so far to a status, if the job has cost anything.
    fn with_cost(&self, id: JobId, status: &str) -> String {
        match self.rentals.get(&id).map(|own| rentals::cost(id, own)).filter(|cost| *cost > 0.0) {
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
    fn job(&mut self, job: &Job) {
        let is_launched = job.active_members().any(|member| member.stage == Stage::Running);
        let is_raw =
            self.logs.as_ref().is_some_and(|logs| logs.is_raw(job)) && job.spec.local_sgd.is_none();
        if job.state() != State::Running
            || (is_raw && job.open_attempt().is_some_and(|a| a.launched.is_some()))
        {
            self.remove_bar(job.id);
        } else if !job.is_in_progress() {
            self.set_status(job, "stopping".into());
        } else if is_launched && job.shown_state() == State::Queued {
            self.set_status(job, "queued".into());
        } else if job.training.committed == 0 || !self.bars.contains_key(&job.id) {
            self.set_status(job, if is_launched { "running" } else { "setting up" }.into());
        }
        if let Some((bar, _)) = self.bars.get(&job.id) {
            bar.set_position(job.training.committed.into());
        }
        if let Some(logs) = &mut self.logs {
            logs.update(job);
        }
        if job.ending.is_some() && !self.ended.contains(&job.id) {
            self.ended.insert(job.id);
            say(text::ending(job));
        }
    }

    fn event(&mut self, job: &Job, event: &Event) {
        match (&event.what, self.trace) {
            (EventKind::Note(Level::Info, note), true) => {
                tracing::info!(job = job.id.0, "{}", sanitize(note))
            }
            (EventKind::Note(Level::Warning, note), true) => {
                tracing::warn!(job = job.id.0, "{}", sanitize(note))
            }
            (EventKind::Note(Level::Info, note), false) => {
                say(format_args!("{}: {}", text::label(job), sanitize(note)))
            }
            (EventKind::Note(Level::Warning, note), false) => {
                warn(format_args!("{}: {}", text::label(job), sanitize(note)))
            }
            (EventKind::Span(span), _) => {
                let worker = job.members.get(span.member.index).map(|member| member.slot());
                let seconds = span.end.since(span.start).as_secs_f64();
                tracing::info!(
                    job = job.id.0,
                    worker,
                    round = span.round,
                    seconds,
                    "{}",
                    span.phase
                );
            }
        }
    }

    fn round(&mut self, job: &Job, round: &Round) {
        let total = job.spec.local_sgd.map_or(0, |sgd| sgd.rounds);
        let workers = round.work.len();
        let seconds = round.ended.since(round.started).as_secs_f64();
        let metrics = text::metrics(job, &round.metrics());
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

    fn rentals(&mut self, id: JobId, rentals: &[Rental]) {
        self.rentals.insert(id, rentals.to_vec());
    }

    fn waiting(&mut self, job: &Job, why: &str) {
        let line = format!("{} {}", text::label(job), sanitize(why));
        if line != self.last_wait {
            say(&line);
            self.last_wait = line;
        }
    }

    fn should_stop(&self) -> bool {
        self.logs.as_ref().is_some_and(|logs| logs.is_pipe_closed)
    }

    fn tick(&mut self) {
        if let Some(logs) = &mut self.logs {
            logs.print_new_output(false);
        }
        for (id, (bar, status)) in &self.bars {
            let status = self.with_cost(*id, status);
            let redrawn = self.logs.as_ref().and_then(|logs| logs.redrawn_line(*id));
            bar.set_message(
                redrawn.map_or_else(|| status.clone(), |line| format!("{status} | {line}")),
            );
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
