//! The rules of the conformance suite, and the report of a plugin's results under each rule.

use schedhost_sandbox::Problem;

/// This rule applies to every kind of plugin.
pub(super) const ANSWERS: Rule =
    Rule::new("answers", "It answers every call without crashing, within the sandbox's limits.");

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rule {
    pub name: &'static str,
    pub statement: &'static str,
}

impl Rule {
    pub(super) const fn new(name: &'static str, statement: &'static str) -> Self {
        Self { name, statement }
    }

    pub(super) fn broken(self, what: impl Into<String>) -> Violation {
        Violation { rule: self, what: what.into(), timed_out: false }
    }
}

/// A rule that was broken in some case, and how.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Violation {
    pub rule: Rule,
    pub what: String,
    /// Whether the plugin timed out, so that each retry would take the sandbox's whole time limit.
    pub timed_out: bool,
}

impl From<&Problem> for Violation {
    fn from(problem: &Problem) -> Self {
        let timed_out = matches!(problem, Problem::Timeout(_));
        Self { timed_out, ..ANSWERS.broken(format!("it {problem}")) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    /// What the plugin did.
    pub what: String,
    /// The smallest failing case that was found, described with one fact per line.
    pub case: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub rule: Rule,
    /// How many cases passed. The next two fields count the failed and the inconclusive cases.
    pub passed: usize,
    pub failed: usize,
    pub skipped: usize,
    /// The first failure.
    pub failure: Option<Failure>,
    /// The reason why the first skipped case was skipped.
    pub why_skipped: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RuleOutcome {
    Passed,
    Failed,
    /// No case was conclusive.
    Skipped,
}

impl Finding {
    pub fn verdict(&self) -> RuleOutcome {
        match (self.failed, self.passed) {
            (1.., _) => RuleOutcome::Failed,
            (0, 1..) => RuleOutcome::Passed,
            (0, 0) => RuleOutcome::Skipped,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    /// One finding for each rule that applies to the plugin's kind.
    pub findings: Vec<Finding>,
    /// The problems that kept the suite from running, and that it cannot blame on the plugin.
    pub blockers: Vec<String>,
}

impl Report {
    pub(super) fn new(rules: &[Rule]) -> Self {
        let untried = |&rule| Finding {
            rule,
            passed: 0,
            failed: 0,
            skipped: 0,
            failure: None,
            why_skipped: None,
        };
        Self { findings: rules.iter().map(untried).collect(), blockers: Vec::new() }
    }

    pub fn count(&self, verdict: RuleOutcome) -> usize {
        self.findings.iter().filter(|finding| finding.verdict() == verdict).count()
    }

    pub(super) fn pass(&mut self, rule: Rule) {
        for finding in self.findings_for(rule) {
            finding.passed += 1;
        }
    }

    pub(super) fn skip(&mut self, rule: Rule, why: &str) {
        for finding in self.findings_for(rule) {
            finding.skipped += 1;
            finding.why_skipped.get_or_insert_with(|| why.to_owned());
        }
    }

    /// Marks each rule that no case has reached as skipped.
    pub(super) fn skip_untried(&mut self, why: &str) {
        for finding in self.findings.iter_mut().filter(|f| f.passed + f.failed + f.skipped == 0) {
            finding.skipped = 1;
            finding.why_skipped = Some(why.to_owned());
        }
    }

    /// Counts a violation of `rule`. `failure` is called only for the rule's first violation.
    pub(super) fn fail(&mut self, rule: Rule, failure: impl FnOnce() -> Failure) {
        if let Some(finding) = self.findings_for(rule).next() {
            finding.failed += 1;
            finding.failure.get_or_insert_with(failure);
        }
    }

    fn findings_for(&mut self, rule: Rule) -> impl Iterator<Item = &mut Finding> {
        self.findings.iter_mut().filter(move |finding| finding.rule == rule)
    }
}
