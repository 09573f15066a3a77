//! The keys of the stored format. All tables share one sled tree, so that one batch can span them.

use schedhost_core::JobId;

/// The first byte of every key. The comments give what follows it.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Table {
    /// A job id.
    Summaries = b'j',
    /// A job id.
    Specs = b'p',
    /// A job id and a member's index.
    Members = b'w',
    /// A job id. sled rewrites a row's neighbours now and then, so these follow the small index rows.
    Metrics = b'z',
    /// A job id and an event's number.
    Events = b'e',
    /// A job id and a round's number.
    Rounds = b'r',
    /// A [term](crate::index::Term) and the id of a job that has it. The value is empty.
    Index = b'x',
    /// The id of a job that has not ended or still holds something. The value is empty.
    Unfinalized = b'u',
    /// A rental id.
    Rentals = b'm',
    /// A job id and the id of a rental that the job has used. The value is empty.
    RentalsByJob = b'n',
    /// A setting's name.
    Settings = b's',
    /// Nothing. The value is the number of the last flush.
    LastFlush = b'f',
    /// Nothing. The value is the highest job id of the database that this one replaces.
    UsedJobIds = b'i',
    /// Nothing. The value is added to sled's ids, which start again in a rebuilt database.
    EventOffset = b'o',
    /// Nothing. The value is an id that no archived job exceeds.
    LastArchived = b'l',
    /// Nothing. The key exists if jobs were moved to the archive since the last rebuild.
    NeedsCompaction = b'k',
    /// A job id, the job's submission time and a metric's name. The value is the number of that
    /// metric's series. Only the series' databases have this table and the next.
    SeriesNumbers = b'N',
    /// A job id, the job's submission time, a series' number and a point's number.
    MetricPoints = b'P',
}

/// A key, or a prefix of keys. Numbers are big-endian, so that keys sort as their numbers do.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Key(Vec<u8>);

impl Key {
    pub fn of_job(table: Table, job: JobId) -> Self {
        Self::from(table).and(job.0)
    }

    pub fn of_setting(name: &str) -> Self {
        Self::from(Table::Settings).and_bytes(name.as_bytes())
    }

    pub fn and(self, number: u64) -> Self {
        self.and_bytes(&number.to_be_bytes())
    }

    pub fn and_bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    pub fn is_in(&self, table: Table) -> bool {
        self.0.first() == Some(&(table as u8))
    }

    /// Returns the name that follows `prefix` in this key.
    pub fn name_after(&self, prefix: &Self) -> String {
        String::from_utf8_lossy(self.0.get(prefix.0.len()..).unwrap_or_default()).into_owned()
    }

    pub fn last_number(&self) -> u64 {
        self.0.last_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
    }
}

impl From<Table> for Key {
    fn from(table: Table) -> Self {
        Self(vec![table as u8])
    }
}

impl From<sled::IVec> for Key {
    fn from(bytes: sled::IVec) -> Self {
        Self(bytes.to_vec())
    }
}

impl AsRef<[u8]> for Key {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
