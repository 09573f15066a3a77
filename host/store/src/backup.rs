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
};

use schedhost_core::{Job, JobId, Rental, RentalId, RentalStage};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    Error,
    database::Database,
    keys::{Key, Table},
    records::{self, Record, VERSION, encode, settings::Setting},
    tables,
};

/// The file is compacted when it has grown by this much, and by `GROWTH_FACTOR` times its size.
/// Compacting reads every unfinalized job, and holds up the scheduler meanwhile.
const MIN_GROWTH: usize = 16 << 20;
const GROWTH_FACTOR: usize = 4;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Job(Box<records::Job>),
    Rental(Box<records::Rental>),
    Setting(String, Value),
    LastJobId(u64),
}

impl Line {
    fn job(job: &Job) -> Self {
        Self::Job(Box::new(Record::from_value(job)))
    }

    fn rental(rental: &Rental) -> Self {
        Self::Rental(Box::new(Record::from_value(rental)))
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes.strip_prefix(&[VERSION])?).ok()
    }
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
        // A crash can cut the last line short. No action was taken for such a line, so it is skipped.
        for line in bytes.split(|&byte| byte == b'\n').filter_map(Line::parse) {
            match line {
                Line::Job(record) => {
                    let job: Job = (*record).into_value();
                    backup.last_job_id = backup.last_job_id.max(job.id.0);
                    backup.jobs.insert(job.id, job);
                }
                Line::Rental(record) => {
                    let rental: Rental = (*record).into_value();
                    backup.rentals.insert(rental.id, rental);
                }
                Line::Setting(name, value) => {
                    backup.settings.insert(name, value);
                }
                Line::LastJobId(id) => backup.last_job_id = backup.last_job_id.max(id),
            }
        }
        backup.jobs.retain(|_, job| !job.is_finalized());
        has_work(backup.jobs.values(), backup.rentals.values()).then_some(backup)
    }

    pub fn setting<T>(&self, setting: Setting<T>) -> Option<T> {
        (setting.from_json)(self.settings.get(setting.name)?).ok()
    }

    /// Returns how many machines are still rented.
    pub fn rented(&self) -> usize {
        self.rentals.values().filter(|rental| rental.stage != RentalStage::Ended).count()
    }

    /// Fills a new database with all of the records, or with none.
    pub(crate) fn restore_into(&self, database: &Database) -> Result<(), Error> {
        let mut batch = database.batch();
        for job in self.jobs.values() {
            tables::write_job(&mut batch, job)?;
        }
        for rental in self.rentals.values() {
            tables::write_rental(&mut batch, rental)?;
        }
        for (name, value) in &self.settings {
            batch.put(&Key::of_setting(name), value)?;
        }
        batch.put(&Table::UsedJobIds.into(), &self.last_job_id)?;
        batch.apply()?;
        database.flush()
    }
}

/// Keeps the backup file up to date.
///
/// A failure only gives a warning, because the scheduler's own records are safe. The next change to
/// a running job tries again.
pub(crate) struct BackupWriter {
    path: PathBuf,
    /// There is no file while there is nothing to lose.
    file: Option<File>,
    /// This many more bytes may be appended before the file is compacted.
    bytes_left: usize,
    has_warned: bool,
}

impl BackupWriter {
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: None, bytes_left: 0, has_warned: false }
    }

    /// Adds jobs and rentals that have just been stored in `database`.
    pub fn add_records(&mut self, database: &Database, jobs: &[&Job], rentals: &[Rental]) {
        if self.file.is_some() {
            let jobs = jobs.iter().copied().map(Line::job);
            let result = self.append(database, jobs.chain(rentals.iter().map(Line::rental)));
            self.report(result);
        } else if has_work(jobs.iter().copied(), rentals) {
            self.refresh(database);
        }
    }

    /// Adds a setting that has just been stored in `database`.
    pub fn add_setting(&mut self, database: &Database, name: &str, value: Value) {
        let result = self.append(database, [Line::Setting(name.to_owned(), value)]);
        self.report(result);
    }

    /// Rewrites the file from the database, or removes it if there is nothing to lose.
    pub fn refresh(&mut self, database: &Database) {
        let result = self.rewrite(database);
        self.report(result);
    }

    fn report(&mut self, result: io::Result<()>) {
        let Err(error) = result else { return };
        self.file = None;
        if !self.has_warned {
            self.has_warned = true;
            tracing::warn!(
                "cannot write {}: {error}; without it, removing the state folder loses track of \
                 running jobs. XDG_STATE_HOME names another place",
                self.path.display()
            );
        }
    }

    fn append(
        &mut self,
        database: &Database,
        lines: impl IntoIterator<Item = Line>,
    ) -> io::Result<()> {
        let Some(file) = &mut self.file else { return Ok(()) };
        let bytes = encode_lines(lines)?;
        if bytes.len() > self.bytes_left {
            return self.rewrite(database);
        }
        self.bytes_left -= bytes.len();
        file.write_all(&bytes)
    }

    fn rewrite(&mut self, database: &Database) -> io::Result<()> {
        self.file = None;
        let lines = all_lines(database).map_err(io::Error::other)?;
        if lines.is_empty() {
            fs::remove_file(&self.path).ok();
            return Ok(());
        }
        let bytes = encode_lines(lines)?;
        if let Some(folder) = self.path.parent() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        let temporary = self.path.with_extension("new");
        let mut file = File::create(&temporary)?;
        file.write_all(&bytes)?;
        fs::rename(temporary, &self.path)?;
        self.file = Some(file);
        self.bytes_left = MIN_GROWTH.max(GROWTH_FACTOR * bytes.len());
        Ok(())
    }
}

/// Returns no lines if there is nothing to lose.
fn all_lines(database: &Database) -> Result<Vec<Line>, Error> {
    let jobs = tables::read_unfinalized_jobs(database)?;
    let rentals = tables::read_rentals(database)?;
    if !has_work(&jobs, &rentals) {
        return Ok(Vec::new());
    }
    let mut lines = vec![Line::LastJobId(tables::last_job_id(database)?)];
    let settings = Key::from(Table::Settings);
    for row in database.rows(&settings) {
        let (key, value) = row?;
        lines.push(Line::Setting(key.name_after(&settings), database.decode(&value)?));
    }
    lines.extend(jobs.iter().map(Line::job));
    lines.extend(rentals.iter().map(Line::rental));
    Ok(lines)
}

fn has_work<'a>(
    jobs: impl IntoIterator<Item = &'a Job>,
    rentals: impl IntoIterator<Item = &'a Rental>,
) -> bool {
    jobs.into_iter().any(|job| !job.is_finalized())
        || rentals.into_iter().any(|rental| rental.stage != RentalStage::Ended)
}

fn encode_lines(lines: impl IntoIterator<Item = Line>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for line in lines {
        bytes.extend(encode(&line).map_err(io::Error::other)?);
        bytes.push(b'\n');
    }
    Ok(bytes)
}
