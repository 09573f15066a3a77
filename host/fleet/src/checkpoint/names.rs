//! Compares and formats the names of a checkpoint's files. The agent shares the rules that classify
//! them.

use std::path::Path;

use itertools::Itertools;
pub(super) use schedhost_protocol::checkpoint_names::{
    is_ambiguous_log, is_essential, is_in_numbered_save, is_log, is_temporary, is_trainer_state,
    is_weights, may_be_unchanged_by_a_save, save_number,
};

/// Replaces each number in a path with `#`, which makes a file's path the same in every save.
pub(super) fn pattern(path: &Path) -> String {
    let text = path.to_string_lossy();
    let marked = text.chars().map(|c| if c.is_ascii_digit() { '#' } else { c });
    marked.dedup_by(|a, b| *a == '#' && *b == '#').collect()
}

/// Formats a path within a checkpoint for a message.
pub(super) fn describe(path: &Path) -> String {
    if path.as_os_str().is_empty() {
        return "the file".into();
    }
    schedhost_core::one_line(&path.to_string_lossy(), 200)
}
