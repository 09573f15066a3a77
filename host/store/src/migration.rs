//! Converts a database from format 1, which release 0.1.0 wrote.
//!
//! Format 1 has all of a job in one record, and no indexes. Its other rows have the same keys and
//! the same JSON as today's.

use schedhost_core::Job;
use serde::Deserialize;

use crate::{
    Error,
    database::{Batch, Database, Row},
    keys::Table,
    rebuild::rebuild,
    records::{self, Record, VERSION, json_of},
    tables,
};

/// Replaces the database, or leaves it as it was if that fails.
pub(crate) fn migrate(old: Database) -> Result<(), Error> {
    let path = old.path().to_owned();
    tracing::info!("converting the job database {} to format {VERSION}", path.display());
    rebuild(old, convert_row).map_err(|error| match error {
        Error::Full(_) => Error::NoRoomToMigrate(path),
        other => other,
    })
}

fn convert_row(old: &Database, (key, value): Row, batch: &mut Batch) -> Result<(), Error> {
    if key.is_in(Table::Summaries) {
        let mut job: Job = split_job(old, &value)?.into_value();
        // Format 1 did not count steps, so each round is taken to have had all of its own.
        let local_steps = job.spec.local_sgd.and_then(|sgd| sgd.local_steps).unwrap_or(0);
        job.training.steps = local_steps.saturating_mul(job.training.committed.into());
        tables::write_job(batch, &job)?;
    } else if key.is_in(Table::Rentals) {
        tables::write_rental(batch, &old.decode::<records::Rental>(&value)?.into_value())?;
    } else if !key.is_in(Table::Unfinalized) {
        batch.put_bytes(&key, [&[VERSION], json_of(&value)].concat());
    }
    Ok(())
}

/// Each part takes its own fields from the record, and ignores the others.
fn split_job(old: &Database, bytes: &[u8]) -> Result<records::Job, Error> {
    #[derive(Deserialize)]
    struct NestedParts {
        spec: records::Spec,
        members: Vec<records::Member>,
    }

    let NestedParts { spec, members } = old.decode(bytes)?;
    let summary: records::Summary = old.decode(bytes)?;
    let metrics: records::Metrics = old.decode(bytes)?;
    Ok(records::Job { summary, spec, members, metrics })
}
