//! Prints a conformance report, as text or as JSON.

use std::io;

use console::style;
use itertools::Itertools;
use schedhost_sandbox::{Description, PluginKind};
use schedhost_sim::conformance::{Failure, Finding, Report, RuleOutcome};
use serde_json::{Value, json};

use crate::{
    args::Format,
    output::{
        json,
        terminal::{self, sanitize, say},
    },
};

pub fn print(
    plugin: &Description,
    kind: PluginKind,
    seed: u64,
    report: &Report,
    format: Format,
) -> io::Result<()> {
    let printed = if format.json {
        json::print(&json!({
            "name": plugin.name,
            "kind": kind.interface(),
            "version": plugin.version,
            "seed": seed,
            "ok": report.count(RuleOutcome::Failed) == 0 && report.blockers.is_empty(),
            "rules": report.findings.iter().map(document).collect::<Value>(),
            "troubles": report.blockers,
        }))
    } else {
        let mut lines = vec![format!("{} {}, {kind}", plugin.name, plugin.version)];
        lines.extend(report.findings.iter().flat_map(paragraph));
        let passed =
            report.findings.iter().filter(|finding| finding.verdict() == RuleOutcome::Passed);
        let reasons = passed.filter_map(|finding| finding.why_skipped.as_deref()).unique();
        lines.extend(reasons.map(|why| format!("a case was skipped: {}", sanitize(why))));
        let tally = [RuleOutcome::Passed, RuleOutcome::Failed, RuleOutcome::Skipped]
            .map(|verdict| format!("{} {}", report.count(verdict), word(verdict)));
        lines.push(format!("rules: {}", tally.join(", ")));
        terminal::print(lines.join("\n"))
    };
    for blocker in &report.blockers {
        say(format_args!("{} {}", style("error:").for_stderr().red().bold(), sanitize(blocker)));
    }
    terminal::ignore_closed_pipe(printed)
}

fn paragraph(finding: &Finding) -> Vec<String> {
    let Finding { rule, passed, skipped, failure, why_skipped, .. } = finding;
    let verdict = finding.verdict();
    let mut details = Vec::new();
    match (failure, why_skipped) {
        (Some(Failure { what, case }), _) => {
            details.extend([what.clone(), "in this case:".into()]);
            details.extend(case.iter().map(|line| format!("  {line}")));
        }
        (None, Some(why)) if *passed == 0 => details.push(why.clone()),
        (None, _) => {}
    }
    let label = match verdict {
        RuleOutcome::Passed => style(word(verdict)).green(),
        RuleOutcome::Failed => style("FAILED").red().bold(),
        RuleOutcome::Skipped => style(word(verdict)).yellow(),
    };
    let mut head = format!("  {label:<8} {:<17} {}", rule.name, rule.statement);
    if verdict == RuleOutcome::Passed && *skipped > 0 {
        head += &format!(" ({skipped} of {} cases skipped)", passed + skipped);
    }
    let details = details.into_iter().map(|line| format!("{:13}{}", "", sanitize(&line)));
    [head].into_iter().chain(details).collect()
}

fn document(finding: &Finding) -> Value {
    let Finding { rule, passed, failed, skipped, failure, why_skipped } = finding;
    let failure =
        failure.as_ref().map(|failure| json!({ "what": failure.what, "case": failure.case }));
    json!({
        "name": rule.name,
        "statement": rule.statement,
        "verdict": word(finding.verdict()),
        "cases": { "passed": passed, "failed": failed, "skipped": skipped },
        "failure": failure,
        "why_skipped": why_skipped,
    })
}

fn word(verdict: RuleOutcome) -> &'static str {
    match verdict {
        RuleOutcome::Passed => "passed",
        RuleOutcome::Failed => "failed",
        RuleOutcome::Skipped => "skipped",
    }
}
