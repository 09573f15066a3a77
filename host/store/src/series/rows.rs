//! How the series of a job's metrics are laid out in a database, with one row for each point.
//!
//! A job may report once a second for months, so a long series is thinned. Each metric is thinned
//! by itself, so that one that is reported often does not push out one that is reported rarely.

use std::collections::BTreeMap;

use itertools::Itertools;
use schedhost_core::{Job, JobId, MetricPoint, Timestamp};

use crate::{
    Error,
    database::{Batch, Database},
    keys::{Key, Table},
    records::{self, Record},
};

/// A series keeps at most this many evenly spaced points, and its latest one. The limit is low
/// because a database takes time in proportion to its size to open.
const MAX_SPACED_POINTS: u64 = 256;
/// A job's further metrics have a latest value but no series.
const MAX_SERIES_PER_JOB: usize = 64;

/// The points of each metric by its name, oldest first.
pub type MetricSeries = BTreeMap<String, Vec<MetricPoint>>;

/// Identifies the job that a series belongs to. The id is not enough, because a live database that
/// replaces another one may use an id again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct JobKey {
    pub id: JobId,
    submitted: Timestamp,
}

impl JobKey {
    pub fn of(job: &Job) -> Self {
        Self { id: job.id, submitted: job.submitted }
    }

    fn prefix_in(self, table: Table) -> Key {
        Key::of_job(table, self.id).and(self.submitted.0)
    }
}

/// Adds a job's points, which are oldest first, to the series of their metrics.
pub(super) fn append(
    database: &Database,
    job: JobKey,
    points: &[(String, MetricPoint)],
) -> Result<(), Error> {
    let mut batch = database.batch();
    let mut numbers = series_numbers(database, job)?;
    let mut by_series: BTreeMap<u64, Vec<MetricPoint>> = BTreeMap::new();
    for (name, point) in points {
        if !numbers.contains_key(name) && numbers.len() < MAX_SERIES_PER_JOB {
            let number = numbers.len() as u64;
            batch.put(&job.prefix_in(Table::SeriesNumbers).and_bytes(name.as_bytes()), &number)?;
            numbers.insert(name.clone(), number);
        }
        if let Some(&number) = numbers.get(name) {
            by_series.entry(number).or_default().push(*point);
        }
    }
    for (number, points) in by_series {
        append_to_series(database, &mut batch, &series_prefix(job, number), &points)?;
    }
    batch.apply()
}

pub(super) fn read(database: &Database, job: JobKey) -> Result<MetricSeries, Error> {
    let mut series = MetricSeries::new();
    for (name, number) in series_numbers(database, job)? {
        let points = database.records::<records::MetricPoint>(series_prefix(job, number));
        series.insert(name, points.map_ok(|(_, point)| point.into_value()).try_collect()?);
    }
    Ok(series)
}

/// Returns the number of each of a job's series, by the name of its metric.
fn series_numbers(database: &Database, job: JobKey) -> Result<BTreeMap<String, u64>, Error> {
    let prefix = job.prefix_in(Table::SeriesNumbers);
    let mut numbers = BTreeMap::new();
    for row in database.rows(&prefix) {
        let (key, value) = row?;
        numbers.insert(key.name_after(&prefix), database.decode(&value)?);
    }
    Ok(numbers)
}

fn series_prefix(job: JobKey, series_number: u64) -> Key {
    job.prefix_in(Table::MetricPoints).and(series_number)
}

/// Points are numbered from 0 in the order of their reports. A point is kept if its number is a
/// multiple of the series' spacing, or if it is the latest.
fn append_to_series(
    database: &Database,
    batch: &mut Batch,
    prefix: &Key,
    points: &[MetricPoint],
) -> Result<(), Error> {
    let latest_stored = database.ids(prefix.clone()).next_back().transpose()?;
    let old_count = latest_stored.map_or(0, |number| number + 1);
    let new_count = old_count + points.len() as u64;
    let is_kept =
        |number: u64| number.is_multiple_of(spacing(new_count)) || number + 1 == new_count;

    let stored_to_check: Vec<u64> = if spacing(new_count) == spacing(old_count) {
        latest_stored.into_iter().collect()
    } else {
        database.ids(prefix.clone()).try_collect()?
    };
    for number in stored_to_check.into_iter().filter(|&number| !is_kept(number)) {
        batch.remove(&prefix.clone().and(number));
    }
    for (number, point) in (old_count..).zip(points).filter(|&(number, _)| is_kept(number)) {
        batch.put(&prefix.clone().and(number), &records::MetricPoint::from_value(point))?;
    }
    Ok(())
}

/// Returns the distance between the kept points of a series that has been given `count` in all. It
/// is a power of two, so that a longer series never needs a point that a shorter one has removed.
fn spacing(count: u64) -> u64 {
    count.div_ceil(MAX_SPACED_POINTS).next_power_of_two()
}
