//! What a plugin says, by the `log` import or on stdout and stderr, on its way to `tracing`.

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use crate::{
    bindings::log::Level,
    guest::{MAX_TEXT_CHARS, tame},
};

const TARGET: &str = "schedhost::plugin";
const LINES_PER_CALL: usize = 100;
const LINES_PER_MINUTE: usize = 300;
/// Enough for an exception, and for what a language's runtime adds after it.
const LAST_WORDS: usize = 4;

#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Out,
    Err,
}

/// The lines of the present minute. All of a plugin's instances share one, so a restart gains it
/// none.
#[derive(Clone, Default)]
pub(crate) struct LogRateLimit(Arc<Mutex<Option<(Instant, usize)>>>);

impl LogRateLimit {
    /// Counts a line, and gives its number within its minute.
    fn count(&self, now: Instant) -> usize {
        let mut minute = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        minute.take_if(|(began, _)| now.duration_since(*began) >= Duration::from_mins(1));
        let (_, lines) = minute.get_or_insert((now, 0));
        *lines += 1;
        *lines
    }
}

/// One instance's log.
pub(crate) struct Journal {
    plugin: String,
    ration: LogRateLimit,
    lines_in_call: usize,
    /// The unfinished line of each stream.
    pending: [Vec<u8>; 2],
    /// A trap has no message, but a panic or an exception is logged or printed just before it.
    error_line: VecDeque<String>,
}

impl Journal {
    pub fn new(plugin: String, ration: LogRateLimit) -> Self {
        let (pending, error_line) = Default::default();
        Self { plugin, ration, lines_in_call: 0, pending, error_line }
    }

    pub fn log(&mut self, level: Level, message: &str) {
        if level == Level::Error {
            self.error_line = [tame(message)].into();
        }
        self.emit(level, message);
    }

    pub fn write(&mut self, stream: Stream, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let line = &mut self.pending[stream as usize];
            let room = (MAX_TEXT_CHARS * char::MAX_LEN_UTF8).saturating_sub(line.len());
            line.extend_from_slice(&piece[..piece.len().min(room)]);
            if piece.ends_with(b"\n") {
                self.end_line(stream);
            }
        }
    }

    /// Gives the call's last words, if it had any.
    pub fn end_call(&mut self) -> Option<String> {
        self.end_line(Stream::Out);
        self.end_line(Stream::Err);
        self.lines_in_call = 0;
        let words = Vec::from(mem::take(&mut self.error_line));
        (!words.is_empty()).then(|| tame(&words.join(" ")))
    }

    fn end_line(&mut self, stream: Stream) {
        let line = mem::take(&mut self.pending[stream as usize]);
        let line = String::from_utf8_lossy(line.trim_ascii_end());
        match stream {
            _ if line.is_empty() => {}
            Stream::Out => self.emit(Level::Info, &line),
            Stream::Err => {
                self.emit(Level::Warn, &line);
                if self.error_line.len() == LAST_WORDS {
                    self.error_line.pop_front();
                }
                self.error_line.push_back(line.into_owned());
            }
        }
    }

    fn emit(&mut self, level: Level, message: &str) {
        // A line that nobody would see uses up nothing.
        macro_rules! emit {
            ($level:ident) => {
                if tracing::enabled!(target: TARGET, tracing::Level::$level) && self.admit() {
                    let (plugin, message) = (self.plugin.as_str(), tame(message));
                    tracing::event!(target: TARGET, tracing::Level::$level, plugin, "{message}");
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

    /// Whether there is room for a line. The first for which there is none becomes a notice.
    fn admit(&mut self) -> bool {
        self.lines_in_call += 1;
        if self.lines_in_call > LINES_PER_CALL + 1 {
            return false;
        }
        let (limit, span) = match self.ration.count(Instant::now()) {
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
    fn the_ration_is_renewed_after_a_minute() {
        let (ration, start) = (LogRateLimit::default(), Instant::now());
        let at = |seconds| ration.count(start + Duration::from_secs(seconds));
        assert_eq!([at(0), at(30), at(59), at(60), at(61)], [1, 2, 3, 1, 2]);
    }
}
