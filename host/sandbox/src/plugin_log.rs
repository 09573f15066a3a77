//! Forwards a plugin's output to `tracing`, both from the `log` import and from stdout and stderr.

use std::{
    collections::VecDeque,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{
    bindings::log::Level,
    text::{MAX_TEXT_CHARS, sanitize},
};

const TARGET: &str = "schedhost::plugin";
const LINES_PER_CALL: usize = 100;
const LINES_PER_MINUTE: usize = 300;
/// The number of stderr lines that are kept to explain a trap. It is enough for an exception and
/// for the lines that a language's runtime prints after one.
const MAX_ERROR_LINES: usize = 4;

#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Out,
    Err,
}

/// The start of the current minute and the number of lines logged in it. All of a plugin's
/// instances share one count, so a restart does not reset the limit.
#[derive(Clone, Default)]
pub(crate) struct LogRateLimit(Arc<Mutex<Option<(Instant, usize)>>>);

impl LogRateLimit {
    /// Counts a line, and returns its number within the current minute.
    fn count(&self, now: Instant) -> usize {
        let mut minute = self.0.lock();
        minute.take_if(|(started, _)| now.duration_since(*started) >= Duration::from_mins(1));
        let (_, lines) = minute.get_or_insert((now, 0));
        *lines += 1;
        *lines
    }
}

/// One instance's log.
pub(crate) struct PluginLog {
    plugin: String,
    log_rate_limit: LogRateLimit,
    lines_in_call: usize,
    /// The unfinished line of each stream.
    pending: [Vec<u8>; 2],
    /// The most recent error output. A trap has no message, but a panic or an exception is logged
    /// or printed just before the trap.
    error_lines: VecDeque<String>,
}

impl PluginLog {
    pub fn new(plugin: String, log_rate_limit: LogRateLimit) -> Self {
        Self {
            plugin,
            log_rate_limit,
            lines_in_call: 0,
            pending: Default::default(),
            error_lines: VecDeque::new(),
        }
    }

    pub fn log(&mut self, level: Level, message: &str) {
        if level == Level::Error {
            self.error_lines = [sanitize(message)].into();
        }
        self.emit(level, message);
    }

    pub fn write(&mut self, stream: Stream, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let line = &mut self.pending[stream as usize];
            let free_bytes = (MAX_TEXT_CHARS * char::MAX_LEN_UTF8).saturating_sub(line.len());
            line.extend_from_slice(&piece[..piece.len().min(free_bytes)]);
            if piece.ends_with(b"\n") {
                self.end_line(stream);
            }
        }
    }

    /// Flushes unfinished lines, resets the limit for a call, and returns the call's most recent
    /// error output as one line, if there was any.
    pub fn end_call(&mut self) -> Option<String> {
        self.end_line(Stream::Out);
        self.end_line(Stream::Err);
        self.lines_in_call = 0;
        let lines = Vec::from(mem::take(&mut self.error_lines));
        (!lines.is_empty()).then(|| sanitize(&lines.join(" ")))
    }

    fn end_line(&mut self, stream: Stream) {
        let line = mem::take(&mut self.pending[stream as usize]);
        let line = String::from_utf8_lossy(line.trim_ascii_end());
        match stream {
            _ if line.is_empty() => {}
            Stream::Out => self.emit(Level::Info, &line),
            Stream::Err => {
                self.emit(Level::Warn, &line);
                if self.error_lines.len() == MAX_ERROR_LINES {
                    self.error_lines.pop_front();
                }
                self.error_lines.push_back(line.into_owned());
            }
        }
    }

    fn emit(&mut self, level: Level, message: &str) {
        // A line at a disabled level does not count against the limits.
        macro_rules! emit {
            ($level:ident) => {
                if tracing::enabled!(target: TARGET, tracing::Level::$level) {
                    let is_admitted = self.admit();
                    if is_admitted {
                        let plugin = self.plugin.as_str();
                        let message = sanitize(message);
                        tracing::event!(
                            target: TARGET, tracing::Level::$level, plugin, "{message}"
                        );
                    }
                }
            };
        }
        match level {
            Level::Debug => emit!(DEBUG),
            Level::Info => emit!(INFO),
            Level::Warn => emit!(WARN),
            Level::Error => emit!(ERROR),
        }
    }

    /// Counts a line against the limits, and returns whether it may be logged. The first line over
    /// a limit is replaced by a warning.
    fn admit(&mut self) -> bool {
        self.lines_in_call += 1;
        if self.lines_in_call > LINES_PER_CALL + 1 {
            return false;
        }
        let (limit, span) = match self.log_rate_limit.count(Instant::now()) {
            line if line > LINES_PER_MINUTE + 1 => return false,
            line if line > LINES_PER_MINUTE => (LINES_PER_MINUTE, "minute"),
            _ if self.lines_in_call > LINES_PER_CALL => (LINES_PER_CALL, "call"),
            _ => return true,
        };
        let plugin = self.plugin.as_str();
        tracing::warn!(target: TARGET, plugin, "over {limit} lines in a {span}; the rest are dropped");
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_limit_resets_after_a_minute() {
        let log_rate_limit = LogRateLimit::default();
        let start = Instant::now();
        let at = |seconds| log_rate_limit.count(start + Duration::from_secs(seconds));
        assert_eq!([at(0), at(30), at(59), at(60), at(61)], [1, 2, 3, 1, 2]);
    }
}
