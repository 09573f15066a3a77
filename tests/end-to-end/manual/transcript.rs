//! Compares the output that a page shows with the output that its command gave.

use std::sync::LazyLock;

use itertools::Itertools;
use regex::Regex;

/// Matches what differs from run to run: a hash, whether a detached job has started yet, or a
/// number with its unit, since a slow run says "1.2s" where a quick one says "900ms".
static VARYING: LazyLock<Regex> = LazyLock::new(|| {
    let unit = r"( ?(µs|ms|s|min|m|h|B|[kKMGT]i?B)\b)?";
    let number = format!(r"\d+([.,]\d+)*(e-?\d+)?{unit}");
    Regex::new(&format!(r"\b[0-9a-f]{{6,}}\b|is (queued|running)$|{number}( {number})*")).unwrap()
});

#[derive(Clone, Copy)]
pub enum Numbers {
    MayDiffer,
    MustMatch,
}

/// Returns the lines of `shown` that are not in `printed`. The order does not count, because the
/// lines of jobs that run at the same time are mixed.
pub fn missing_lines<'a>(shown: &'a str, printed: &str, numbers: Numbers) -> Vec<&'a str> {
    let normalize = |line: &str| {
        let line = line.split_whitespace().join(" ");
        match numbers {
            Numbers::MayDiffer => VARYING.replace_all(&line, "N").into_owned(),
            Numbers::MustMatch => line,
        }
    };
    let printed = printed.lines().map(normalize).collect_vec();
    let was_printed = |line: &str| {
        let parts = normalize(line).split("...").map(|part| regex::escape(part.trim())).join(".*");
        let pattern = Regex::new(&format!("^{parts}$")).unwrap();
        printed.iter().any(|line| pattern.is_match(line))
    };
    shown.lines().filter(|line| !["", "..."].contains(&line.trim()) && !was_printed(line)).collect()
}

#[test]
fn numbers_spacing_and_order_may_differ_but_words_may_not() {
    let printed = "ID  STATE\n12  failed after 900 ms\nSaved /tmp/a/model in 1m 3s, as 3fa9c2d1\n";
    let same = "Saved ... in 0.2 s, as 00ffee11\n...\n\nID   STATE\n7    failed after 1.5 s";
    assert_eq!(missing_lines(same, printed, Numbers::MayDiffer), Vec::<&str>::new());
    let different = "ID STATE\n7 succeeded after 1.5 s\nID\nWrote ...";
    assert_eq!(
        missing_lines(different, printed, Numbers::MayDiffer),
        ["7 succeeded after 1.5 s", "ID", "Wrote ..."]
    );
}

#[test]
fn numbers_can_be_required_to_match() {
    let missing = missing_lines("fifo  40\nlas  41", "fifo 40\nlas 40", Numbers::MustMatch);
    assert_eq!(missing, ["las  41"]);
}
