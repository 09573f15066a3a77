//! What outlives the host: its records, as the store encodes them.

use std::{collections::BTreeMap, fs, path::Path};

use schedhost_core::{Effects, Job, JobId, Rental, RentalId};
use schedhost_store::{Store, round_trip_job, round_trip_rental};
use tempfile::TempDir;

use super::invariants::{Invariant, hold};

#[derive(Default)]
pub struct Disk {
    pub jobs: BTreeMap<JobId, Job>,
    pub rentals: BTreeMap<RentalId, Rental>,
    sled: Option<(Store, TempDir)>,
}

/// What a new host reads.
pub struct Recovered {
    pub last_job: u64,
    pub unsettled: Vec<Job>,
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
        let unsettled = || self.jobs.values().filter(|job| !job.is_finalized());
        let recovered = match &mut self.sled {
            Some(sled) => {
                // Closing the store would flush it, which a killed host does not.
                *sled = open(Some(sled.1.path()));
                let (store, _) = sled;
                Recovered {
                    last_job: store.last_job_id().unwrap(),
                    unsettled: store.unfinalized_jobs().unwrap(),
                    rentals: store.rentals().unwrap(),
                }
            }
            None => Recovered {
                last_job: self.jobs.keys().last().map_or(0, |id| id.0),
                unsettled: unsettled().map(|job| round_trip_job(job).unwrap()).collect(),
                rentals: self.rentals.values().map(|it| round_trip_rental(it).unwrap()).collect(),
            },
        };
        let has_jobs = recovered.unsettled.iter().eq(unsettled());
        hold!(Invariant::NoJobLost, has_jobs, "the store gave back other jobs than it took");
        let has_rentals = recovered.rentals.iter().eq(self.rentals.values());
        hold!(Invariant::NoRentalUnaccounted, has_rentals, "the store gave back other rentals");
        recovered
    }
}

/// A new store, or a copy of what has reached the files of another.
fn open(original: Option<&Path>) -> (Store, TempDir) {
    // In memory if possible: a copy sees what has been written, whether or not it was synced.
    let folder = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
    original.into_iter().for_each(|original| copy(original, folder.path()));
    (Store::open(&folder.path().join("db")).unwrap(), folder)
}

fn copy(from: &Path, to: &Path) {
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            fs::create_dir(&target).unwrap();
            copy(&entry.path(), &target);
        } else {
            fs::copy(entry.path(), target).unwrap();
        }
    }
}
