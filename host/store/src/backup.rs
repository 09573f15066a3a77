//! A second copy of the records that are needed to find and stop running jobs and rented machines.
//! It is kept outside the state folder, so that it outlives `git clean` and `rm -r`.
//!
//! The file has a record on each line, and a later line replaces an earlier one. It is never
//! synced, because it guards against deletion, and is rewritten whenever the database is opened.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{MutexGuard, PoisonError},
};

use schedhost_core::{Effects, Job, JobId, Rental, RentalId, RentalStage};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    Error, Store, decode, encode,
    record::{Key, Table},
};

/// The file is compacted when it has grown by this much, and has also doubled.
const MIN_GROWTH: usize = 4 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Job(Box<Job>),
    Rental(Box<Rental>),
    Setting(String, Value),
    LastJobId(u64),
}

/// The contents of a backup file.
#[derive(Default)]
pub struct Backup {
    /// These jobs have not ended, or still hold something on a machine.
    pub jobs: BTreeMap<JobId, Job>,
    /// Rentals that have ended are included, because they count against the budget.
    pub rentals: BTreeMap<RentalId, Rental>,
    pub last_job_id: u64,
    settings: BTreeMap<String, Value>,
}

impl Backup {
    /// Returns `None` unless the file records a job or a rental that still needs attention.
    pub fn read(file: &Path) -> Option<Self> {
        let bytes = fs::read(file).ok()?;
        let mut backup = Self::default();
        // A crash can cut the last line short. Nothing was done on the strength of that line.
        for line in bytes.split(|&byte| byte == b'\n').flat_map(|line| decode(file, line)) {
            match line {
                Line::Job(job) => {
                    backup.last_job_id = backup.last_job_id.max(job.id.0);
                    backup.jobs.insert(job.id, *job);
                }
                Line::Rental(rental) => {
                    backup.rentals.insert(rental.id, *rental);
                }
                Line::Setting(name, value) => {
                    backup.settings.insert(name, value);
                }
                Line::LastJobId(id) => backup.last_job_id = backup.last_job_id.max(id),
            }
        }
        backup.jobs.retain(|_, job| !job.is_settled());
        has_work(backup.jobs.values(), backup.rentals.values()).then_some(backup)
    }

    pub fn setting<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        T::deserialize(self.settings.get(name)?).ok()
    }

    /// How many machines are still rented.
    pub fn rented(&self) -> usize {
        self.rentals.values().filter(|rental| rental.stage != RentalStage::Ended).count()
    }
}

/// Keeps the backup file up to date.
pub(crate) struct Writer {
    path: PathBuf,
    /// There is no file while there is nothing to lose.
    file: Option<File>,
    /// This many more bytes may be appended before the file is compacted.
    allowance: usize,
    has_warned: bool,
}

impl Store {
    /// From now on, keeps a backup in `file` whenever a job is unsettled or a machine is rented.
    pub fn keep_backup(&self, file: PathBuf) {
        let writer = Writer { path: file, file: None, allowance: 0, has_warned: false };
        *self.backup_writer() = Some(writer);
        self.refresh_backup();
    }

    /// Fills a new database from a backup, with all of its records or none.
    pub fn restore(&self, backup: Backup) -> Result<(), Error> {
        let effects = Effects {
            jobs: backup.jobs.into_values().collect(),
            rentals: backup.rentals.into_values().collect(),
            ..Effects::default()
        };
        let mut batch = self.batch_of(&effects)?;
        for (name, value) in &backup.settings {
            batch.insert(Key::named(name), self.encode(value)?);
        }
        batch.insert(Key::from(Table::UsedJobIds), self.encode(&backup.last_job_id)?);
        self.checked(self.db.apply_batch(batch))?;
        self.flush()
    }

    pub(crate) fn back_up_effects(&self, effects: &Effects) {
        let jobs = effects.jobs.iter().map(|job| Line::Job(Box::new(job.clone())));
        let rentals = effects.rentals.iter().map(|rental| Line::Rental(Box::new(rental.clone())));
        let needs_file = has_work(&effects.jobs, &effects.rentals);
        self.update_backup(|writer| match writer.file {
            Some(_) => self.append(writer, jobs.chain(rentals)),
            None if needs_file => self.rewrite(writer),
            None => Ok(()),
        });
    }

    pub(crate) fn back_up_setting(&self, name: &str, value: &impl Serialize) {
        self.update_backup(|writer| {
            let line = Line::Setting(name.to_owned(), serde_json::to_value(value)?);
            self.append(writer, [line])
        });
    }

    /// Rewrites the backup from the database, or removes it if there is nothing to lose.
    pub(crate) fn refresh_backup(&self) {
        self.update_backup(|writer| self.rewrite(writer));
    }

    /// A failure must not stop the scheduler, whose own records are safe. The next change to a
    /// running job tries again.
    fn update_backup(&self, update: impl FnOnce(&mut Writer) -> io::Result<()>) {
        let mut writer = self.backup_writer();
        let Some(writer) = writer.as_mut() else { return };
        let Err(error) = update(writer) else { return };
        writer.file = None;
        if !writer.has_warned {
            writer.has_warned = true;
            tracing::warn!(
                "cannot write {}: {error}; without it, removing the state folder loses track of \
                 running jobs. XDG_STATE_HOME names another place",
                writer.path.display()
            );
        }
    }

    fn append(&self, writer: &mut Writer, lines: impl IntoIterator<Item = Line>) -> io::Result<()> {
        let Some(file) = &mut writer.file else { return Ok(()) };
        let bytes = encode_lines(lines)?;
        if bytes.len() > writer.allowance {
            return self.rewrite(writer);
        }
        writer.allowance -= bytes.len();
        file.write_all(&bytes)
    }

    fn rewrite(&self, writer: &mut Writer) -> io::Result<()> {
        writer.file = None;
        let lines = self.backup_lines().map_err(io::Error::other)?;
        if lines.is_empty() {
            fs::remove_file(&writer.path).ok();
            return Ok(());
        }
        let bytes = encode_lines(lines)?;
        if let Some(folder) = writer.path.parent() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        let draft = writer.path.with_extension("new");
        let mut file = File::create(&draft)?;
        file.write_all(&bytes)?;
        fs::rename(draft, &writer.path)?;
        writer.file = Some(file);
        writer.allowance = bytes.len().max(MIN_GROWTH);
        Ok(())
    }

    /// Returns no lines if there is nothing to lose.
    fn backup_lines(&self) -> Result<Vec<Line>, Error> {
        let jobs = self.unsettled_jobs()?;
        let rentals = self.rentals()?;
        if !has_work(&jobs, &rentals) {
            return Ok(Vec::new());
        }
        let mut lines = vec![Line::LastJobId(self.last_job_id()?)];
        for entry in self.db.scan_prefix(Key::from(Table::Settings)) {
            let (key, value) = self.checked(entry)?;
            lines.push(Line::Setting(Key::name(&key), decode(&self.path, &value)?));
        }
        lines.extend(jobs.into_iter().map(|job| Line::Job(Box::new(job))));
        lines.extend(rentals.into_iter().map(|rental| Line::Rental(Box::new(rental))));
        Ok(lines)
    }

    fn backup_writer(&self) -> MutexGuard<'_, Option<Writer>> {
        self.backup.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn has_work<'a>(
    jobs: impl IntoIterator<Item = &'a Job>,
    rentals: impl IntoIterator<Item = &'a Rental>,
) -> bool {
    jobs.into_iter().any(|job| !job.is_settled())
        || rentals.into_iter().any(|rental| rental.stage != RentalStage::Ended)
}

fn encode_lines(lines: impl IntoIterator<Item = Line>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for line in lines {
        bytes.extend(encode(&line)?);
        bytes.push(b'\n');
    }
    Ok(bytes)
}
