//! Prints one line for each step of a test rental, as soon as its result is known.

use std::{
    fmt::Display,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use crate::{
    args::Format,
    commands::doctor::checks::{CheckState, Checks, line},
    output::{json, terminal::print},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Offers,
    Order,
    Login,
    Python,
    Driver,
    Gpu,
    Disk,
    Upload,
    Download,
    Watchdog,
    Stop,
    Start,
    Destruction,
}

impl Step {
    const ALL: [Self; 13] = [
        Self::Offers,
        Self::Order,
        Self::Login,
        Self::Python,
        Self::Driver,
        Self::Gpu,
        Self::Disk,
        Self::Upload,
        Self::Download,
        Self::Watchdog,
        Self::Stop,
        Self::Start,
        Self::Destruction,
    ];
}

/// The results of the steps, which must be reported in the order of [`Step::ALL`].
pub struct Findings {
    checks: Checks,
    format: Format,
    interrupted: Arc<AtomicBool>,
}

impl Findings {
    pub fn new(format: Format, interrupted: Arc<AtomicBool>) -> Self {
        Self { checks: Checks::default(), format, interrupted }
    }

    pub fn pass(&mut self, step: Step, found: impl Display) {
        self.add(step, CheckState::Ok, found);
    }

    pub fn warn(&mut self, step: Step, found: impl Display) {
        self.add(step, CheckState::Warning, found);
    }

    pub fn skip(&mut self, step: Step, why: &str) {
        self.add(step, CheckState::Skipped, why);
    }

    /// Records a failure. A step that was interrupted counts as skipped instead, except for
    /// destruction, which is never cut short.
    pub fn fail(&mut self, step: Step, why: impl Display, remedy: &str) {
        if step != Step::Destruction && self.interrupted.load(Ordering::Relaxed) {
            return self.skip(step, "the check was interrupted");
        }
        self.add(step, CheckState::Failed, format!("{why:#}; {remedy}"));
    }

    /// Skips the steps that have not been reported, up to but not including `next`.
    pub fn skip_until(&mut self, next: Option<Step>, why: &str) {
        let unreported = Step::ALL.into_iter().skip(self.checks.0.len());
        unreported.take_while(|&step| Some(step) != next).for_each(|step| self.skip(step, why));
    }

    /// Returns the lines for the recording: our version, and then the steps.
    pub fn lines(&self) -> Vec<String> {
        let version =
            format!("schedhost {} on {}", env!("CARGO_PKG_VERSION"), std::env::consts::OS);
        let steps =
            self.checks.0.iter().map(|check| console::strip_ansi_codes(&line(check)).into());
        [version].into_iter().chain(steps).collect()
    }

    /// Prints the JSON document, if one was asked for. Returns whether the check failed, was
    /// interrupted or could not be printed.
    pub fn finish(self) -> bool {
        let is_printed = !self.format.json
            || json::print(&serde_json::json!({ "checks": self.checks.0 })).is_ok();
        !is_printed || self.checks.has_failure() || self.interrupted.load(Ordering::Relaxed)
    }

    fn add(&mut self, step: Step, check_state: CheckState, detail: impl Display) {
        self.checks.add("rental", &format!("{step:?}").to_lowercase(), check_state, detail);
        let latest = self.checks.0.last().filter(|_| !self.format.json);
        // If stdout is closed, nobody is reading, so the machine is released without the remaining
        // steps.
        if latest.is_some_and(|check| print(line(check)).is_err()) {
            self.interrupted.store(true, Ordering::Relaxed);
        }
    }
}
