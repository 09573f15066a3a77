//! Reads traces of a cluster's jobs. It knows the layouts of Philly and ITP, and reads others by
//! the names of their columns.

use std::{path::Path, str::FromStr, time::Duration};

use crate::{
    dates::{DateColumn, first_row_if_numeric_dates},
    number::Interpretations,
    table::{Column, Error, Row, Table, parse_duration_text},
};

/// One row of a trace.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub line: usize,
    pub name: Option<String>,
    /// The submission time since the trace's own zero, which for dates is the Unix epoch.
    pub submitted: Duration,
    pub duration: Duration,
    /// The duration that policies are told. It is the true duration, unless the trace has a column
    /// of estimates.
    pub estimate: Option<Duration>,
    pub gpus: u32,
    pub priority: i32,
}

/// The fields of a trace, each with the column names that it is found by. The first three fields
/// are required.
pub const FIELDS: [(&str, &[&str]); 6] = [
    ("submit", &["submit_time", "submission_time", "timestamp", "submit"]),
    ("duration", &["duration"]),
    ("gpus", &["num_gpus", "num_gpu", "gpus"]),
    ("name", &["job_id", "name"]),
    ("priority", &["priority"]),
    ("estimate", &["estimate"]),
];

/// A `FIELD=COLUMN` pair, which says which column of a trace holds a field.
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

/// The unit of the numbers in the column of submission times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Seconds,
    Days,
}

impl FromStr for Unit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "seconds" => Ok(Self::Seconds),
            "days" => Ok(Self::Days),
            _ => Err("write seconds or days"),
        }
    }
}

/// Reads the trace's jobs, in the order of its rows.
pub fn read(file: &Path, mappings: &[Mapping]) -> Result<Vec<Entry>, Error> {
    read_in_unit(file, mappings, None)
}

/// Reads the trace's jobs, with numeric submission times in `unit`. Without a unit they are
/// seconds, but numbers that look like dates are an error.
pub fn read_in_unit(
    file: &Path,
    mappings: &[Mapping],
    unit: Option<Unit>,
) -> Result<Vec<Entry>, Error> {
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

    let table =
        table.with_numbers_in([submit, duration, gpus].into_iter().chain(priority).chain(estimate));

    if unit.is_none()
        && let Some(row) = first_row_if_numeric_dates(&table, submit)
    {
        let problem = "could be seconds, or a spreadsheet's number for a date; say which with \
                       --submit-unit seconds or days, or write dates like 2017-10-09 04:20:51";
        return Err(row.error(submit, problem));
    }
    let has_dates = table.rows().flatten().next().is_some_and(|first| {
        let text = first.text(submit);
        // `04:20:51` may be a time of day, which starts again at midnight.
        let is_duration = !text.contains(':') && parse_duration_text(text).is_some();
        !Interpretations::of(text).is_number() && !is_duration
    });
    let mut dates = has_dates.then(|| DateColumn::new(&table, submit));

    let entry = |row: Result<Row, Error>| {
        let row = row?;
        if let Some(name) = name.filter(|&name| row.text(name).eq_ignore_ascii_case("total")) {
            return Err(row.error(name, "looks like a row of sums; remove it, or rename the job"));
        }
        Ok(Entry {
            line: row.line,
            name: row.filled(name).map(|name| row.text(name).to_owned()),
            submitted: match &mut dates {
                Some(dates) => dates.read(&row)?,
                None if unit == Some(Unit::Days) => parse_days(&row, submit)?,
                None => row.seconds(submit)?,
            },
            duration: row.seconds(duration)?,
            estimate: row.filled(estimate).map(|column| row.seconds(column)).transpose()?,
            gpus: row.whole(gpus)?,
            priority: row.filled(priority).map_or(Ok(0), |column| row.whole(column))?,
        })
    };
    table.rows().map(entry).collect()
}

fn parse_days(row: &Row, column: Column) -> Result<Duration, Error> {
    const MAX_DAYS: f64 = 1e6;
    let days = row.number(column)?;
    if !(0.0..MAX_DAYS).contains(&days) {
        return Err(row.error(column, "is not a number of days from 0 to a million"));
    }
    Ok(Duration::from_millis((days * 86_400_000.0).round() as u64))
}
