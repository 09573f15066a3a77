//! Archived jobs are found and changed just as live ones are.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use fastrand::Rng;
use itertools::Itertools;
use schedhost_core::{Effects, Ending, Event, Job, JobId, Outcome, State, Timestamp};
use schedhost_store::{Backup, Error, Filter, Store};
use tempfile::tempdir;

use crate::{all_jobs, commit_jobs, note, open, queue};

const NAMES: [&str; 5] = ["train", "train[seed=1]", "train[seed=2]", "trainer", "näme"];
const TAGS: [&str; 3] = ["a", "ab", "train"];
const PROJECTS: [&str; 3] = ["/home/p", "/home/p/q", "/home/pq"];
const STATES: [State; 4] = [State::Queued, State::Succeeded, State::Failed, State::Cancelled];

fn job(id: u64, name: &str, state: State) -> Job {
    let mut job = Job { id: JobId(id), ..queue(1).take_effects().jobs.remove(0) };
    Arc::make_mut(&mut job.spec).name = name.into();
    with_state(job, state)
}

fn with_state(job: Job, state: State) -> Job {
    let outcome = match state {
        State::Queued | State::Running => None,
        State::Succeeded => Some(Outcome::Succeeded),
        State::Failed => Some(Outcome::Failed),
        State::Cancelled => Some(Outcome::Cancelled),
    };
    let at = Timestamp(1);
    let ending = outcome.map(|outcome| Ending { outcome, exit_code: None, reason: None, at });
    Job { ending, ..job }
}

/// Stores 300 failed jobs with names of their own and ids from 10 to 3000, and archives 200.
fn fill_archive(path: &Path) -> Vec<Job> {
    let jobs = (1..=300).map(|n| job(n * 10, &format!("job-{}", n * 10), State::Failed));
    let jobs = jobs.collect_vec();
    let events = jobs.iter().map(|job| note(job.id.0, "first")).collect();
    let store = open(path).unwrap();
    store.commit(&Effects { jobs: jobs.clone(), events, ..Effects::default() }).unwrap();
    store.archive_old_jobs().unwrap();
    store.close();
    jobs
}

fn ids_named(store: &Store, name: &str) -> Result<Vec<u64>, Error> {
    let filter = Filter { name: Some(name.into()), ..Filter::default() };
    store.find(&filter)?.map_ok(|job| job.id.0).collect()
}

/// What a store should hold.
#[derive(Default)]
struct Model {
    jobs: BTreeMap<JobId, Job>,
    events: BTreeMap<JobId, Vec<Event>>,
    last_event_number: Option<u64>,
}

impl Model {
    fn commit(&mut self, store: &Store, effects: Effects) {
        for number in store.commit(&effects).unwrap() {
            assert!(self.last_event_number.replace(number) < Some(number));
        }
        self.jobs.extend(effects.jobs.into_iter().map(|job| (job.id, job)));
        for (id, event) in effects.events {
            self.events.entry(id).or_default().push(event);
        }
    }

    /// Returns new jobs, and changes to old ones. The ids have gaps, so that they span many shards.
    fn random_effects(&self, rng: &mut Rng) -> Effects {
        let mut effects = Effects::default();
        for old in rng.choose_multiple(self.jobs.values(), 4) {
            if rng.bool() {
                effects.jobs.push(with_state(old.clone(), rng.choice(STATES).unwrap()));
            }
            effects.events.push(note(old.id.0, rng.u32(..)));
        }
        let mut id = self.jobs.keys().last().map_or(0, |id| id.0);
        for _ in 0..30 {
            id += rng.u64(1..40);
            let mut job = job(id, rng.choice(NAMES).unwrap(), rng.choice(STATES).unwrap());
            let spec = Arc::make_mut(&mut job.spec);
            spec.tags = some_of(rng, &TAGS);
            spec.project = rng.choice(PROJECTS).unwrap().into();
            effects.jobs.push(job);
        }
        effects
    }

    fn find(&self, filter: &Filter) -> Vec<Job> {
        let matches = |job: &&Job| {
            let names = [job.spec.name.as_str(), job.spec.entry_name()];
            filter.name.as_deref().is_none_or(|name| names.contains(&name))
                && filter.tags.iter().all(|tag| job.spec.tags.contains(tag))
                && filter.states.as_ref().is_none_or(|states| states.contains(&job.state()))
                && filter.projects.as_ref().is_none_or(|paths| paths.contains(&job.spec.project))
                && Some(job.id) >= filter.min_id
                && filter.max_id.is_none_or(|max| job.id <= max)
        };
        self.jobs.values().rev().filter(matches).cloned().collect()
    }

    fn check_everything(&self, store: &Store) {
        assert!(all_jobs(store).unwrap().iter().eq(self.jobs.values()));
        let unfinalized = self.jobs.values().filter(|job| !job.is_finalized());
        assert!(store.unfinalized_jobs().unwrap().iter().eq(unfinalized));
        assert_eq!(store.last_job_id().unwrap(), self.jobs.keys().last().unwrap().0);
        for (&id, expected) in &self.events {
            let events = store.events(id).unwrap().into_iter().map(|(_, event)| event);
            assert_eq!(events.collect_vec(), *expected, "job {id}");
        }
    }
}

fn some_of<T: for<'a> From<&'a str>>(rng: &mut Rng, choices: &[&str]) -> Vec<T> {
    choices.iter().filter(|_| rng.u8(..3) == 0).map(|&choice| choice.into()).collect()
}

fn random_filter(rng: &mut Rng) -> Filter {
    Filter {
        name: rng.bool().then(|| rng.choice(NAMES).unwrap().into()),
        tags: some_of(rng, &TAGS),
        states: rng.bool().then(|| rng.choose_multiple(STATES, 2)),
        projects: rng.bool().then(|| some_of::<PathBuf>(rng, &PROJECTS)),
        min_id: rng.bool().then(|| JobId(rng.u64(..6000))),
        max_id: rng.bool().then(|| JobId(rng.u64(..6000))),
    }
}

#[test]
fn any_mix_of_changes_archiving_and_reopening_finds_what_was_stored() {
    for seed in 0..2 {
        let mut rng = Rng::with_seed(seed);
        let folder = tempdir().unwrap();
        let path = folder.path().join("db");
        let mut store = open(&path).unwrap();
        let mut model = Model::default();
        for _ in 0..14 {
            model.commit(&store, model.random_effects(&mut rng));
            if rng.u8(..3) > 0 {
                store.archive_old_jobs().unwrap();
            }
            if rng.u8(..3) == 0 {
                store.close();
                store = open(&path).unwrap();
            }
            for _ in 0..4 {
                let filter = random_filter(&mut rng);
                let found: Vec<Job> = store.find(&filter).unwrap().try_collect().unwrap();
                assert!(found == model.find(&filter), "seed {seed}: {filter:?}");
            }
        }
        model.check_everything(&store);
        assert!(fs::read_dir(folder.path().join("db.archive")).unwrap().count() > 4);
    }
}

#[test]
fn jobs_that_change_while_they_are_archived_keep_their_changes() {
    let mut rng = Rng::with_seed(7);
    let folder = tempdir().unwrap();
    let store = open(&folder.path().join("db")).unwrap();
    let mut model = Model::default();
    for _ in 0..10 {
        model.commit(&store, model.random_effects(&mut rng));
    }
    let oldest = model.jobs.keys().take(40).copied().collect_vec();
    thread::scope(|scope| {
        let archiving = scope.spawn(|| store.archive_old_jobs().unwrap());
        for (count, id) in oldest.iter().cycle().enumerate() {
            model.commit(&store, Effects { events: vec![note(id.0, count)], ..Effects::default() });
            if archiving.is_finished() {
                break;
            }
        }
    });
    model.check_everything(&store);
}

#[test]
fn closing_archives_a_long_history_and_shrinks_the_live_database() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let store = open(&path).unwrap();
    let jobs = (1..=1500).map(|id| job(id, "train", State::Succeeded)).collect_vec();
    commit_jobs(&store, jobs[..400].to_vec());
    assert!(!store.is_archiving_due());
    commit_jobs(&store, jobs[400..].to_vec());
    let size = || fs::metadata(path.join("db")).unwrap().len();
    let size_before = size();
    store.close();

    assert!(size() < size_before / 4, "{} of {size_before} bytes are left", size());
    assert!(Store::is_finalized(&path));
    assert!(all_jobs(&open(&path).unwrap()).unwrap() == jobs);
}

#[test]
fn a_damaged_shard_is_reported_and_hides_only_its_own_jobs() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let jobs = fill_archive(&path);
    let shard = folder.path().join("db.archive/1024");
    fs::write(shard.join("db"), "damage").unwrap();

    let store = open(&path).unwrap();
    assert_eq!(ids_named(&store, "job-10").unwrap(), [10], "the search opened the wrong shard");
    let error = ids_named(&store, "job-1500").unwrap_err();
    assert!(matches!(&error, Error::DamagedArchive { path, .. } if *path == shard), "{error}");
    assert_eq!(fs::read(shard.with_extension("damaged").join("db")).unwrap(), b"damage");

    fs::rename(&shard, folder.path().join("aside")).unwrap();
    let others = jobs.iter().filter(|job| !(1024..=2000).contains(&job.id.0));
    assert!(all_jobs(&store).unwrap().iter().eq(others));
}

#[test]
fn a_shard_whose_term_set_is_damaged_is_still_searched() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    fill_archive(&path);
    let terms = folder.path().join("db.archive/0/terms");
    let whole = fs::read(&terms).unwrap();
    for damaged in [&[], &whole[..8], &[0; 4], &vec![0; whole.len()]] {
        fs::write(&terms, damaged).unwrap();
        assert_eq!(ids_named(&open(&path).unwrap(), "job-10").unwrap(), [10]);
    }
}

#[test]
fn the_archive_outlives_the_live_database() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let jobs = fill_archive(&path);
    fs::rename(&path, folder.path().join("aside")).unwrap();

    let store = open(&path).unwrap();
    assert!(all_jobs(&store).unwrap() == jobs[..200]);
    assert!(store.archived_id_limit().unwrap() >= 2000);
    store.commit(&Effects { events: vec![note(2000, "second")], ..Effects::default() }).unwrap();
    let events = store.events(JobId(2000)).unwrap().into_iter().map(|(_, event)| event);
    assert_eq!(events.collect_vec(), [note(2000, "first").1, note(2000, "second").1]);
}

#[test]
fn a_damaged_shard_does_not_stop_other_jobs_from_being_archived() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    fill_archive(&path);
    fs::write(folder.path().join("db.archive/1024/db"), "damage").unwrap();

    let store = open(&path).unwrap();
    commit_jobs(&store, (4001..=4100).map(|id| job(id, "new", State::Failed)).collect());
    assert!(matches!(store.archive_old_jobs(), Err(Error::DamagedArchive { .. })));
    assert!(folder.path().join("db.archive/2048/terms").exists());
    assert_eq!(store.job(JobId(2010)).unwrap().unwrap().spec.name, "job-2010");
}

#[test]
fn a_resumed_job_that_is_restored_from_the_backup_keeps_its_archived_events() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let backup_file = folder.path().join("backup");
    let resumed = with_state(fill_archive(&path).remove(0), State::Queued);
    let store = open(&path).unwrap();
    store.keep_backup(backup_file.clone());
    commit_jobs(&store, vec![resumed.clone()]);
    drop(store);
    fs::rename(&path, folder.path().join("aside")).unwrap();

    let store = open(&path).unwrap();
    store.restore(&Backup::read(&backup_file).unwrap()).unwrap();
    assert_eq!(store.events(resumed.id).unwrap().len(), 1);
    assert_eq!(store.unfinalized_jobs().unwrap(), [resumed]);
    assert_eq!(store.last_job_id().unwrap(), 3000);
}
