//! Parses `schedhost: progress=40/100 throughput=12.5`, which may appear anywhere in a line.

const MARK: &str = "schedhost:";

/// Returns the metrics in `line`. Invalid values are skipped, because a log has other readers and
/// may hold anything.
pub(super) fn metrics(line: &str) -> impl Iterator<Item = (&'static str, f64)> {
    let rest = line.split_once(MARK).map_or("", |(_, rest)| rest);
    rest.split_whitespace().filter_map(|word| match word.trim_end_matches(',').split_once('=')? {
        ("progress", text) => Some(("progress", fraction(text)?)),
        ("throughput", text) => Some(("throughput", amount(text)?)),
        _ => None,
    })
}

/// Parses a fraction that is written as `0.4`, `40%` or `40/100`.
fn fraction(text: &str) -> Option<f64> {
    let percent = text.strip_suffix('%').map(|part| (part, "100"));
    let (part, whole) = percent.or(text.split_once('/')).unwrap_or((text, "1"));
    Some(amount(part)? / amount(whole)?).filter(|fraction| (0.0..=1.0).contains(fraction))
}

fn amount(text: &str) -> Option<f64> {
    text.parse().ok().filter(|amount| (0.0..f64::INFINITY).contains(amount))
}
