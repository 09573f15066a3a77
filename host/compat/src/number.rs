//! Parses numbers as people and spreadsheets write them, with either decimal mark and with grouped
//! digits.

/// These characters only ever group digits, and are never a decimal mark.
const GROUP_MARKS: [char; 7] = [' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '’', '_'];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DecimalMark {
    Point,
    Comma,
}

/// The value of a text under each decimal mark. `1,234` has two possible values, and `1,5` has one.
#[derive(Clone, Copy)]
pub(crate) struct Interpretations {
    pub with_point: Option<f64>,
    pub with_comma: Option<f64>,
}

impl Interpretations {
    pub fn of(text: &str) -> Self {
        Self { with_point: parse(text, '.', ','), with_comma: parse(text, ',', '.') }
    }

    pub fn is_number(self) -> bool {
        self.with_point.or(self.with_comma).is_some()
    }

    /// Returns the decimal mark that the text must have been written with, if only one fits.
    pub fn implied_decimal_mark(self) -> Option<DecimalMark> {
        match (self.with_point, self.with_comma) {
            (Some(_), None) => Some(DecimalMark::Point),
            (None, Some(_)) => Some(DecimalMark::Comma),
            _ => None,
        }
    }
}

fn parse(text: &str, decimal_mark: char, thousands_mark: char) -> Option<f64> {
    let is_group_mark = |c: char| c == thousands_mark || GROUP_MARKS.contains(&c);
    let finite = |text: &str| text.parse().ok().filter(|number: &f64| number.is_finite());
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        return finite(text);
    }
    let text = text.replace('−', "-");
    let (whole, fraction) = text.split_once(decimal_mark).unwrap_or((&text, ""));
    if whole.contains(is_group_mark) && !is_grouped(whole.split(is_group_mark).collect()) {
        return None;
    }
    let whole = whole.replace(is_group_mark, "");
    finite(&if fraction.is_empty() { whole } else { format!("{whole}.{fraction}") })
}

/// Returns whether the digits are validly grouped. The last group has three digits, and the middle
/// groups have three, or two in the Indian style.
fn is_grouped(groups: Vec<&str>) -> bool {
    let [first, middle @ .., last] = groups.as_slice() else { return false };
    let first = first.trim_start_matches(['-', '+']);
    let has_digits = |group: &str, count: usize| {
        group.len() == count && group.bytes().all(|byte| byte.is_ascii_digit())
    };
    (1..=3).any(|count| has_digits(first, count))
        && !first.starts_with('0')
        && [3, 2].into_iter().any(|count| middle.iter().all(|group| has_digits(group, count)))
        && has_digits(last, 3)
}
