//! Quotes text for the shell. This is the one place where text becomes shell syntax.

use std::borrow::Cow;

use itertools::Itertools;

/// Returns one word that a POSIX shell reads back as exactly `text`.
pub(crate) fn quote(text: &str) -> Cow<'_, str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./:,+@".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text.into();
    }
    format!("'{}'", text.replace('\'', r"'\''")).into()
}

/// Returns `argv` as one would type it in a shell.
pub fn command_line(argv: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    argv.into_iter().map(|word| quote(word.as_ref()).into_owned()).join(" ")
}
