//! Launchers, on made-up allocations. Their plans are read, and never run.

mod checks;
mod delegators;
mod launch;
mod words;

use std::iter;

use fastrand::Rng;
use schedhost_core::Plan;
use schedhost_sandbox::{Error, Launcher, Plugin, Problem};
use serde_json::Map;

use self::{checks::CHECKS, launch::Launch};
use super::{
    ANSWERS, Failure, Report, Rule, Subject,
    report::Breach,
    shrink::{Case, shrink},
};

const ACCEPTS: Rule =
    Rule::new("accepts", "It may refuse a job, with a message, but does not refuse them all.");
const USABLE_PLAN: Rule = Rule::new(
    "usable-plan",
    "Each process has a command, a rank of its own, and a slot that is being launched.",
);
const COVERS: Rule =
    Rule::new("covers", "Every member has a process, or is entered by another member's process.");
const RANKS: Rule = Rule::new(
    "ranks",
    "Its processes agree on the size of the world, and hold each rank below it once.",
);
const PORTS: Rule = Rule::new(
    "ports",
    "Its processes agree on where they meet: a member's address, and a port that is free there.",
);
const ARGUMENTS: Rule = Rule::new(
    "arguments",
    "The user's arguments reach every member's program intact, through any shell on the way.",
);
const VARIABLES: Rule =
    Rule::new("variables", "The user's variables reach every process intact, and outrank its own.");
const RULES: [Rule; 8] =
    [ANSWERS, ACCEPTS, USABLE_PLAN, COVERS, RANKS, PORTS, ARGUMENTS, VARIABLES];

const RUN_ID: &str = "5b0a6c1e8f0d4c579f4e2d1a7c3b9e60";

/// `plain` makes the plan that the subject is given. An error means that the subject does not
/// take its settings.
pub fn test(subject: &Subject, plain: &Plugin) -> Result<Report, Error> {
    match Launcher::check(&subject.plugin, &subject.settings) {
        Err(error) if matches!(error.problem, Problem::Settings(_)) => return Err(error),
        _ => {}
    }
    let (rules, judge, own_case): (&[Rule], fn(&_, &_, &_) -> _, _) =
        match subject.plugin.delegates() {
            true => (&delegators::RULES, delegators::judge, Some(Launch::connected())),
            false => (&RULES, judge, None),
        };
    let (mut report, mut rng) = (Report::new(rules), Rng::with_seed(subject.seed));
    let drawn = iter::repeat_with(|| Launch::draw(&mut rng)).take(subject.cases);
    let (mut has_accepted, mut first_refusal) = (false, None);
    for launch in Launch::fixed().into_iter().chain(own_case).chain(drawn) {
        let Judgement { kept, breaches, refusal } = judge(subject, plain, &launch);
        has_accepted |= kept.contains(&ACCEPTS);
        let why = match &refusal {
            Some(why) => format!("it refused the job: {why}"),
            None => "it gave no plan that could be used".into(),
        };
        for &rule in rules.iter().filter(|&&rule| breaches.iter().all(|it| it.rule != rule)) {
            if kept.contains(&rule) { report.pass(rule) } else { report.skip(rule, &why) }
        }
        let is_stuck = breaches.iter().any(|breach| breach.is_slow);
        for breach @ Breach { rule, .. } in breaches {
            let retry =
                |cut: &_| judge(subject, plain, cut).breaches.into_iter().find(|b| b.rule == rule);
            report.fail(rule, || shrink(&launch, breach, retry));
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

#[derive(Default)]
struct Judgement {
    kept: Vec<Rule>,
    breaches: Vec<Breach>,
    refusal: Option<String>,
}

impl Judgement {
    /// For an answer that could be used, which has kept some rules by that alone.
    fn take(
        &mut self,
        kept: [Rule; 2],
        checks: impl IntoIterator<Item = (Rule, Result<(), String>)>,
    ) {
        self.kept.extend(kept);
        for (rule, verdict) in checks {
            match verdict {
                Ok(()) => self.kept.push(rule),
                Err(what) => self.breaches.push(rule.broken(what)),
            }
        }
    }

    /// `usable` is the rule that nonsense breaks.
    fn take_problem(&mut self, problem: Problem, usable: Rule) {
        match problem {
            Problem::Refused(why) if why.trim().is_empty() => {
                self.breaches.push(ACCEPTS.broken("it refused the job, and did not say why"));
            }
            Problem::Refused(why) => self.refusal = Some(why),
            Problem::Nonsense(why) => self.breaches.push(usable.broken(why)),
            problem => self.breaches.push((&problem).into()),
        }
    }
}

fn judge(subject: &Subject, plain: &Plugin, launch: &Launch) -> Judgement {
    let allocation = launch.allocation(subject);
    let chain = [(plain, &Map::new()), (&subject.plugin, &subject.settings)];
    let plan = chain.into_iter().try_fold(Plan::default(), |plan, (plugin, settings)| {
        Launcher::start(plugin, settings)?.revise(&allocation, RUN_ID, plan)
    });
    let mut judgement = Judgement { kept: vec![ANSWERS], ..Judgement::default() };
    match plan {
        Ok(plan) => {
            let reading = checks::Reading::of(subject, launch, &allocation, &plan);
            judgement
                .take([ACCEPTS, USABLE_PLAN], CHECKS.map(|(rule, check)| (rule, check(&reading))));
        }
        Err(error) => judgement.take_problem(error.problem, USABLE_PLAN),
    }
    judgement
}
