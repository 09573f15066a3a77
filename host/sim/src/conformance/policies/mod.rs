//! Placement and acquisition policies, in seeded scenarios on the real scheduler.

mod case;
mod draw;
mod run;
mod scenario;

use std::iter;

use fastrand::Rng;
use schedhost_sandbox::{Error, Kind, Plugin, Problem};

use self::{run::Run, scenario::Scenario};
use super::{
    ANSWERS, Report, Rule, Subject,
    report::Breach,
    shrink::{shrink, with},
};

const KNOWN_IDS: Rule = Rule::new(
    "known-ids",
    "It names only jobs, machines, offers and rentals that it was told of, and that still apply.",
);
const WHOLE_GANGS: Rule = Rule::new(
    "whole-gangs",
    "It starts a job with every slot that it requires, and fills only vacant slots, once each.",
);
const VACANT_SLOTS: Rule =
    Rule::new("vacant-slots", "It rents and assigns machines only for slots that have none.");
const CAPACITY: Rule = Rule::new(
    "capacity",
    "It puts a member only where the CPUs, memory and suitable devices that it needs are free.",
);
const ALLOWED_MACHINES: Rule = Rule::new(
    "allowed-machines",
    "It keeps a job to the machines that it names, and other jobs off reserved machines.",
);
const BUDGET: Rule = Rule::new("budget", "It rents no more than the budget allows.");
const PROGRESS: Rule = Rule::new(
    "progress",
    "Every job that could run does, and ends within a day of simulated time.",
);
const RELEASES: Rule =
    Rule::new("releases", "It gives every rental back within a day of the last job's end.");
const SETTLES: Rule = Rule::new(
    "settles",
    "It comes to rest, and does not answer its own answers or ask to be woken without end.",
);
const REPEATABLE: Rule = Rule::new(
    "repeatable",
    "The same input gives the same answers, whatever its clocks and random numbers say.",
);
const RESTART: Rule =
    Rule::new("restart", "A fresh instance that is told the present state carries on as soundly.");

/// The rules that one undisturbed run tries.
const PLACEMENT: &[Rule] =
    &[ANSWERS, KNOWN_IDS, WHOLE_GANGS, CAPACITY, ALLOWED_MACHINES, PROGRESS, SETTLES];
const ACQUISITION: &[Rule] =
    &[ANSWERS, KNOWN_IDS, VACANT_SLOTS, CAPACITY, BUDGET, PROGRESS, RELEASES, SETTLES];

/// How many steps may go into one failure. Past that it is shrunk no more, and the test ends.
const EFFORT: usize = 15_000;

/// Tests a policy of either kind. An acquisition policy works beside `placement`. An error means
/// that the subject does not take its settings.
pub fn test(subject: &Subject, placement: &Plugin) -> Result<Report, Error> {
    let rents = subject.plugin.kind() == Kind::Acquisition;
    let basic = if rents { ACQUISITION } else { PLACEMENT };
    let rules = [basic, &[REPEATABLE, RESTART]].concat();
    let (mut report, mut trial) = (Report::new(&rules), Trial { subject, placement, steps: 0 });
    match run::start(subject, placement) {
        Err(error) if matches!(error.problem, Problem::Settings(_)) => return Err(error),
        _ => {}
    }

    let mut rng = Rng::with_seed(subject.seed);
    let drawn = iter::repeat_with(|| draw::scenario(&mut rng, rents)).take(subject.cases);
    let mut is_stuck = false;
    for scenario in draw::fixed(rents).into_iter().chain(drawn) {
        if is_stuck {
            rules.iter().for_each(|&rule| report.skip(rule, "an earlier failure took too long"));
            continue;
        }
        let limit = trial.steps + EFFORT;
        let breach = trial.judge(&scenario);
        let broken = breach.as_ref().map(|breach| breach.rule);
        for &rule in rules.iter().filter(|&&rule| Some(rule) != broken) {
            match broken {
                // Those two are tried only once all that comes before them has held.
                Some(other) if other != RESTART && (other != REPEATABLE || rule == RESTART) => {
                    report.skip(rule, &format!("the case ended when it broke `{}`", other.name));
                }
                _ if rule == PROGRESS && !scenario.can_pay() => {}
                _ => report.pass(rule),
            }
        }
        if let Some(breach) = breach {
            is_stuck = breach.is_slow;
            let retry = |cut: &_| if trial.steps < limit { trial.judge(cut) } else { None };
            let scenario = if breach.rule == RESTART { scenario } else { undisturbed(&scenario) };
            report.fail(breach.rule, || shrink(&scenario, breach, retry));
            is_stuck |= trial.steps >= limit;
        }
    }
    Ok(report)
}

fn undisturbed(scenario: &Scenario) -> Scenario {
    with(scenario, |scenario| scenario.restarts.clear())
}

struct Trial<'a> {
    subject: &'a Subject,
    placement: &'a Plugin,
    /// The work that all runs so far have taken.
    steps: usize,
}

impl Trial<'_> {
    /// Runs the scenario without its restarts, then so again, and then with them.
    fn judge(&mut self, scenario: &Scenario) -> Option<Breach> {
        let (subject, calm) = (self.subject, undisturbed(scenario));
        let first = self.run(subject, &calm);
        if first.breach.is_some() {
            return first.breach;
        }

        let twin = Subject { plugin: subject.plugin.reseeded(1), ..subject.clone() };
        let second = self.run(&twin, &calm);
        if second.answers != first.answers {
            let alike = iter::zip(&first.answers, &second.answers).take_while(|(a, b)| a == b);
            let alike = alike.count();
            let said = |run: &Run| run.answers.get(alike).cloned().unwrap_or("no more".into());
            let (one, other) = (said(&first), said(&second));
            return Some(REPEATABLE.broken(format!("one run said {one}, and the next {other}")));
        }

        if scenario.restarts.is_empty() {
            return None;
        }
        let breach = self.run(subject, scenario).breach?;
        let what = format!("{}; without the restart it keeps `{}`", breach.what, breach.rule.name);
        Some(Breach { rule: RESTART, what, ..breach })
    }

    fn run(&mut self, subject: &Subject, scenario: &Scenario) -> Run {
        let run = run::run(subject, self.placement, scenario);
        self.steps += run.steps + run.answers.len();
        run
    }
}
