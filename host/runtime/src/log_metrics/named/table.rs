//! Parses tables that have a column for each metric and a row for each epoch.

use std::sync::LazyLock;

use regex::Regex;
use schedhost_core::LogMetric;

use super::{
    label::{Label, Split},
    number,
    reading::Reading,
    text::{is_counter, pattern},
};

const BARS: [char; 3] = ['|', '│', '┃'];

#[derive(Clone, Copy)]
enum Separator {
    Bar,
    Comma,
    /// A tab, or several spaces.
    Gap,
    Space,
}

/// The header of a table that has a column for at least one of the job's metrics.
pub(super) struct Header {
    separator: Separator,
    width: usize,
    /// Each metric's index, with the columns that have its name.
    columns: Vec<(usize, Vec<usize>)>,
    /// The column that counts epochs or steps.
    counter: Option<usize>,
}

impl Header {
    pub fn parse(line: &str, metrics: &[LogMetric]) -> Option<Self> {
        if line.contains(['=', ':']) {
            return None;
        }
        let separators = [Separator::Bar, Separator::Comma, Separator::Gap, Separator::Space];
        separators.into_iter().find_map(|separator| {
            let cells = separator.split(line);
            let counter = cells.iter().position(|cell| is_counter(cell));
            // Words with single spaces between them are a sentence, unless `epoch` leads them.
            let is_prose = matches!(separator, Separator::Space) && counter != Some(0);
            let has_value = cells.iter().flat_map(|cell| cell.split(' ')).any(is_numeric);
            if cells.len() < 2 || is_prose || has_value {
                return None;
            }
            let columns_of = |metric: &LogMetric| -> Vec<usize> {
                (0..cells.len()).filter(|&column| cells[column] == metric.name).collect()
            };
            let columns = metrics.iter().map(columns_of).enumerate();
            let columns: Vec<_> = columns.filter(|(_, columns)| !columns.is_empty()).collect();
            (!columns.is_empty()).then_some(Self {
                separator,
                width: cells.len(),
                columns,
                counter,
            })
        })
    }

    /// Reads a row, or returns `None` if the line is not a row of this table. Other lines may come
    /// between the rows.
    pub fn read_row(&self, line: &str, metrics: &[LogMetric]) -> Option<Vec<Reading>> {
        static PROGRESS_BAR: LazyLock<Regex> = LazyLock::new(|| pattern(r": +[0-9]+%"));
        let line = PROGRESS_BAR.find(line).map_or(line, |bar| &line[..bar.start()]);
        let mut cells = self.separator.split(line);
        if cells.len() != self.width && matches!(self.separator, Separator::Gap) {
            // A wide value may leave only one space before the next.
            cells = Separator::Space.split(line);
        }
        let has_names = line.contains('=') || line.contains(": ");
        if cells.len() != self.width || has_names || !cells.iter().any(|cell| is_numeric(cell)) {
            return None;
        }
        let label = match self.counter {
            Some(counter) if !is_numeric(cells[counter]) => return None,
            Some(_) => {
                let split = cells.iter().find(|cell| Split::parse(cell).is_some());
                split.map(|cell| Label::of_row(cell))
            }
            None => {
                let text = cells.iter().find(|cell| !cell.is_empty() && !is_numeric(cell));
                text.map(|cell| Label::of_row(cell))
            }
        };

        let mut readings = Vec::new();
        for (index, columns) in &self.columns {
            let metric = &metrics[*index];
            let cell = cells[columns[0]];
            let Some(mut number) = number::after_name(&format!("={cell}"), line, metric) else {
                continue;
            };
            if columns.len() > 1 {
                number = Err("a table has several columns of that name; give each its own".into());
            }
            let label = label.clone().unwrap_or_default();
            readings.push(Reading { metric: *index, label, stands_alone: false, number });
        }
        (!readings.is_empty()).then_some(readings)
    }
}

impl Separator {
    fn split(self, line: &str) -> Vec<&str> {
        let line = line.trim();
        match self {
            Self::Bar => {
                let line = line.strip_prefix(BARS).unwrap_or(line);
                let line = line.strip_suffix(BARS).unwrap_or(line);
                line.split(BARS).map(str::trim).collect()
            }
            Self::Comma => line.split(',').map(str::trim).collect(),
            Self::Gap => {
                let cells = line.split('\t').flat_map(|part| part.split("  "));
                cells.map(str::trim).filter(|cell| !cell.is_empty()).collect()
            }
            Self::Space => line.split_whitespace().collect(),
        }
    }
}

fn is_numeric(cell: &str) -> bool {
    let unsigned = cell.trim_start_matches(['-', '+', '−', '.']);
    unsigned.starts_with(|c: char| c.is_ascii_digit()) || unsigned.parse::<f64>().is_ok()
}
