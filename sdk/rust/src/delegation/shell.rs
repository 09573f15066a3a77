//! Turns planned processes into shell text, which is what most external schedulers take.

use crate::launcher::Process;

/// Quotes `text` as one word that a POSIX shell reads back unchanged.
pub fn quote(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./:,+@=".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text.into();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Returns a shell line that replaces the shell with `process`, with its variables set.
///
/// Each of `fills` is a placeholder, and the name or number of the shell parameter that has its
/// value when the line runs.
pub fn exec_line(process: &Process, fills: &[(&str, String)]) -> String {
    let variables = process.env.iter().map(|(name, value)| format!("{name}={value}"));
    let words = variables.chain(process.argv.iter().cloned()).map(|word| fill(&word, fills));
    let start = if process.env.is_empty() { "exec" } else { "exec env" };
    words.fold(start.to_owned(), |line, word| line + " " + &word)
}

fn fill(word: &str, fills: &[(&str, String)]) -> String {
    let Some(found) = fills.iter().position(|(placeholder, _)| word.contains(placeholder)) else {
        return quote(word);
    };
    let (placeholder, parameter) = &fills[found];
    let between = |text: &str| match text {
        "" => String::new(),
        text => fill(text, &fills[found + 1..]),
    };
    let parts: Vec<_> = word.split(placeholder).map(between).collect();
    parts.join(&format!("\"${{{parameter}}}\""))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_shell_fills_the_placeholders_and_changes_nothing_else() {
        let script = r#"printf '<%s>' "$PEERS" "$@""#;
        let words = ["sh", "-c", script, "sh", "--at=b.invalid:1", "it's \"$1\"\n", ""];
        let mut process = Process::new(0, words);
        process.default_env("PEERS", "[b.invalid, a.invalid, b.invalid]");
        let line = exec_line(&process, &[("a.invalid", "1".into()), ("b.invalid", "2".into())]);
        let output = Command::new("sh").args(["-c", &line, "sh", "n 1", "n2"]).output().unwrap();
        let printed = String::from_utf8(output.stdout).unwrap();
        assert_eq!(printed, "<[n2, n 1, n2]><--at=n2:1><it's \"$1\"\n><>");
    }
}
