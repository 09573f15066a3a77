//! Formats the values that several kinds of output share: tables, fields, paths and times.

use std::{env, path::Path, time::SystemTime};

use comfy_table::{ColumnConstraint, Table, presets::NOTHING};
use itertools::Itertools;
use schedhost_core::Timestamp;

use super::terminal::sanitize;

pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    table_without(None, header, rows)
}

/// Formats a table, but leaves out the column that has the heading `hidden`.
pub fn table_without<const N: usize>(
    hidden: Option<&str>,
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table
        .load_preset(NOTHING)
        .set_header(header)
        .add_rows(rows.map(|row| row.map(|cell| sanitize(&cell))));
    for (column, heading) in table.column_iter_mut().zip(header) {
        column.set_padding((0, 2));
        if hidden == Some(heading) {
            column.set_constraint(ColumnConstraint::Hidden);
        }
    }
    table.trim_fmt()
}

/// Formats names and values in two indented columns.
pub fn fields(fields: impl IntoIterator<Item = (&'static str, String)>) -> String {
    let line = |(name, value): (_, String)| {
        format!("  {name:<10} {}", sanitize(&value).replace('\n', "\n             "))
    };
    fields.into_iter().map(line).join("\n")
}

/// Formats a path relative to the current folder, if it lies within that folder.
pub fn path(path: &Path) -> String {
    path.strip_prefix(env::current_dir().unwrap_or_default()).unwrap_or(path).display().to_string()
}

/// Formats a time as RFC 3339.
pub fn time(at: Timestamp) -> String {
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + at.since(Timestamp(0))).to_string()
}
