//! Reads CSV files as people save them: with a byte-order mark, any line ending, commas, semicolons
//! or tabs, titles above the header, blank rows, and column names in any case.

use std::{
    cell::OnceCell,
    fmt::Display,
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use csv::{ReaderBuilder, StringRecord, Trim};

use crate::{
    file::read_with_limit,
    number::{DecimalMark, Interpretations},
};

pub const MAX_BYTES: u64 = 256 << 20;
const MAX_LINES: usize = 5_000_000;
const MAX_LINE_BYTES: usize = 1 << 20;
/// The header must be among this many rows from the top.
const HEADER_SEARCH_ROWS: usize = 30;
const DELIMITERS: [u8; 4] = *b",;\t|";
/// Times are limited to about 3,000 years, so that their sums cannot overflow.
const MAX_SECONDS: f64 = 1e11;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", file.display())]
    Io { file: PathBuf, cause: io::Error },
    #[error("{} is larger than the limit of {} MiB; split it", .0.display(), MAX_BYTES >> 20)]
    TooLarge(PathBuf),
    #[error("{} has no rows of data", .0.display())]
    Empty(PathBuf),
    #[error("{}, line {line}: no column is called {wanted}; found {found}", file.display())]
    NoColumn { file: PathBuf, line: usize, wanted: String, found: String },
    #[error("{}, line {line}: {problem}", file.display())]
    Line { file: PathBuf, line: usize, problem: String },
}

/// The names that a column may have, best first. Case, spaces and punctuation are ignored.
pub type Names<'a> = &'a [&'a str];

#[derive(Clone, Copy, Debug)]
pub struct Column(usize);

pub struct Table {
    file: PathBuf,
    text: String,
    delimiter: u8,
    header: StringRecord,
    header_line: usize,
    numeric_columns: Vec<Column>,
    decimal_marks: OnceCell<Vec<DecimalMark>>,
}

impl Table {
    /// Reads a table, and returns it with the `required` columns in the same order. The header is
    /// the first row that names all of those columns.
    pub fn read<const N: usize>(
        file: &Path,
        required: [Names; N],
    ) -> Result<(Self, [Column; N]), Error> {
        let text = read_text(file)?;
        let count_required = |row: &StringRecord| {
            required.iter().filter_map(|names| find_column(row, names)).count()
        };
        let candidates = DELIMITERS.into_iter().flat_map(|delimiter| {
            let top = records(&text, delimiter).take(HEADER_SEARCH_ROWS);
            top.map(move |(line, row)| (delimiter, line, row))
        });
        let best = candidates.min_by_key(|(_, line, row)| (N - count_required(row), *line));
        let (delimiter, header_line, header) = best.ok_or_else(|| Error::Empty(file.into()))?;
        let table = Self {
            file: file.into(),
            text,
            delimiter,
            header,
            header_line,
            numeric_columns: Vec::new(),
            decimal_marks: OnceCell::new(),
        };

        let mut columns = [Column(0); N];
        for (column, names) in columns.iter_mut().zip(required) {
            *column = table.required(names)?;
        }
        if table.rows().next().is_none() {
            return Err(Error::Empty(file.into()));
        }
        Ok((table, columns))
    }

    pub fn required(&self, names: Names) -> Result<Column, Error> {
        self.column(names)?.ok_or_else(|| Error::NoColumn {
            file: self.file.clone(),
            line: self.header_line,
            wanted: names.join(" or "),
            found: excerpt(&self.header.iter().collect::<Vec<_>>().join(", "), 200),
        })
    }

    /// Finds a column that may be absent. Two columns with its name are an error.
    pub fn column(&self, names: Names) -> Result<Option<Column>, Error> {
        let Some(index) = find_column(&self.header, names) else { return Ok(None) };
        let name = &self.header[index];
        if self.header.iter().skip(index + 1).any(|other| is_same_name(other, name)) {
            let problem = format!("two columns are called {name}; rename one");
            return Err(self.error(self.header_line, problem));
        }
        Ok(Some(Column(index)))
    }

    /// Sets the numeric columns, whose cells show what a number such as `1,234` means.
    pub fn with_numbers_in(self, columns: impl IntoIterator<Item = Column>) -> Self {
        Self { numeric_columns: columns.into_iter().collect(), ..self }
    }

    /// Returns the decimal marks that the table's unambiguous numbers are written with.
    fn decimal_marks(&self) -> &[DecimalMark] {
        self.decimal_marks.get_or_init(|| {
            let mut marks = Vec::new();
            for row in self.rows().flatten() {
                for &column in &self.numeric_columns {
                    if let Some(mark) = Interpretations::of(row.text(column)).implied_decimal_mark()
                        && !marks.contains(&mark)
                    {
                        marks.push(mark);
                    }
                }
            }
            marks
        })
    }

    /// Returns the rows below the header, apart from those that are blank or repeat the header.
    pub fn rows(&self) -> impl Iterator<Item = Result<Row<'_>, Error>> {
        records(&self.text, self.delimiter)
            .filter(|(line, cells)| *line > self.header_line && *cells != self.header)
            .map(|(line, cells)| match self.row_problem(&cells) {
                Some(problem) => Err(self.error(line, problem)),
                None => Ok(Row { table: self, line, cells }),
            })
    }

    fn row_problem(&self, cells: &StringRecord) -> Option<String> {
        let delimiter = char::from(self.delimiter);
        let width = self.header.len();
        // An unclosed quote pulls the rows below it into one cell, and the CSV reader reports no
        // error for that.
        let has_rows =
            |cell: &str| cell.lines().skip(1).any(|line| line.split(delimiter).count() >= width);
        if cells.iter().skip(width).any(|cell| !cell.is_empty()) {
            Some(format!("it has more cells than the header; quote any that has a {delimiter:?}"))
        } else if cells.iter().any(has_rows) {
            Some("a quote is opened and not closed".into())
        } else {
            None
        }
    }

    fn error(&self, line: usize, problem: String) -> Error {
        Error::Line { file: self.file.clone(), line, problem }
    }
}

pub struct Row<'a> {
    table: &'a Table,
    /// The row's line number, counted from 1 as in an editor.
    pub line: usize,
    cells: StringRecord,
}

impl Row<'_> {
    /// Returns the trimmed cell, which is empty if the row ends before the column.
    pub fn text(&self, column: Column) -> &str {
        self.cells.get(column.0).unwrap_or_default()
    }

    /// Returns `column` if it exists and this row's cell in it is not empty.
    pub fn filled(&self, column: Option<Column>) -> Option<Column> {
        column.filter(|&column| !self.text(column).is_empty())
    }

    /// Parses a finite number, with a decimal point or comma, and optionally grouped thousands.
    pub fn number(&self, column: Column) -> Result<f64, Error> {
        self.parse_number(self.text(column), column, false)
    }

    /// Parses a number like [`number`](Self::number), but allows a per cent sign after it.
    pub fn percentage(&self, column: Column) -> Result<f64, Error> {
        self.parse_number(self.text(column).trim_end_matches('%').trim_end(), column, false)
    }

    /// Parses a whole number, even if it is written like `4.0` or `15,000`.
    pub fn whole<T: TryFrom<i64>>(&self, column: Column) -> Result<T, Error> {
        let number = self.parse_number(self.text(column), column, true)?;
        if number.fract() != 0.0 {
            return Err(self.error(column, "is not a whole number"));
        }
        let problem = if number < 0.0 { "is negative" } else { "is too large" };
        T::try_from(number as i64).map_err(|_| self.error(column, problem))
    }

    /// Parses a duration to the nearest millisecond. It may be seconds, `1:02:03` or `1h 30m`.
    pub fn seconds(&self, column: Column) -> Result<Duration, Error> {
        let text = self.text(column);
        let seconds =
            self.number(column).or_else(|error| parse_duration_text(text).ok_or(error))?;
        match seconds {
            ..0.0 => Err(self.error(column, "is negative")),
            MAX_SECONDS.. => Err(self.error(column, "is too large for a number of seconds")),
            seconds => Ok(Duration::from_millis((seconds * 1e3).round() as u64)),
        }
    }

    fn parse_number(&self, text: &str, column: Column, is_whole: bool) -> Result<f64, Error> {
        let (with_point, with_comma) = match Interpretations::of(text) {
            Interpretations { with_point: Some(one), with_comma: Some(other) } if one != other => {
                (one, other)
            }
            Interpretations { with_point, with_comma } => {
                let number = with_point.or(with_comma);
                return number
                    .ok_or_else(|| self.error(column, "is not a plain number, such as 1234.5"));
            }
        };
        // Only ambiguous numbers such as `1,234` or `1.234` reach this point.
        let has_comma = text.contains(',');
        // Spreadsheets separate cells with semicolons where the comma is the decimal mark.
        let is_semicolon_file = self.table.delimiter == b';';
        match self.table.decimal_marks() {
            [DecimalMark::Point] => Ok(with_point),
            [DecimalMark::Comma] => Ok(with_comma),
            [] if is_whole && has_comma && !is_semicolon_file => Ok(with_point),
            [] if is_whole && !has_comma && is_semicolon_file => Ok(with_comma),
            [] if !is_whole && !has_comma && !is_semicolon_file => Ok(with_point),
            _ if has_comma => Err(self.error(
                column,
                "could have a decimal comma or a thousands separator; \
                 write it with a decimal point or with neither",
            )),
            _ => Err(self.error(column, "could have a thousands separator; write only its digits")),
        }
    }

    /// Builds an error that names the line, the column and the cell. In the message, `problem`
    /// follows the word "which".
    pub fn error(&self, column: Column, problem: impl Display) -> Error {
        let name = excerpt(&self.table.header[column.0], 40);
        let problem = match self.text(column) {
            "" => format!("{name} is empty; fill it in, or remove the row"),
            text => format!("{name} is `{}`, which {problem}", excerpt(text, 40)),
        };
        self.table.error(self.line, problem)
    }
}

/// Reads `1:02:03`, Slurm's `2-01:02:03`, or a time with units such as `90s`.
pub(crate) fn parse_duration_text(text: &str) -> Option<f64> {
    if !text.contains(':') {
        return humantime::parse_duration(text).ok().map(|time| time.as_secs_f64());
    }
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let [hours, minutes, seconds] = clock.split(':').collect::<Vec<_>>()[..] else { return None };
    let whole = |text: &str| text.parse::<u32>().ok().map(f64::from);
    let is_below_sixty = |value: &f64| (0.0..60.0).contains(value);
    let minutes = whole(minutes).filter(is_below_sixty)?;
    let seconds = seconds.replace(',', ".").parse().ok().filter(is_below_sixty)?;
    Some(((whole(days)? * 24.0 + whole(hours)?) * 60.0 + minutes) * 60.0 + seconds)
}

fn read_text(file: &Path) -> Result<String, Error> {
    let bytes = read_with_limit(file, MAX_BYTES)
        .map_err(|cause| Error::Io { file: file.into(), cause })?
        .ok_or_else(|| Error::TooLarge(file.into()))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    // The lines are limited, because a parsed short row or empty cell takes many times its size in
    // the file.
    for (line, text) in (1..).zip(text.lines()) {
        let problem = if line > MAX_LINES {
            format!("a file can have at most {MAX_LINES} lines; split it")
        } else if text.len() > MAX_LINE_BYTES {
            format!("it is over {} MiB long; is this a CSV file?", MAX_LINE_BYTES >> 20)
        } else {
            continue;
        };
        return Err(Error::Line { file: file.into(), line, problem });
    }
    let is_garbled = |c| c == '\0' || (malformed && c == char::REPLACEMENT_CHARACTER);
    if let Some(offset) = text.find(is_garbled) {
        let problem = "it is not UTF-8 text; save the file as CSV UTF-8".into();
        return Err(Error::Line {
            file: file.into(),
            line: text[..offset].matches('\n').count() + 1,
            problem,
        });
    }
    Ok(text)
}

/// Returns the rows that are not blank, each with its line number.
fn records(text: &str, delimiter: u8) -> impl Iterator<Item = (usize, StringRecord)> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(Trim::All);
    // The reader cannot fail, since the text is valid and in memory, and rows may have any length.
    let rows = builder.from_reader(text.as_bytes()).into_records().map_while(Result::ok);
    rows.filter(|row| !row.as_slice().is_empty()).filter_map(move |row| {
        // A row's position is before any empty lines that the reader skipped, so those are added.
        let position = row.position()?;
        let rest = text.as_bytes().get(position.byte() as usize..)?;
        let skipped = rest.iter().take_while(|&&byte| byte == b'\n').count();
        Some((position.line() as usize + skipped, row))
    })
}

fn find_column(header: &StringRecord, names: Names) -> Option<usize> {
    names.iter().find_map(|name| header.iter().position(|cell| is_same_name(cell, name)))
}

fn is_same_name(one: &str, other: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase)
    }
    letters(one).eq(letters(other))
}

fn excerpt(text: &str, limit: usize) -> String {
    let shown = text.chars().take(limit).map(|c| if c.is_control() { ' ' } else { c });
    shown.chain(text.chars().nth(limit).map(|_| '…')).collect()
}
