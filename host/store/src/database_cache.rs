//! Opens databases when they are needed, and keeps the most recently used ones open.

use std::{collections::VecDeque, path::Path};

use crate::{Error, database::Database, disk_reserve::DiskReserve};

pub(crate) struct DatabaseCache {
    capacity: usize,
    reserve: DiskReserve,
    /// The most recently used database comes first.
    open: VecDeque<Database>,
}

impl DatabaseCache {
    pub fn new(capacity: usize, reserve: DiskReserve) -> Self {
        Self { capacity, reserve, open: VecDeque::new() }
    }

    /// Opens or creates the database at `path`, and calls `work` with it.
    pub fn with_database<T>(
        &mut self,
        path: &Path,
        work: impl FnOnce(&Database) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let position = self.open.iter().position(|database| database.path() == path);
        let database = match position.and_then(|position| self.open.remove(position)) {
            Some(database) => database,
            None => {
                Database::wait_until_closed(path)?;
                Database::open(path, &self.reserve)?
            }
        };
        // sled refuses all work after a failed write, so the database is opened anew after an error.
        let result = work(&database)?;
        self.open.push_front(database);
        self.open.truncate(self.capacity);
        Ok(result)
    }
}
