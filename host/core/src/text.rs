/// A machine's or a plugin's text, cut to `most` characters and made safe for a terminal.
pub fn one_line(text: &str, most: usize) -> String {
    text.chars().take(most).map(|c| if is_control(c) { ' ' } else { c }).collect()
}

/// Whether a terminal acts on it. That includes the marks that reorder or break a line.
pub fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Such as `1 GPU` or `2 GPUs`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
