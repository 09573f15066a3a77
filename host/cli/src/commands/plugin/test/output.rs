//! A conformance report, for people and as JSON.

use std::io;

use console::style;
use itertools::Itertools;
use schedhost_sandbox::{Description, Kind};
use schedhost_sim::conformance::{Failure, Finding, Report, Verdict};
use serde_json::{Value, json};

use crate::{
    args::Format,
    output::{
        json,
        terminal::{self, inert, say},
    },
};

pub fn print(
    plugin: &Description,
    kind: Kind,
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
            "ok": report.count(Verdict::Failed) == 0 && report.troubles.is_empty(),
            "rules": report.findings.iter().map(document).collect::<Value>(),
            "troubles": report.troubles,
        }))
    } else {
        let mut lines = vec![format!("{} {}, {kind}", plugin.name, plugin.version)];
        lines.extend(report.findings.iter().flat_map(paragraph));
        let passed = report.findings.iter().filter(|it| it.verdict() == Verdict::Passed);
        let reasons = passed.filter_map(|it| it.why_skipped.as_deref()).unique();
        lines.extend(reasons.map(|why| format!("a case was skipped: {}", inert(why))));
        let tally = [Verdict::Passed, Verdict::Failed, Verdict::Skipped]
            .map(|verdict| format!("{} {}", report.count(verdict), word(verdict)));
        lines.push(format!("rules: {}", tally.join(", ")));
        terminal::print(lines.join("\n"))
    };
    for trouble in &report.troubles {
        say(format_args!("{} {}", style("error:").for_stderr().red().bold(), inert(trouble)));
    }
    // A reader that has left must not turn a failure into a success.
    printed.or_else(
        |error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) },
    )
}

fn paragraph(finding: &Finding) -> Vec<String> {
    let Finding { rule, passed, skipped, failure, why_skipped, .. } = finding;
    let (verdict, mut details) = (finding.verdict(), Vec::new());
    match (failure, why_skipped) {
        (Some(Failure { what, case }), _) => {
            details.extend([what.clone(), "in this case:".into()]);
            details.extend(case.iter().map(|line| format!("  {line}")));
        }
        (None, Some(why)) if *passed == 0 => details.push(why.clone()),
        (None, _) => {}
    }
    let label = match verdict {
        Verdict::Passed => style(word(verdict)).green(),
        Verdict::Failed => style("FAILED").red().bold(),
        Verdict::Skipped => style(word(verdict)).yellow(),
    };
    let mut head = format!("  {label:<8} {:<17} {}", rule.name, rule.statement);
    if verdict == Verdict::Passed && *skipped > 0 {
        head += &format!(" ({skipped} of {} cases skipped)", passed + skipped);
    }
    let details = details.into_iter().map(|line| format!("{:13}{}", "", inert(&line)));
    [head].into_iter().chain(details).collect()
}

fn document(finding: &Finding) -> Value {
    let Finding { rule, passed, failed, skipped, failure, why_skipped } = finding;
    json!({
        "name": rule.name,
        "statement": rule.statement,
        "verdict": word(finding.verdict()),
        "cases": { "passed": passed, "failed": failed, "skipped": skipped },
        "failure": failure.as_ref().map(|it| json!({ "what": it.what, "case": it.case })),
        "why_skipped": why_skipped,
    })
}

fn word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Passed => "passed",
        Verdict::Failed => "failed",
        Verdict::Skipped => "skipped",
    }
}
