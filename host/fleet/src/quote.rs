//! Quotes text for the shell. This is the one place where text becomes shell syntax.

use std::{borrow::Cow, os::unix::ffi::OsStrExt, path::Path};

use itertools::Itertools;

/// Returns one word that a POSIX shell reads back as exactly `text`.
pub(crate) fn quote(text: &str) -> Cow<'_, str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./:,+@".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text.into();
    }
    format!("'{}'", text.replace('\'', r"'\''")).into()
}

/// Quotes a path, which need not be UTF-8, as one word.
pub(crate) fn quote_path(path: &Path) -> String {
    let piece = |chunk: std::str::Utf8Chunk| {
        let invalid_bytes =
            chunk.invalid().iter().map(|byte| format!(r#""$(printf '\{byte:o}')""#));
        format!("{}{}", quote(chunk.valid()), invalid_bytes.format(""))
    };
    path.as_os_str().as_bytes().utf8_chunks().map(piece).collect()
}

/// Returns `argv` as one would type it in a shell.
pub fn command_line(argv: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    argv.into_iter().map(|word| quote(word.as_ref()).into_owned()).join(" ")
}

/// Quotes a pattern as one word in which only `*` and `?` are special.
pub(crate) fn glob(pattern: &str) -> String {
    let piece = |piece: &str| {
        let literal = piece.trim_end_matches(['*', '?']);
        format!("{}{}", quote(literal), &piece[literal.len()..])
    };
    pattern.split_inclusive(['*', '?']).map(piece).collect()
}

/// Returns lines that export the variables. Their names were checked when the job was accepted.
pub(crate) fn exports<'a>(variables: impl IntoIterator<Item = (&'a String, &'a String)>) -> String {
    variables
        .into_iter()
        .map(|(name, value)| format!("export {}={}\n", quote(name), quote(value)))
        .join("")
}

/// Works like `format!`, but quotes each positional argument as one shell word.
macro_rules! sh {
    ($template:literal $(, $word:expr)* $(,)?) => {
        format!($template $(, $crate::quote::quote(&$word.to_string()))*)
    };
}
pub(crate) use sh;
