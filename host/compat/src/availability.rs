//! Reads recordings of a spot market, in the format of SkyPilot's spot-traces.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;

use crate::file::read_with_limit;

const MAX_BYTES: u64 = 32 << 20;
const EXPECTED_FORMAT: &str = r#"{"metadata": {"gap_seconds": 600}, "data": [1, 0, ...]}"#;

#[derive(Clone, Debug, PartialEq)]
pub struct Availability {
    pub tick: Duration,
    /// The number of spot machines that were available in each tick. There is at least one tick.
    pub counts: Vec<u32>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", file.display())]
    Io { file: PathBuf, cause: io::Error },
    #[error("{} is larger than the limit of {} MiB", .0.display(), MAX_BYTES >> 20)]
    TooLarge(PathBuf),
    #[error("{} is not a trace of availability ({problem}); write it as {EXPECTED_FORMAT}", file.display())]
    Malformed { file: PathBuf, problem: String },
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Recording {
    metadata: Metadata,
    data: Vec<f64>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Metadata {
    gap_seconds: f64,
}

pub fn read(file: &Path) -> Result<Availability, Error> {
    let bytes = read_with_limit(file, MAX_BYTES)
        .map_err(|cause| Error::Io { file: file.into(), cause })?
        .ok_or_else(|| Error::TooLarge(file.into()))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    parse(&text).map_err(|problem| Error::Malformed { file: file.into(), problem })
}

fn parse(text: &str) -> Result<Availability, String> {
    let Recording { metadata: Metadata { gap_seconds }, data } =
        serde_json::from_str(text).map_err(|error| error.to_string())?;
    if !(1.0..=86_400.0).contains(&gap_seconds) {
        return Err(format!("gap_seconds is {gap_seconds}, and must be from 1 to 86400"));
    }
    if data.is_empty() {
        return Err("data is empty".into());
    }
    let count = |(index, count): (usize, f64)| {
        (count >= 0.0 && count.fract() == 0.0).then_some(count as u32).ok_or_else(|| {
            format!("data[{index}] is {count}, which is not a valid number of machines")
        })
    };
    Ok(Availability {
        tick: Duration::from_millis((gap_seconds * 1000.0).round() as u64),
        counts: data.into_iter().enumerate().map(count).collect::<Result<_, _>>()?,
    })
}
