//! Helpers for text that is shown to users.

/// Cuts untrusted text to `most` characters, and replaces its control characters with spaces so
/// that it is safe to print.
pub fn one_line(text: &str, most: usize) -> String {
    text.chars().take(most).map(|c| if is_control(c) { ' ' } else { c }).collect()
}

/// Returns whether a terminal would act on `c`. That includes the Unicode marks that reorder or
/// break a line.
pub fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Formats a count with its noun, such as `1 GPU` or `2 GPUs`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Returns ` (detail)`, to append to a sentence, or nothing if there is no detail.
pub(crate) fn in_parentheses(detail: &str) -> String {
    if detail.is_empty() { String::new() } else { format!(" ({detail})") }
}
