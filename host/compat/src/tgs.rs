//! Reads TGS's job traces, and writes the results file that TGS produces when it replays one.

pub mod launch;
mod results;

use std::{fmt, path::Path, time::Duration};

pub use results::{Measurement, Recorder, ResultsFile};

use crate::{
    dates::first_row_if_numeric_dates,
    table::{Column, Error, Row, Table},
};

/// Each row becomes a container, so a longer trace should be run in the simulator instead.
pub const MAX_JOBS: usize = 20_000;

/// How a job shares its GPUs. A trace calls this its `priority`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    High,
    Low,
    Ex,
    CoEx,
    Mps,
    MigHigh,
    MigLow,
}

impl Class {
    const ALL: [Self; 7] =
        [Self::High, Self::Low, Self::Ex, Self::CoEx, Self::Mps, Self::MigHigh, Self::MigLow];

    pub fn name(self) -> &'static str {
        match self {
            Self::High => "high",
            Self::Low => "low",
            Self::Ex => "Ex",
            Self::CoEx => "Co-ex",
            Self::Mps => "mps",
            Self::MigHigh => "mig-high",
            Self::MigLow => "mig-low",
        }
    }

    pub fn is_mig(self) -> bool {
        matches!(self, Self::MigHigh | Self::MigLow)
    }

    /// Returns the most jobs that can be on a device with a job of this class, including that job.
    /// The classes that share a device have six slots between them.
    pub fn sharers(self) -> u32 {
        if self == Self::Ex || self.is_mig() { 1 } else { 6 }
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// One row of a trace.
#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    /// The job's number, counted from 1 in the order of the rows.
    pub id: u32,
    pub line: usize,
    /// The submission time, measured from the start of the replay.
    pub submitted: Duration,
    pub model: String,
    pub batch_size: u64,
    pub iterations: u64,
    pub gpus: u16,
    pub class: Class,
    /// This is set only for the class `mps`.
    pub thread_percentage: Option<f64>,
    pub image: Option<String>,
    pub antman_config: Option<String>,
    pub antman_status: Option<String>,
}

/// Reads the trace's jobs in the order of submission: by time, and then `high` before the rest.
pub fn read(file: &Path) -> Result<Vec<Task>, Error> {
    let required: [&[&str]; 6] = [
        &["submit_time"],
        &["model_name"],
        &["batch_size"],
        &["iterations"],
        &["gpu_requests"],
        &["priority"],
    ];
    let (table, [submitted, model, batch_size, iterations, gpus, priority]) =
        Table::read(file, required)?;
    let percentage = table.column(&["thread_percentage"])?;
    let image = table.column(&["image_name"])?;
    let antman_config = table.column(&["antman_config"])?;
    let antman_status = table.column(&["antman_status"])?;
    let table = table
        .with_numbers_in([submitted, batch_size, iterations, gpus].into_iter().chain(percentage));
    if let Some(row) = first_row_if_numeric_dates(&table, submitted) {
        let problem = "looks like a spreadsheet's number for a date; write the seconds from the \
                       start of the replay, beginning near 0";
        return Err(row.error(submitted, problem));
    }

    let task = |(id, row): (u32, Result<Row, Error>)| {
        let row = row?;
        if id as usize > MAX_JOBS {
            let problem = format!("a replay takes at most {MAX_JOBS} jobs; split the trace");
            return Err(Error::Line { file: file.into(), line: row.line, problem });
        }
        let text = |column| row.filled(column).map(|column| row.text(column).to_owned());
        let class = parse_class(&row, priority)?;
        let percentage = row.filled(percentage).filter(|_| class == Class::Mps);
        Ok(Task {
            id,
            line: row.line,
            submitted: row.seconds(submitted)?,
            model: text(Some(model)).ok_or_else(|| row.error(model, "is empty"))?,
            batch_size: parse_count(&row, batch_size)?,
            iterations: parse_count(&row, iterations)?,
            gpus: row.whole(gpus)?,
            class,
            thread_percentage: percentage.map(|column| parse_percent(&row, column)).transpose()?,
            image: text(image),
            antman_config: text(antman_config),
            antman_status: text(antman_status),
        })
    };
    let mut tasks = (1..).zip(table.rows()).map(task).collect::<Result<Vec<_>, _>>()?;
    tasks.sort_by_key(|task| (task.submitted, task.class != Class::High));
    Ok(tasks)
}

fn parse_class(row: &Row, column: Column) -> Result<Class, Error> {
    let is_named = |class: &Class| class.name().eq_ignore_ascii_case(row.text(column));
    Class::ALL.into_iter().find(is_named).ok_or_else(|| {
        row.error(column, format_args!("is not one of {}", Class::ALL.map(Class::name).join(", ")))
    })
}

fn parse_count(row: &Row, column: Column) -> Result<u64, Error> {
    match row.whole(column)? {
        0 => Err(row.error(column, "is less than 1")),
        count => Ok(count),
    }
}

fn parse_percent(row: &Row, column: Column) -> Result<f64, Error> {
    let percent = row.percentage(column)?;
    if percent <= 0.0 || percent > 100.0 {
        return Err(row.error(column, "is not above 0 and at most 100"));
    }
    // A spreadsheet stores 50% as 0.5, so a small number without a sign is ambiguous.
    if percent < 1.0 && !row.text(column).ends_with('%') {
        return Err(row.error(column, "could be a share of one; write it with a sign, as in 50%"));
    }
    Ok(percent)
}
