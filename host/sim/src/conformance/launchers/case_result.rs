//! What one test case showed about a launcher.

use schedhost_sandbox::Problem;

use super::rules::ACCEPTS;
use crate::conformance::{Rule, report::Violation};

/// The rules that a launcher passed and broke in one case, and its reason if it refused the job.
#[derive(Default)]
pub(super) struct CaseResult {
    pub passed: Vec<Rule>,
    pub violations: Vec<Violation>,
    pub refusal: Option<String>,
}

impl CaseResult {
    /// Records the checks of a usable answer. `passed` lists the rules that any such answer passes.
    pub fn record_checks(
        &mut self,
        passed: [Rule; 2],
        checks: impl IntoIterator<Item = (Rule, Result<(), String>)>,
    ) {
        self.passed.extend(passed);
        for (rule, outcome) in checks {
            match outcome {
                Ok(()) => self.passed.push(rule),
                Err(what) => self.violations.push(rule.broken(what)),
            }
        }
    }

    /// Records a call that failed. `usable` is the rule that a malformed answer breaks.
    pub fn record_problem(&mut self, problem: Problem, usable: Rule) {
        match problem {
            Problem::Refused(why) if why.trim().is_empty() => {
                self.violations.push(ACCEPTS.broken("it refused the job, and did not say why"));
            }
            Problem::Refused(why) => self.refusal = Some(why),
            Problem::InvalidReply(why) => self.violations.push(usable.broken(why)),
            problem => self.violations.push((&problem).into()),
        }
    }
}
