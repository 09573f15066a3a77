//! Writes TGS's results file. Whenever a job starts or ends, the file gets a row for each job with
//! its throughput until then.

use std::{
    collections::{BTreeMap, VecDeque},
    fs::File,
    io,
    path::Path,
    time::Duration,
};

use serde::Serialize;

use super::Task;

const COLUMNS: [&str; 7] =
    ["record_time", "job_id", "model_name", "iterations", "batch_size", "priority", "throughput"];
/// The number of throughput reports that are averaged in one row.
const REPORTS_PER_ROW: usize = 4;

/// One row of the results file, with its fields in the order of [`COLUMNS`].
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Measurement {
    /// The time in seconds since the start of the replay.
    pub record_time: f64,
    pub job_id: u32,
    pub model_name: String,
    pub iterations: u64,
    pub batch_size: u64,
    pub priority: &'static str,
    /// The throughput in iterations per second.
    pub throughput: f64,
}

/// A buffer of each job's latest throughput reports since rows were last recorded.
#[derive(Default)]
pub struct Recorder<'a>(BTreeMap<u32, (&'a Task, VecDeque<f64>)>);

impl<'a> Recorder<'a> {
    pub fn report(&mut self, task: &'a Task, throughput: f64) {
        let (_, reports) = self.0.entry(task.id).or_insert((task, VecDeque::new()));
        reports.push_back(throughput);
        if reports.len() > REPORTS_PER_ROW + 1 {
            reports.pop_front();
        }
    }

    /// Turns the buffered reports into rows, and clears them. Call this when the set of running
    /// jobs changes.
    pub fn record(&mut self, time: Duration) -> Vec<Measurement> {
        let measure = |(task, mut reports): (&Task, VecDeque<f64>)| {
            // The latest report may be from after the change, so it is used only if it is alone.
            reports.truncate((reports.len() - 1).max(1));
            Measurement {
                record_time: time.as_secs_f64(),
                job_id: task.id,
                model_name: task.model.clone(),
                iterations: task.iterations,
                batch_size: task.batch_size,
                priority: task.class.name(),
                throughput: reports.iter().sum::<f64>() / reports.len() as f64,
            }
        };
        std::mem::take(&mut self.0).into_values().map(measure).collect()
    }
}

/// A results file that is flushed after every row, so that an interrupted replay keeps what it has
/// measured.
pub struct ResultsFile(csv::Writer<File>);

impl ResultsFile {
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut writer = csv::WriterBuilder::new().has_headers(false).from_path(path)?;
        writer.write_record(COLUMNS)?;
        writer.flush().map(|()| Self(writer))
    }

    /// Returns whether a file that begins with `start` is a results file written by schedhost. A
    /// file from TGS itself does not match, because its lines end with `\r\n`.
    pub fn has_results_header(start: &[u8]) -> bool {
        start.starts_with(format!("{}\n", COLUMNS.join(",")).as_bytes())
    }

    pub fn append(&mut self, row: &Measurement) -> io::Result<()> {
        // A spreadsheet would treat a cell that starts with one of these characters as a formula.
        let escape = if row.model_name.starts_with(['=', '+', '-', '@']) { "'" } else { "" };
        let model_name = format!("{escape}{}", row.model_name);
        self.0.serialize(Measurement { model_name, ..row.clone() })?;
        self.0.flush()
    }
}
