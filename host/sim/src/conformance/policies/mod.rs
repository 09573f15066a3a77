//! Tests placement and acquisition policies in seeded scenarios on the real scheduler.

mod case;
mod generate;
mod rules;
mod run;
mod scenario;

use std::iter;

use fastrand::Rng;
use schedhost_sandbox::{Error, Plugin, PluginKind, Problem};

use self::{
    rules::{ACQUISITION, PLACEMENT, PROGRESS, REPEATABLE, RESTART},
    run::RunResult,
    scenario::Scenario,
};
use super::{
    Report, Subject,
    report::Violation,
    shrink::{modified, shrink},
};

/// How many steps one failure may take. After that, shrinking stops and the test ends.
const MAX_STEPS_PER_FAILURE: usize = 15_000;

/// Tests a policy of either kind. An acquisition policy runs together with the `placement` policy.
/// An error means that the plugin under test rejects its settings.
pub fn test(subject: &Subject, placement: &Plugin) -> Result<Report, Error> {
    let rents = subject.plugin.kind() == PluginKind::Acquisition;
    let basic = if rents { ACQUISITION } else { PLACEMENT };
    let rules = [basic, &[REPEATABLE, RESTART]].concat();
    let mut report = Report::new(&rules);
    let mut tester = Tester { subject, placement, steps: 0 };
    match run::start(subject, placement) {
        Err(error) if matches!(error.problem, Problem::Settings(_)) => return Err(error),
        _ => {}
    }

    let mut rng = Rng::with_seed(subject.seed);
    let random = iter::repeat_with(|| generate::scenario(&mut rng, rents)).take(subject.cases);
    let mut is_stuck = false;
    for scenario in generate::fixed(rents).into_iter().chain(random) {
        if is_stuck {
            for &rule in &rules {
                report.skip(rule, "an earlier failure took too long");
            }
            continue;
        }
        let limit = tester.steps + MAX_STEPS_PER_FAILURE;
        let violation = tester.find_violation(&scenario);
        let broken = violation.as_ref().map(|violation| violation.rule);
        for &rule in rules.iter().filter(|&&rule| Some(rule) != broken) {
            match broken {
                // `REPEATABLE` and then `RESTART` are checked only after all earlier rules have
                // held, so a violation of either leaves the earlier rules passed.
                Some(other) if other != RESTART && (other != REPEATABLE || rule == RESTART) => {
                    report.skip(rule, &format!("the case ended when it broke `{}`", other.name));
                }
                _ if rule == PROGRESS && !scenario.can_pay() => {}
                _ => report.pass(rule),
            }
        }
        if let Some(violation) = violation {
            is_stuck = violation.timed_out;
            let retry = |candidate: &_| {
                if tester.steps < limit { tester.find_violation(candidate) } else { None }
            };
            let scenario =
                if violation.rule == RESTART { scenario } else { without_restarts(&scenario) };
            report.fail(violation.rule, || shrink(&scenario, violation, retry));
            is_stuck |= tester.steps >= limit;
        }
    }
    Ok(report)
}

fn without_restarts(scenario: &Scenario) -> Scenario {
    modified(scenario, |scenario| scenario.restarts.clear())
}

struct Tester<'a> {
    subject: &'a Subject,
    placement: &'a Plugin,
    /// The total number of steps that all runs so far have taken.
    steps: usize,
}

impl Tester<'_> {
    /// Runs the scenario twice without its restarts and then once with them, and returns the first
    /// violation.
    fn find_violation(&mut self, scenario: &Scenario) -> Option<Violation> {
        let subject = self.subject;
        let baseline = without_restarts(scenario);
        let first = self.run(subject, &baseline);
        if first.violation.is_some() {
            return first.violation;
        }

        let reseeded = Subject { plugin: subject.plugin.reseeded(1), ..subject.clone() };
        let second = self.run(&reseeded, &baseline);
        if second.answers != first.answers {
            let common_prefix =
                iter::zip(&first.answers, &second.answers).take_while(|(a, b)| a == b);
            let common_prefix = common_prefix.count();
            let first_difference = |run: &RunResult| {
                run.answers.get(common_prefix).cloned().unwrap_or("no more".into())
            };
            let one = first_difference(&first);
            let other = first_difference(&second);
            return Some(REPEATABLE.broken(format!("one run said {one}, and the next {other}")));
        }

        if scenario.restarts.is_empty() {
            return None;
        }
        let violation = self.run(subject, scenario).violation?;
        let what =
            format!("{}; without the restart it keeps `{}`", violation.what, violation.rule.name);
        Some(Violation { rule: RESTART, what, ..violation })
    }

    fn run(&mut self, subject: &Subject, scenario: &Scenario) -> RunResult {
        let run = run::run(subject, self.placement, scenario);
        self.steps += run.steps + run.answers.len();
        run
    }
}
