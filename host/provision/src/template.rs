//! Fills in the `{placeholders}` in a command's arguments and environment variables.

use std::{ffi::OsString, iter};

enum Piece<'a> {
    Text(&'a str),
    Placeholder(&'a str),
}

/// Splits a word into text and placeholders. A brace that starts no placeholder is text, and so is
/// `{{`, which leaves Go templates unchanged.
fn pieces(mut rest: &str) -> impl Iterator<Item = Piece<'_>> {
    iter::from_fn(move || {
        let first = rest.chars().next()?;
        if let Some((name, after)) = leading_placeholder(rest) {
            rest = after;
            return Some(Piece::Placeholder(name));
        }
        let (text, after) =
            rest.split_at(if rest.starts_with("{{") { 2 } else { first.len_utf8() });
        rest = after;
        Some(Piece::Text(text))
    })
}

fn leading_placeholder(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('{')?;
    let end = text.find(|c: char| !matches!(c, 'a'..='z' | '0'..='9' | '_' | '-'))?;
    let (name, after) = text.split_at(end);
    name.starts_with(|c: char| c.is_ascii_lowercase()).then_some((name, after.strip_prefix('}')?))
}

pub fn placeholders(word: &str) -> impl Iterator<Item = &str> {
    pieces(word).filter_map(|piece| match piece {
        Piece::Text(_) => None,
        Piece::Placeholder(name) => Some(name),
    })
}

/// Replaces the placeholders in `word`. Values are not searched for further placeholders, and a
/// value that would turn the word into an option is an error.
pub fn fill(
    word: &str,
    value_of: impl Fn(&str) -> Result<OsString, String>,
) -> Result<OsString, String> {
    let mut filled = OsString::new();
    for piece in pieces(word) {
        match piece {
            Piece::Text(text) => filled.push(text),
            Piece::Placeholder(name) => filled.push(value_of(name)?),
        }
    }
    if filled.as_encoded_bytes().starts_with(b"-") && !word.starts_with('-') {
        return Err(format!("{word} would become {filled:?}, which begins with a hyphen"));
    }
    Ok(filled)
}
