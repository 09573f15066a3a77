//! Parses a table's column of dates and times, in the formats of logs, databases and spreadsheets.

use std::{ops::Range, time::Duration};

use jiff::{civil, fmt::strtime::BrokenDownTime, tz::Offset};

use crate::table::{Column, Error, Row, Table};

/// Each of these date formats can be read in only one way.
const UNAMBIGUOUS_DATE_FORMATS: [&str; 16] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%Y%m%d",
    "%Y年%m月%d日",
    "%d.%m.%Y",
    "%d %B %Y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%d/%b/%Y",
    "%d-%b-%y",
    "%d %b %y",
    "%B %d, %Y",
    "%b %d, %Y",
    "%B %d %Y",
    "%b %d %Y",
];

/// The ambiguous date formats, grouped by whether the day, the month or the year comes first.
const DATE_ORDERS: [&[&str]; 3] = [
    &["%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y", "%d-%m-%y", "%d.%m.%y"],
    &["%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y", "%m-%d-%y"],
    &["%y/%m/%d", "%y-%m-%d"],
];

const TIME_FORMATS: [&str; 5] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p", "%H%M%S"];

/// The formats that `date` and C's `ctime` print, without the weekday.
const CTIME_FORMATS: [&str; 2] = ["%b %d %H:%M:%S %Y", "%b %d %H:%M:%S UTC %Y"];

#[derive(Clone, Copy, PartialEq)]
struct ParsedTime {
    local: civil::DateTime,
    offset: Option<Offset>,
}

/// A reader for a column of dates, which checks that all rows agree on date order and time zones.
pub(crate) struct DateColumn<'a> {
    table: &'a Table,
    column: Column,
    /// The formats of the one date order that fits every row. They are found when first needed.
    order: Option<&'static [&'static str]>,
    has_no_zone: bool,
    has_other_zone: bool,
}

impl<'a> DateColumn<'a> {
    pub fn new(table: &'a Table, column: Column) -> Self {
        Self { table, column, order: None, has_no_zone: false, has_other_zone: false }
    }

    /// Returns the row's time since the Unix epoch. A time with no zone is taken to be in UTC.
    pub fn read(&mut self, row: &Row) -> Result<Duration, Error> {
        let column = self.column;
        let unreadable = || {
            let problem = "is neither a number of seconds nor a time written like \
                           2017-10-09 04:20:51 or 2017-10-09 04:20:51+08:00";
            row.error(column, problem)
        };
        let text = row.text(column);
        let parsed = match parse(text, &UNAMBIGUOUS_DATE_FORMATS) {
            Some(parsed) => parsed,
            None if DATE_ORDERS.iter().all(|order| parse(text, order).is_none()) => {
                return Err(unreadable());
            }
            None => parse(text, self.detect_order()?).ok_or_else(unreadable)?,
        };

        self.has_no_zone |= parsed.offset.is_none();
        self.has_other_zone |= parsed.offset.is_some_and(|offset| offset != Offset::UTC);
        if self.has_no_zone && self.has_other_zone {
            let problem = "leaves some times with a zone and some without; give each its zone";
            return Err(row.error(column, problem));
        }
        let instant = parsed.offset.unwrap_or(Offset::UTC).to_timestamp(parsed.local).ok();
        instant
            .and_then(|instant| Duration::try_from(instant.as_duration()).ok())
            .ok_or_else(unreadable)
    }

    /// Finds the column's date order, and caches it. A date such as 29/09/2017 in any row decides
    /// the order for the whole column.
    fn detect_order(&mut self) -> Result<&'static [&'static str], Error> {
        if let Some(order) = self.order {
            return Ok(order);
        }
        let mut fitting = DATE_ORDERS.to_vec();
        let mut first_ambiguous = None;
        for row in self.table.rows() {
            let row = row?;
            let text = row.text(self.column);
            if DATE_ORDERS.iter().all(|order| parse(text, order).is_none()) {
                continue;
            }
            fitting.retain(|order| parse(text, order).is_some());
            if fitting.is_empty() {
                let problem = "has its day and month in another order than the rows above; \
                               write dates like 2017-10-09";
                return Err(row.error(self.column, problem));
            }
            let differs = |order: &&[&str]| parse(text, order) != parse(text, fitting[0]);
            if first_ambiguous.is_none() && fitting.iter().any(differs) {
                first_ambiguous = Some(row);
            }
        }
        if let Some(row) = first_ambiguous.filter(|_| fitting.len() > 1) {
            let problem = "could begin with the day, the month or the year, and no other row \
                           settles it; write dates like 2017-10-09";
            return Err(row.error(self.column, problem));
        }
        Ok(*self.order.insert(fitting[0]))
    }
}

/// Returns the first row if all the column's numbers look like dates, although they would also pass
/// for seconds. Such numbers are either a spreadsheet's days since 1900, within a few years of each
/// other, or digits such as 20171009.
pub(crate) fn first_row_if_numeric_dates(table: &Table, column: Column) -> Option<Row<'_>> {
    const YEARS_2000_TO_2050: Range<f64> = 36_526.0..54_789.0;
    const FIVE_YEARS: f64 = 1826.0;
    let first = table.rows().next()?.ok()?;
    let first_day = first.number(column).ok()?;
    let is_day = |row: Row| {
        let is_near = |day: f64| (day - first_day).abs() < FIVE_YEARS;
        row.number(column).is_ok_and(|day| YEARS_2000_TO_2050.contains(&day) && is_near(day))
    };
    let is_digits = |row: Row| {
        let text = row.text(column);
        text.len() == 8 && text.starts_with("20") && parse(text, &["%Y%m%d"]).is_some()
    };
    (table.rows().flatten().all(is_day) || table.rows().flatten().all(is_digits)).then_some(first)
}

fn parse(text: &str, date_formats: &[&str]) -> Option<ParsedTime> {
    // Spreadsheets put a narrow space before AM and PM.
    let text = text.replace(['\u{a0}', '\u{202f}'], " ");
    let mut text = text.as_str();
    if text.starts_with(char::is_alphabetic) {
        let weekday = ["%A", "%a"].into_iter().find_map(|format| parse_prefix(format, text));
        text = weekday.map_or(text, |(_, rest)| rest.trim_start_matches([',', ' ']));
    }
    let with_date = |format: &&str| {
        let (date, rest) = parse_prefix(format, text)?;
        let date = date.to_date().ok().filter(|date| date.year() >= 1970)?;
        if rest.is_empty() {
            return Some(ParsedTime {
                local: date.to_datetime(civil::Time::midnight()),
                offset: None,
            });
        }
        let rest = rest.strip_prefix([' ', 'T', 't', ',', '_', ':'])?.trim_start();
        let (time, offset) = parse_time_and_zone(rest)?;
        Some(ParsedTime { local: date.to_datetime(time), offset })
    };
    let as_ctime = |format: &str| {
        let local = BrokenDownTime::parse(format, text).ok()?.to_datetime().ok()?;
        Some(ParsedTime { local, offset: None })
    };
    date_formats.iter().find_map(with_date).or_else(|| CTIME_FORMATS.into_iter().find_map(as_ctime))
}

fn parse_time_and_zone(text: &str) -> Option<(civil::Time, Option<Offset>)> {
    // Python's logging puts a comma before the milliseconds.
    let text = text.replacen(',', ".", 1);
    TIME_FORMATS.into_iter().find_map(|format| {
        let (time, zone) = parse_prefix(format, &text)?;
        let time = time.to_time().ok()?;
        let zone = zone.trim_start();
        if zone.is_empty() {
            return Some((time, None));
        }
        // Other abbreviations are not read, since CST and IST each name several zones.
        let name = ["UTC", "GMT", "Z", "z"].into_iter().find_map(|name| zone.strip_prefix(name));
        let offset = match name.unwrap_or(zone) {
            "" => Offset::UTC,
            digits => ["%:::z", "%z"]
                .into_iter()
                .find_map(|format| BrokenDownTime::parse(format, digits).ok()?.offset())?,
        };
        Some((time, Some(offset)))
    })
}

fn parse_prefix<'a>(format: &str, text: &'a str) -> Option<(BrokenDownTime, &'a str)> {
    let (parsed, length) = BrokenDownTime::parse_prefix(format, text).ok()?;
    Some((parsed, text.get(length..)?))
}
