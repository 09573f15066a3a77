//! Rules, and how a plugin fared under each.

use schedhost_sandbox::Problem;

use super::ANSWERS;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rule {
    pub name: &'static str,
    pub statement: &'static str,
}

impl Rule {
    pub(super) const fn new(name: &'static str, statement: &'static str) -> Self {
        Self { name, statement }
    }

    pub(super) fn broken(self, what: impl Into<String>) -> Breach {
        Breach { rule: self, what: what.into(), is_slow: false }
    }
}

/// A rule that was broken in some case, and how.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Breach {
    pub rule: Rule,
    pub what: String,
    /// Whether each further try would wait out the sandbox's time limit.
    pub is_slow: bool,
}

impl From<&Problem> for Breach {
    fn from(problem: &Problem) -> Self {
        let is_slow = matches!(problem, Problem::Timeout(_));
        Self { is_slow, ..ANSWERS.broken(format!("it {problem}")) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    /// What the plugin did.
    pub what: String,
    /// The smallest case found in which it does so, a fact a line.
    pub case: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub rule: Rule,
    /// How many cases kept it, broke it, and could not tell.
    pub passed: usize,
    pub failed: usize,
    pub skipped: usize,
    /// The first failure.
    pub failure: Option<Failure>,
    /// Why the first skipped case was.
    pub why_skipped: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Passed,
    Failed,
    /// No case could tell.
    Skipped,
}

impl Finding {
    pub fn verdict(&self) -> Verdict {
        match (self.failed, self.passed) {
            (1.., _) => Verdict::Failed,
            (0, 1..) => Verdict::Passed,
            (0, 0) => Verdict::Skipped,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    /// One for each rule of the plugin's kind.
    pub findings: Vec<Finding>,
    /// What kept the suite from its work, through no fault of the plugin's that it could name.
    pub troubles: Vec<String>,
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
        Self { findings: rules.iter().map(untried).collect(), troubles: Vec::new() }
    }

    pub fn count(&self, verdict: Verdict) -> usize {
        self.findings.iter().filter(|finding| finding.verdict() == verdict).count()
    }

    pub(super) fn pass(&mut self, rule: Rule) {
        self.of(rule).for_each(|finding| finding.passed += 1);
    }

    pub(super) fn skip(&mut self, rule: Rule, why: &str) {
        for finding in self.of(rule) {
            finding.skipped += 1;
            finding.why_skipped.get_or_insert_with(|| why.to_owned());
        }
    }

    /// Skips each rule that no case has come to.
    pub(super) fn skip_untried(&mut self, why: &str) {
        for finding in self.findings.iter_mut().filter(|f| f.passed + f.failed + f.skipped == 0) {
            (finding.skipped, finding.why_skipped) = (1, Some(why.to_owned()));
        }
    }

    /// `failure` is worked out for the rule's first breach alone.
    pub(super) fn fail(&mut self, rule: Rule, failure: impl FnOnce() -> Failure) {
        if let Some(finding) = self.of(rule).next() {
            finding.failed += 1;
            finding.failure.get_or_insert_with(failure);
        }
    }

    fn of(&mut self, rule: Rule) -> impl Iterator<Item = &mut Finding> {
        self.findings.iter_mut().filter(move |finding| finding.rule == rule)
    }
}
