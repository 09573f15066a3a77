//! The series of a job's metrics, with one row for each point.
//!
//! A job may report once a second for months, so a long series is thinned. Each metric is thinned
//! by itself, so that one that is reported often does not push out one that is reported rarely.

use std::collections::BTreeMap;

use itertools::Itertools;
use schedhost_core::{JobId, MetricPoint};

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

/// Adds points to their series. A batch cannot read its own changes, so it must be given all of its
/// points in one call.
pub(crate) fn append(
    database: &Database,
    batch: &mut Batch,
    points: &[(JobId, String, MetricPoint)],
) -> Result<(), Error> {
    let mut by_job: BTreeMap<JobId, BTreeMap<&str, Vec<MetricPoint>>> = BTreeMap::new();
    for (job, name, point) in points {
        by_job.entry(*job).or_default().entry(name).or_default().push(*point);
    }
    for (job, by_name) in by_job {
        let mut numbers = series_numbers(database, job)?;
        for (name, points) in by_name {
            if !numbers.contains_key(name) && numbers.len() < MAX_SERIES_PER_JOB {
                let number = numbers.len() as u64;
                let key = Key::of_job(Table::SeriesNumbers, job).and_bytes(name.as_bytes());
                batch.put(&key, &number)?;
                numbers.insert(name.to_owned(), number);
            }
            if let Some(&number) = numbers.get(name) {
                append_to_series(database, batch, &series_prefix(job, number), &points)?;
            }
        }
    }
    Ok(())
}

pub(crate) fn read(database: &Database, job: JobId) -> Result<MetricSeries, Error> {
    let mut series = MetricSeries::new();
    for (name, number) in series_numbers(database, job)? {
        let points = database.records::<records::MetricPoint>(series_prefix(job, number));
        series.insert(name, points.map_ok(|(_, point)| point.into_value()).try_collect()?);
    }
    Ok(series)
}

/// Returns the number of each of a job's series, by the name of its metric.
fn series_numbers(database: &Database, job: JobId) -> Result<BTreeMap<String, u64>, Error> {
    let prefix = Key::of_job(Table::SeriesNumbers, job);
    let mut numbers = BTreeMap::new();
    for row in database.rows(&prefix) {
        let (key, value) = row?;
        numbers.insert(key.name_after(&prefix), database.decode(&value)?);
    }
    Ok(numbers)
}

fn series_prefix(job: JobId, series_number: u64) -> Key {
    Key::of_job(Table::MetricPoints, job).and(series_number)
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
