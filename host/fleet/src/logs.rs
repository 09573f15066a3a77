//! Reads the host's copies of a process's logs.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{Status, error::sanitize, failure_line};

/// Receives the path and the new size of a log's copy, after each append to it.
pub type LogListener = Arc<dyn Fn(&Path, u64) + Send + Sync>;

/// Where on the host a process's logs are copied to.
#[derive(Clone, Debug)]
pub struct Logs {
    pub stdout: PathBuf,
    pub stderr: PathBuf,
}

impl Logs {
    /// Returns the two files whose names begin with `stem`.
    pub fn at(stem: &Path) -> Self {
        Self { stdout: stem.with_extension("out"), stderr: stem.with_extension("err") }
    }

    /// Returns whether the copies are as long as the logs were at this status.
    pub fn have_caught_up_with(&self, status: &Status) -> bool {
        let size = |path: &Path| path.metadata().map_or(0, |file| file.len());
        size(&self.stdout) >= status.stdout && size(&self.stderr) >= status.stderr
    }

    /// Returns the end of stderr, or of stdout if stderr is blank.
    pub fn tail(&self) -> String {
        self.last_bytes(8 << 10)
    }

    fn last_bytes(&self, count: u64) -> String {
        let tail = |path: &PathBuf| -> io::Result<Vec<u8>> {
            let mut file = File::open(path)?;
            let mut tail = Vec::new();
            let start = file.metadata()?.len().saturating_sub(count);
            file.seek(SeekFrom::Start(start))?;
            file.read_to_end(&mut tail)?;
            let first_line = tail.iter().position(|&byte| byte == b'\n').filter(|_| start > 0);
            Ok(tail.split_off(first_line.map_or(0, |end| end + 1)))
        };
        let mut tails = [&self.stderr, &self.stdout].into_iter().filter_map(|path| tail(path).ok());
        String::from_utf8_lossy(
            &tails.find(|tail| !tail.trim_ascii().is_empty()).unwrap_or_default(),
        )
        .into()
    }

    /// Returns the line that most likely says what went wrong.
    pub fn error_line(&self) -> Option<String> {
        // Under torchrun, the tracebacks of many workers may follow the one that matters.
        failure_line::find(&self.last_bytes(256 << 10)).map(|line| sanitize(line.as_bytes()))
    }
}
