//! The stored format. All tables share one sled tree, so that one batch can span them.

use std::path::Path;

use schedhost_core::JobId;
use serde::{Serialize, de::DeserializeOwned};

use crate::Error;

/// The first byte of every value; the rest is JSON.
pub(crate) const VERSION: u8 = 1;

/// The first byte of every key.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Table {
    Jobs = b'j',
    Unsettled = b'u',
    Events = b'e',
    Rounds = b'r',
    Rentals = b'm',
    Settings = b's',
    /// One record: the number of the last flush.
    LastFlush = b'f',
    /// Its one record is the highest job id of the database that this one was restored from.
    UsedJobIds = b'i',
}

/// A table, then big-endian numbers, so that keys sort as the numbers do.
pub(crate) struct Key(Vec<u8>);

impl Key {
    pub fn new(table: Table, job: JobId) -> Self {
        Self::from(table).and(job.0)
    }

    pub fn named(name: &str) -> Self {
        Self([&[Table::Settings as u8], name.as_bytes()].concat())
    }

    /// Returns the name in a setting's key.
    pub fn name(key: &[u8]) -> String {
        String::from_utf8_lossy(key.get(1..).unwrap_or_default()).into_owned()
    }

    pub fn and(mut self, number: u64) -> Self {
        self.0.extend(number.to_be_bytes());
        self
    }

    pub fn last_number(key: &[u8]) -> u64 {
        key.last_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
    }
}

impl From<Table> for Key {
    fn from(table: Table) -> Self {
        Self(vec![table as u8])
    }
}

impl AsRef<[u8]> for Key {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl From<Key> for sled::IVec {
    fn from(key: Key) -> Self {
        key.0.into()
    }
}

/// A record as it is stored.
pub fn encode(value: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut bytes = vec![VERSION];
    serde_json::to_writer(&mut bytes, value)?;
    Ok(bytes)
}

/// `path` names the database in an error.
pub fn decode<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T, Error> {
    let damaged = |why: String| Error::Damaged { path: path.to_owned(), why };
    match bytes {
        [VERSION, json @ ..] => serde_json::from_slice(json).map_err(|e| damaged(e.to_string())),
        [version, ..] => Err(Error::OtherVersion { path: path.to_owned(), version: *version }),
        [] => Err(damaged("a record is empty".into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_another_version_is_refused_by_name() {
        let mut bytes = encode(&7).unwrap();
        assert_eq!(decode::<u8>(Path::new("db"), &bytes).unwrap(), 7);
        bytes[0] = 9;
        let message = decode::<u8>(Path::new("db"), &bytes).unwrap_err().to_string();
        assert!(message.contains("version 9") && message.contains("version 1"), "{message}");
    }
}
