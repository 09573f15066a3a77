//! The databases that hold the series. Each one, a shard, covers a short range of job ids.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use itertools::Itertools;
use schedhost_core::{JobId, MetricPoint};

use super::rows::{self, JobKey, MetricSeries};
use crate::{Error, database::Database, database_cache::DatabaseCache, disk_reserve::DiskReserve};

/// How many job ids a shard covers. This is part of the stored format.
const SHARD_SIZE: u64 = 16;
/// How many shards stay open. Each has three open files.
const MAX_OPEN_SHARDS: usize = 16;

/// Each job's points, oldest first, with the names of their metrics.
pub(super) type PointsByJob = BTreeMap<JobKey, Vec<(String, MetricPoint)>>;

pub(super) struct Shards {
    live_database: PathBuf,
    reserve: DiskReserve,
    open_shards: DatabaseCache,
    has_warned: bool,
}

impl Shards {
    pub fn beside(live_database: &Path, reserve: DiskReserve) -> Self {
        Self {
            live_database: live_database.to_owned(),
            open_shards: DatabaseCache::new(MAX_OPEN_SHARDS, reserve.clone()),
            reserve,
            has_warned: false,
        }
    }

    pub fn read(&mut self, job: JobKey) -> Result<MetricSeries, Error> {
        let path = self.path_of(job.id);
        if !path.exists() {
            return Ok(MetricSeries::new());
        }
        let series = self.open_shards.with_database(&path, |shard| rows::read(shard, job));
        series.map_err(Error::in_series)
    }

    /// Hands the points to the operating system. Those that cannot be written are dropped.
    pub fn append(&mut self, points: &PointsByJob) {
        let by_shard = points.iter().into_group_map_by(|(job, _)| self.path_of(job.id));
        for (path, jobs) in by_shard {
            // The last disk space is for the jobs' records, and a state folder that was removed
            // must not be created again.
            if !self.reserve.has_room() || !Database::exists(&self.live_database) {
                return;
            }
            let result = self.open_shards.with_database(&path, |shard| {
                for (&job, points) in jobs {
                    rows::append(shard, job, points)?;
                }
                shard.write_out()
            });
            if let Err(error) = result {
                self.handle_write_error(&path, error);
            }
        }
    }

    /// A damaged shard is removed, so that its running jobs can start their series again.
    fn handle_write_error(&mut self, shard: &Path, error: Error) {
        if let Error::Damaged { why, .. } = &error
            && Database::wait_until_closed(shard).is_ok()
            && fs::remove_dir_all(shard).is_ok()
        {
            let shard = shard.display();
            tracing::warn!("the metric series in {shard} were damaged ({why}), and start again");
        } else if !self.has_warned {
            self.has_warned = true;
            tracing::warn!("some metric series will have gaps: {}", error.in_series());
        }
    }

    /// A shard's folder is named after its first job id.
    fn path_of(&self, job: JobId) -> PathBuf {
        let first_id = job.0 - job.0 % SHARD_SIZE;
        self.live_database.with_extension("series").join(first_id.to_string())
    }
}
