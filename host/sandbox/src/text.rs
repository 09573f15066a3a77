//! Makes a plugin's text safe to show.

pub(crate) const MAX_TEXT_CHARS: usize = 2000;

/// Returns a plugin's text as one line of limited length that is safe to print to a terminal.
pub(crate) fn sanitize(text: &str) -> String {
    schedhost_core::one_line(text, MAX_TEXT_CHARS)
}
