//! The types that define the stored format, and their conversions to and from the core's types.
//!
//! A stored value is a version byte and then the JSON of one of these records. The name of a field
//! or variant here is its name on disk, so it cannot change without a migration. A new field must be
//! an `Option` or have `#[serde(default)]`, and every float must be finite.

#[macro_use]
mod conversion;
mod attempt;
mod history;
mod job;
mod member;
mod metric_point;
mod reason;
mod rental;
pub mod settings;
mod spec;

pub(crate) use conversion::Record;
use conversion::Timestamp;
pub(crate) use history::{Event, Round};
pub(crate) use job::{Job, Metrics, Summary};
pub(crate) use member::Member;
pub(crate) use metric_point::MetricPoint;
pub(crate) use rental::Rental;
use serde::Serialize;
pub(crate) use spec::Spec;

use crate::Error;

/// The version of the stored format, and the first byte of every record.
pub(crate) const VERSION: u8 = 2;

pub(crate) fn encode(record: &impl Serialize) -> Result<Vec<u8>, Error> {
    let mut bytes = vec![VERSION];
    serde_json::to_writer(&mut bytes, record).map_err(Error::Unstorable)?;
    Ok(bytes)
}

/// Returns the JSON that follows a record's version byte.
pub(crate) fn json_of(bytes: &[u8]) -> &[u8] {
    bytes.get(1..).unwrap_or_default()
}

/// Returns a job as it would be read after being stored, for tests that have no database.
pub fn round_trip_job(job: &schedhost_core::Job) -> serde_json::Result<schedhost_core::Job> {
    round_trip::<Job, _>(job)
}

/// Returns a rental as it would be read after being stored, for tests that have no database.
pub fn round_trip_rental(
    rental: &schedhost_core::Rental,
) -> serde_json::Result<schedhost_core::Rental> {
    round_trip::<Rental, _>(rental)
}

fn round_trip<R: Record<T>, T>(value: &T) -> serde_json::Result<T> {
    let json = serde_json::to_vec(&R::from_value(value))?;
    serde_json::from_slice(&json).map(R::into_value)
}
