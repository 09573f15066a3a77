//! The records that outlive the host, encoded as the store encodes them.

use std::{collections::BTreeMap, fs, path::Path};

use schedhost_core::{Effects, Job, JobId, Rental, RentalId};
use schedhost_store::{Store, round_trip_job, round_trip_rental};
use tempfile::TempDir;

use super::invariants::{Invariant, assert_invariant};

#[derive(Default)]
pub struct Disk {
    pub jobs: BTreeMap<JobId, Job>,
    pub rentals: BTreeMap<RentalId, Rental>,
    sled: Option<(Store, TempDir)>,
}

/// The records that a new host reads when it starts.
pub struct Recovered {
    pub last_job: u64,
    pub unfinalized: Vec<Job>,
    pub rentals: Vec<Rental>,
}

impl Disk {
    pub fn with_sled() -> Self {
        Self { sled: Some(open(None)), ..Self::default() }
    }

    pub fn commit(&mut self, effects: &mut Effects) {
        if let Some((store, _)) = &self.sled {
            store.commit(effects).unwrap();
        }
        self.jobs.extend(effects.jobs.drain(..).map(|job| (job.id, job)));
        self.rentals.extend(effects.rentals.iter().map(|rental| (rental.id, rental.clone())));
    }

    pub fn recover(&mut self) -> Recovered {
        let unfinalized = || self.jobs.values().filter(|job| !job.is_finalized());
        let recovered = match &mut self.sled {
            Some(sled) => {
                // Closing the store would flush it, which a killed host does not.
                *sled = open(Some(sled.1.path()));
                let (store, _) = sled;
                Recovered {
                    last_job: store.last_job_id().unwrap(),
                    unfinalized: store.unfinalized_jobs().unwrap(),
                    rentals: store.rentals().unwrap(),
                }
            }
            None => Recovered {
                last_job: self.jobs.keys().last().map_or(0, |id| id.0),
                unfinalized: unfinalized().map(|job| round_trip_job(job).unwrap()).collect(),
                rentals: self
                    .rentals
                    .values()
                    .map(|rental| round_trip_rental(rental).unwrap())
                    .collect(),
            },
        };
        let has_jobs = recovered.unfinalized.iter().eq(unfinalized());
        assert_invariant!(
            Invariant::NoJobLost,
            has_jobs,
            "the store gave back other jobs than it took"
        );
        let has_rentals = recovered.rentals.iter().eq(self.rentals.values());
        assert_invariant!(
            Invariant::NoRentalUnaccounted,
            has_rentals,
            "the store gave back other rentals"
        );
        recovered
    }
}

/// Opens a new store, or a copy of whatever has reached the files of the `original` store.
fn open(original: Option<&Path>) -> (Store, TempDir) {
    // A folder in memory is good enough, because a copy sees all writes, whether synced or not.
    let folder = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
    if let Some(original) = original {
        copy(original, folder.path());
    }
    (Store::open(&folder.path().join("db")).unwrap(), folder)
}

fn copy(from: &Path, to: &Path) {
    // A thread may be writing the metric series at this moment, and no invariant depends on them.
    let entries = fs::read_dir(from).unwrap().map(Result::unwrap);
    for entry in entries.filter(|entry| entry.file_name() != "db.series") {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            fs::create_dir(&target).unwrap();
            copy(&entry.path(), &target);
        } else {
            fs::copy(entry.path(), target).unwrap();
        }
    }
}
