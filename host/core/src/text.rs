/// A machine's or a plugin's text, cut to `most` characters and made safe for a terminal.
pub fn one_line(text: &str, most: usize) -> String {
    text.chars().take(most).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
