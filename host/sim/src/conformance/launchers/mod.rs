//! Tests launchers on synthetic allocations. Their plans are inspected, and never run.

mod case_result;
mod checks;
mod delegators;
mod launch;
mod rules;
mod shell_words;

use std::iter;

use fastrand::Rng;
use schedhost_core::Plan;
use schedhost_sandbox::{Error, Launcher, Plugin, Problem};
use serde_json::Map;

use self::{
    case_result::CaseResult,
    checks::CHECKS,
    launch::{Launch, RUN_ID},
    rules::{ACCEPTS, RULES, USABLE_PLAN},
};
use super::{
    ANSWERS, Failure, Report, Rule, Subject,
    report::Violation,
    shrink::{Case, shrink},
};

/// Tests a launcher. The `plain` launcher makes the plan that the plugin under test is given. An
/// error means that the plugin under test rejects its settings.
pub fn test(subject: &Subject, plain: &Plugin) -> Result<Report, Error> {
    match Launcher::check(&subject.plugin, &subject.settings) {
        Err(error) if matches!(error.problem, Problem::Settings(_)) => return Err(error),
        _ => {}
    }
    let (rules, run_case, own_case): (&[Rule], fn(&_, &_, &_) -> _, _) =
        if subject.plugin.delegates() {
            (&delegators::RULES, delegators::run_case, Some(Launch::connected()))
        } else {
            (&RULES, run_case, None)
        };
    let mut report = Report::new(rules);
    let mut rng = Rng::with_seed(subject.seed);
    let drawn = iter::repeat_with(|| Launch::draw(&mut rng)).take(subject.cases);
    let mut has_accepted = false;
    let mut first_refusal = None;
    for launch in Launch::fixed().into_iter().chain(own_case).chain(drawn) {
        let CaseResult { passed, violations, refusal } = run_case(subject, plain, &launch);
        has_accepted |= passed.contains(&ACCEPTS);
        let why = match &refusal {
            Some(why) => format!("it refused the job: {why}"),
            None => "it gave no plan that could be used".into(),
        };
        for &rule in rules.iter().filter(|&&rule| violations.iter().all(|it| it.rule != rule)) {
            if passed.contains(&rule) { report.pass(rule) } else { report.skip(rule, &why) }
        }
        let is_stuck = violations.iter().any(|violation| violation.timed_out);
        for violation @ Violation { rule, .. } in violations {
            let retry = |candidate: &_| {
                run_case(subject, plain, candidate).violations.into_iter().find(|b| b.rule == rule)
            };
            report.fail(rule, || shrink(&launch, violation, retry));
        }
        first_refusal = first_refusal.or(refusal.map(|why| (why, launch)));
        if is_stuck {
            break;
        }
    }
    if let Some((why, launch)) = first_refusal.filter(|_| !has_accepted) {
        let what = format!(
            "it accepted no job, and said of this one: {why} (give what it needs with --set, \
             --param or --command)"
        );
        report.fail(ACCEPTS, || Failure { what, case: launch.describe() });
    }
    Ok(report)
}

fn run_case(subject: &Subject, plain: &Plugin, launch: &Launch) -> CaseResult {
    let allocation = launch.allocation(subject);
    let chain = [(plain, &Map::new()), (&subject.plugin, &subject.settings)];
    let plan = chain.into_iter().try_fold(Plan::default(), |plan, (plugin, settings)| {
        Launcher::start(plugin, settings)?.revise(&allocation, RUN_ID, plan)
    });
    let mut result = CaseResult { passed: vec![ANSWERS], ..CaseResult::default() };
    match plan {
        Ok(plan) => {
            let parsed = checks::ParsedPlan::new(subject, launch, &allocation, &plan);
            let results = CHECKS.map(|(rule, check)| (rule, check(&parsed)));
            result.record_checks([ACCEPTS, USABLE_PLAN], results);
        }
        Err(error) => result.record_problem(error.problem, USABLE_PLAN),
    }
    result
}
