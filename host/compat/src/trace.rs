//! Traces of a cluster's jobs: Philly's and ITP's layouts, and others by the names of their columns.

use std::{
    ops::Range,
    path::Path,
    str::FromStr,
    time::{Duration, UNIX_EPOCH},
};

use crate::table::{Column, Error, Row, Table};

/// One row of a trace.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub line: usize,
    pub name: Option<String>,
    /// Since the trace's own zero, which for dates is the Unix epoch.
    pub submitted: Duration,
    pub duration: Duration,
    /// What policies are told: the true duration, unless the trace has a column of estimates.
    pub estimate: Option<Duration>,
    pub gpus: u32,
    pub priority: i32,
}

/// What a column can mean, and the names that it is found by. The first three are required.
pub const FIELDS: [(&str, &[&str]); 6] = [
    ("submit", &["submit_time", "submission_time", "timestamp", "submit"]),
    ("duration", &["duration"]),
    ("gpus", &["num_gpus", "num_gpu", "gpus"]),
    ("name", &["job_id", "name"]),
    ("priority", &["priority"]),
    ("estimate", &["estimate"]),
];

/// `FIELD=COLUMN`: where a trace keeps a field.
#[derive(Clone, Debug)]
pub struct Mapping {
    field: &'static str,
    column: String,
}

impl FromStr for Mapping {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fields = FIELDS.map(|(field, _)| field);
        let mapping = text.split_once('=').and_then(|(field, column)| {
            let field =
                fields.into_iter().find(|known| known.eq_ignore_ascii_case(field.trim()))?;
            Some(Self { field, column: column.to_owned() })
        });
        mapping.ok_or_else(|| format!("write FIELD=COLUMN, with one of {}", fields.join(", ")))
    }
}

/// The trace's jobs, in the order of its rows.
pub fn read(file: &Path, mappings: &[Mapping]) -> Result<Vec<Entry>, Error> {
    let mapped = |field: &str| mappings.iter().rfind(|mapping| mapping.field == field);
    let [submit, duration, gpus, name, priority, estimate] = FIELDS.map(|(field, usual)| {
        mapped(field).map_or_else(|| usual.to_vec(), |mapping| vec![mapping.column.as_str()])
    });
    let (table, [submit, duration, gpus]) = Table::read(file, [&submit, &duration, &gpus])?;
    let optional = |field, names: &[&str]| match mapped(field) {
        Some(_) => table.required(names).map(Some),
        None => table.column(names),
    };
    let name = optional("name", &name)?;
    let priority = optional("priority", &priority)?;
    let estimate = optional("estimate", &estimate)?.or(Some(duration));

    if mapped("submit").is_none() {
        refuse_day_numbers(&table)?;
    }

    let mut has_dates = None;
    let entry = |row: Result<Row, Error>| {
        let row = row?;
        let has_dates = *has_dates.get_or_insert_with(|| row.text(submit).contains(':'));
        if let Some(name) = name.filter(|&name| row.text(name).eq_ignore_ascii_case("total")) {
            return Err(row.error(name, "looks like a row of sums; remove it, or rename the job"));
        }
        Ok(Entry {
            line: row.line,
            name: row.filled(name).map(|name| row.text(name).to_owned()),
            submitted: if has_dates { date(&row, submit)? } else { row.seconds(submit)? },
            duration: row.seconds(duration)?,
            estimate: row.filled(estimate).map(|column| row.seconds(column)).transpose()?,
            gpus: row.whole(gpus)?,
            priority: row.filled(priority).map_or(Ok(0), |column| row.whole(column))?,
        })
    };
    table.rows().map(entry).collect()
}

/// A spreadsheet may save Philly's dates as days since 1900, which would pass for seconds.
fn refuse_day_numbers(table: &Table) -> Result<(), Error> {
    const THIS_CENTURY: Range<f64> = 36_526.0..73_051.0;
    let Some(column) = table.column(&["timestamp"])? else { return Ok(()) };
    let rows = || table.rows().flatten();
    let is_day = |row: Row| row.number(column).is_ok_and(|day| THIS_CENTURY.contains(&day));
    match rows().next().filter(|_| rows().all(is_day)) {
        Some(first) => Err(first.error(
            column,
            "looks like a spreadsheet's number for a date; save dates like 2017-10-09 04:20:51, \
             or say that these are seconds with --column submit=timestamp",
        )),
        None => Ok(()),
    }
}

fn date(row: &Row, column: Column) -> Result<Duration, Error> {
    let time = humantime::parse_rfc3339_weak(row.text(column)).ok();
    time.and_then(|time| time.duration_since(UNIX_EPOCH).ok())
        .ok_or_else(|| row.error(column, "is not a time in UTC written like 2017-10-09 04:20:51"))
}
