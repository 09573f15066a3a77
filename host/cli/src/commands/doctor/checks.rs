//! The results of `doctor`'s checks, as they are collected and printed.

use std::fmt::Display;

use anyhow::Result;
use console::style;
use serde::Serialize;

use crate::output::terminal::sanitize;

#[derive(Serialize)]
pub struct Check {
    kind: &'static str,
    name: String,
    state: CheckState,
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckState {
    Ok,
    Warning,
    Failed,
    Skipped,
}

#[derive(Default)]
pub struct Checks(pub Vec<Check>);

impl Checks {
    pub fn add(&mut self, kind: &'static str, name: &str, state: CheckState, detail: impl Display) {
        self.0.push(Check { kind, name: name.to_owned(), state, detail: format!("{detail:#}") });
    }

    pub fn has_failure(&self) -> bool {
        self.0.iter().any(|check| check.state == CheckState::Failed)
    }

    /// Records an error as a failed check, or else returns the value for further checks.
    pub fn require<T>(&mut self, kind: &'static str, name: &str, outcome: Result<T>) -> Option<T> {
        match outcome {
            Ok(value) => Some(value),
            Err(error) => {
                self.add(kind, name, CheckState::Failed, error);
                None
            }
        }
    }

    pub fn record(&mut self, kind: &'static str, name: &str, outcome: Result<String>) {
        if let Some(detail) = self.require(kind, name, outcome) {
            self.add(kind, name, CheckState::Ok, detail);
        }
    }
}

pub fn line(Check { kind, name, state, detail }: &Check) -> String {
    let check_state = match state {
        CheckState::Ok => style("ok     ").green(),
        CheckState::Warning => style("warning").yellow(),
        CheckState::Failed => style("failed ").red(),
        CheckState::Skipped => style("skipped").dim(),
    };
    let text = sanitize(&format!("{kind} {name}: {detail}"));
    format!("{check_state}  {}", text.replace('\n', "\n         "))
}
