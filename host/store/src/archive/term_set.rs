//! The hashes of all the terms in a shard's index.
//!
//! The file holds the CRC-32 of each term, big-endian and sorted, and then the CRC-32 of all those.
//! It is replaced before a job leaves the live database, so it covers every job that is only in the
//! shard. Without a valid file, a search opens the shard.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use crate::{
    Error,
    database::Database,
    durability::sync_folder,
    index::Term,
    keys::{Key, Table},
};

const FILE: &str = "terms";

pub(super) struct TermSet(Vec<u8>);

impl TermSet {
    pub fn of(shard: &Database) -> Result<Self, Error> {
        let mut hashes = BTreeSet::new();
        for row in shard.rows(Key::from(Table::Index)) {
            let (key, _) = row?;
            if let Some((term, _job_id)) = key.as_ref().split_last_chunk::<8>() {
                hashes.insert(hash(term));
            }
        }
        Ok(Self(hashes.into_iter().flatten().collect()))
    }

    pub fn read(shard: &Path) -> Option<Self> {
        let mut bytes = fs::read(shard.join(FILE)).ok()?;
        let (hashes, checksum) = bytes.split_last_chunk::<4>()?;
        if hashes.is_empty() || hash(hashes) != *checksum {
            return None;
        }
        bytes.truncate(hashes.len());
        Some(Self(bytes))
    }

    pub fn write(&self, shard: &Path) -> io::Result<()> {
        let path = shard.join(FILE);
        let temporary = path.with_extension("new");
        let mut file = File::create(&temporary)?;
        file.write_all(&self.0)?;
        file.write_all(&hash(&self.0))?;
        file.sync_data()?;
        fs::rename(temporary, path)?;
        sync_folder(shard)
    }

    pub fn may_contain(&self, term: &Term) -> bool {
        let (hashes, _) = self.0.as_chunks::<4>();
        hashes.binary_search(&hash(term.prefix().as_ref())).is_ok()
    }
}

fn hash(bytes: &[u8]) -> [u8; 4] {
    crc32fast::hash(bytes).to_be_bytes()
}
