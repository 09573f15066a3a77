//! Parses the number that follows a metric's name, in the forms that programs print.

use std::sync::LazyLock;

use regex::Regex;
use schedhost_core::{LogMetric, MetricFormat};

use super::text::{excerpt, is_counter, pattern};

/// A message that says why a metric has no value, and what to do about it.
pub(crate) type Ambiguity = String;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Number {
    /// The value, which is NaN or infinite if the job printed that.
    pub value: f64,
    /// The unit of time or size that the value was printed with.
    pub unit: Option<String>,
}

/// Matches the text between a name and its value, and the value's digits with their separators.
static START: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"(?x) ^
        (?: ["']? \s* (?<mark> [=:|│┃] ) \s* | (?<gap> \s+ ) )
        (?: [A-Za-z][\w.]* \( \[? )? ["']?          # tensor(0.3), np.float32(0.3), '0.3'
        (?<digits> [-+−]? (?:
            \.? [0-9]+ (?: [.,_:'’\u{a0}\u{202f}] [0-9]+ )* (?: \.? [eE] [-+]? [0-9]+ )?
            | (?i: nan | inf (?:inity)? ) \b
        ) )"#,
    )
});

/// Matches the text that may follow the digits and change their meaning.
static SUFFIX: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"(?x) ^ (?:
          \x20? (?<percent> % )
        | (?: \x20* / \x20* | \x20 (?: out \x20 )? of \x20 ) (?<whole> [0-9]+ (?: [.,_] [0-9]+ )* %? )
        | (?<scale> [kKMGBTm] ) (?: $ | [^\w=:] )
        | \x20 (?<spaced_scale> [kKMB] ) (?: \s* (?: $ | [,;|│)\]] ) | \x20 (?: tok | param | sam ) )
        | \x20 (?<scale_word> thousand | million | billion ) \b
        | (?<more> (?: [-–] | [A-Za-z]{1,3} | \x20? [x×*] \x20? ) [0-9] | \x20 [0-9]{3} (?: $ | [\s,;] ) )
        | \x20? (?<unit> [nuµμm]?s | secs? | min | h | [kKMGT] (?: i?B | F | FLOP[sS]? | Hz ) ) (?: $ | [^\w=:] )
        | (?<unknown_scale> [kKMGTBbm] [A-Za-z]{0,5} ) (?: $ | [^\w=:] )
        )"#,
    )
});

/// Matches a further value in the same row of a table.
static NEXT_CELL: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^%?(?:\s*[|│┃]\s*|\s{2,}|\t)([-+]?[0-9][-+0-9.e]*)%?\s*(?:$|[|│┃]|\s\s)")
});

/// Reads the value at the start of `text`, which follows the metric's name in `line`.
pub(super) fn after_name(
    text: &str,
    line: &str,
    metric: &LogMetric,
) -> Option<Result<Number, Ambiguity>> {
    let start = START.captures(text)?;
    let digits = start.name("digits")?;
    let rest = &text[digits.end()..];
    let digits = digits.as_str();
    if start.name("gap").is_some() && is_prose(digits, rest) {
        return None;
    }
    let is_in_table = match start.name("mark") {
        Some(mark) => !["=", ":"].contains(&mark.as_str()),
        None => &start["gap"] != " ",
    };
    let next_cell = NEXT_CELL.captures(rest).filter(|_| is_in_table);
    // A count beside a score, as in scikit-learn's reports, is not a second score.
    let has_second_value = next_cell
        .is_some_and(|next| next[1] != *digits && next[1].contains('.') == digits.contains('.'));
    let number = if has_second_value {
        Err("has several columns; print each under its own name")
    } else {
        read(digits, rest, line, metric)
    };
    Some(number.map_err(|problem| {
        let shown = text.trim_end().chars().take(60).collect::<String>();
        let shown = shown.split_whitespace().collect::<Vec<_>>().join(" ");
        let space = if text.starts_with(' ') { " " } else { "" };
        format!("`{}{space}{}` {problem}", metric.name, excerpt(&shown))
    }))
}

/// Returns whether the digits are part of a sentence. A whole number with only a space before it
/// often is, as in "the loss 3 times".
fn is_prose(digits: &str, rest: &str) -> bool {
    let ends_field = rest.trim_end().is_empty()
        || rest.starts_with("  ")
        || rest.trim_start().starts_with([',', ';', '|']);
    digits.parse::<i64>().is_ok() && !ends_field && !SUFFIX.is_match(rest)
}

fn read(digits: &str, rest: &str, line: &str, metric: &LogMetric) -> Result<Number, &'static str> {
    let suffix = SUFFIX.captures(rest);
    let part =
        |name| suffix.as_ref().and_then(|suffix| suffix.name(name)).map(|found| found.as_str());
    let counts_things = is_counter(&metric.name) || names_a_count(&metric.name);
    let commas_group = digits.contains(',')
        && (counts_things || part("whole").is_some() || has_decimal_point(line));
    let value = parse(digits, commas_group)?;
    let is_percentage = metric.format == MetricFormat::Percentage;

    let value = if part("percent").is_some() && is_percentage {
        shift(value, -2)
    } else if let Some(whole) = part("whole") {
        fraction(value, whole, metric)?
    } else if let Some(scale) =
        ["scale", "spaced_scale", "scale_word", "unknown_scale"].into_iter().find_map(part)
    {
        let exponent = match scale {
            "k" | "K" | "thousand" => 3,
            "M" | "million" => 6,
            "G" | "billion" => 9,
            "B" if counts_things || value.fract() != 0.0 => 9,
            "T" => 12,
            _ => return Err("has a suffix with several meanings; print a plain number"),
        };
        shift(value, exponent)
    } else if let Some(more) = part("more") {
        let is_own_number = more.starts_with(' ')
            && more[1..].starts_with(|c: char| c.is_ascii_digit())
            && (digits.len() > 3 || digits.contains('.'));
        if !is_own_number {
            return Err(NOT_ONE_NUMBER);
        }
        value
    } else {
        value
    };
    Ok(Number { value, unit: part("unit").map(str::to_owned) })
}

const NOT_ONE_NUMBER: &str =
    "could be read as more than one number; print a plain one, as in 1234.5";

/// Parses digits with their separators. `commas_group` says that this line is known to use a comma
/// only as a thousands separator.
fn parse(digits: &str, commas_group: bool) -> Result<f64, &'static str> {
    static GROUPED: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r"^[-+]?[1-9][0-9]{0,2}(?:[,'’\u{a0}\u{202f}][0-9]{3})+(?:\.[0-9]+)?$")
    });
    static CLOCK: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"^([0-9]+):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)$"));
    let number = |text: &str| text.parse::<f64>().map_err(|_| NOT_ONE_NUMBER);

    let digits = digits.replace('−', "-").replace('_', "");
    if let Ok(value) = number(&digits) {
        return Ok(value);
    }
    if let Some(clock) = CLOCK.captures(&digits) {
        return Ok(number(&clock[1])? * 3600.0 + number(&clock[2])? * 60.0 + number(&clock[3])?);
    }
    let with_decimal_comma = number(&digits.replacen(',', ".", 1));
    if GROUPED.is_match(&digits) {
        if with_decimal_comma.is_ok() && !commas_group {
            return Err(
                "could have a decimal comma or a thousands separator; print it with neither",
            );
        }
        return number(&digits.replace([',', '\'', '’', '\u{a0}', '\u{202f}'], ""));
    }
    // On a line that has decimal points, `1,5` could also be a list of two values.
    if commas_group && !digits.trim_start_matches('-').starts_with("0,") {
        return Err(NOT_ONE_NUMBER);
    }
    with_decimal_comma
}

fn fraction(part: f64, whole: &str, metric: &LogMetric) -> Result<f64, &'static str> {
    if metric.format == MetricFormat::Raw && is_counter(&metric.name) {
        return Ok(part);
    }
    let is_share = |whole: &f64| part.fract() == 0.0 && whole.fract() == 0.0 && part <= *whole;
    let whole = parse(whole, true).ok().filter(is_share);
    match (whole, metric.format) {
        (Some(whole), MetricFormat::Percentage) => Ok(part / whole),
        (Some(_), MetricFormat::Raw) => {
            Err("could be a count or a share; add :PERCENTAGE to the metric's name for the share")
        }
        (None, _) => Err("has two values; print each under its own name"),
    }
}

/// Multiplies by a power of ten in decimal, so that `1.1k` is exactly 1100.
fn shift(value: f64, exponent: i32) -> f64 {
    format!("{value}e{exponent}").parse().unwrap_or(value)
}

fn names_a_count(name: &str) -> bool {
    let name = name.to_lowercase();
    ["tok", "param", "sample", "example", "count", "seen"].iter().any(|word| name.contains(word))
}

fn has_decimal_point(line: &str) -> bool {
    static DECIMAL: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"[=:\s][-+]?[0-9]+\.[0-9]+(?:$|[^.0-9])"));
    line.contains('.') && DECIMAL.is_match(line)
}
