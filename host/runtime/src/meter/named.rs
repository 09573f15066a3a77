//! The value that follows a metric's name in a line, as training scripts print one.

use std::sync::LazyLock;

use regex::Regex;
use schedhost_core::{LogMetric, MetricFormat};

static VALUE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r#"(?xi) ^
        (?: ["']? \s* (?<mark> [=:] ) \s* | \s+ )
        (?: [\w.]+ \( )? ["']?                      # tensor(0.3), np.float32(0.3), '0.3'
        (?<number> [-+−]? (?:
            (?: [1-9][0-9]{0,2} (?: ,[0-9]{3} )+ \b (?: \.[0-9]+ )? | [0-9]+ \.? [0-9]* | \.[0-9]+ )
            (?: e [-+]? [0-9]+ )?
            | (?: nan | inf (?:inity)? ) \b
        ) )
        (?: (?<percent> \s? % ) | / (?<whole> [0-9]+ ) )?"#,
    )
    .expect("the pattern is valid")
});

/// The last value that `line` gives `metric`, which is not finite if the job printed it so.
/// `all` are the job's metrics: where `val loss` is one of them, it is no `loss`.
pub(super) fn value(line: &str, metric: &LogMetric, all: &[LogMetric]) -> Option<f64> {
    line.rmatch_indices(&metric.name).find_map(|(start, name)| {
        let (through, rest) = line.split_at(start + name.len());
        let is_longer = |other: &LogMetric| other.name.len() > name.len();
        let is_tail = line[..start].ends_with(|c: char| c.is_alphanumeric() || "_-/.".contains(c))
            || all.iter().any(|other| is_longer(other) && through.ends_with(&other.name));
        if is_tail { None } else { number(rest, metric.format) }
    })
}

fn number(rest: &str, format: MetricFormat) -> Option<f64> {
    let found = VALUE.captures(rest)?;
    let text = found["number"].replace(',', "").replace('−', "-");
    let percent = found.name("percent").map(|_| 100.0);
    // With only a space before it, a whole number is more often prose: "loss 3 times".
    let is_whole = text.trim_end_matches('.').parse::<i64>().is_ok();
    if is_whole && percent.is_none() && found.name("mark").is_none() {
        return None;
    }
    let whole = percent.or(found.name("whole").and_then(|whole| whole.as_str().parse().ok()));
    let value: f64 = text.parse().ok()?;
    Some(value / whole.filter(|_| format == MetricFormat::Percentage).unwrap_or(1.0))
}
