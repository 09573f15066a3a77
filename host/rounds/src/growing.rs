//! Lets one thread read a file while another is still writing it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

/// An output that is still being written.
pub struct GrowingFile {
    pub file: File,
    /// The size that the file will have.
    pub size: u64,
    pub progress: Progress,
}

/// How much of a file has been written, for its readers.
#[derive(Debug, Clone, Default)]
pub struct Progress(Arc<(Mutex<State>, Condvar)>);

#[derive(Debug, Default)]
struct State {
    /// Every byte before this offset has been written.
    complete: u64,
    /// The ends of the written ranges that lie beyond a gap, by their starts.
    ahead: BTreeMap<u64, u64>,
    has_ended: bool,
}

impl Progress {
    /// Waits until the first `bytes` bytes have been written. Fails if the writer ends before that.
    pub fn wait_for(&self, bytes: u64) -> io::Result<()> {
        let (state, changed) = &*self.0;
        let mut state = state.lock();
        changed.wait_while(&mut state, |state| state.complete < bytes && !state.has_ended);
        if state.complete < bytes { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }
}

/// The writer's side of a [`Progress`]. Dropping it tells the readers that no more is coming.
#[derive(Debug, Default)]
pub struct ProgressWriter(Progress);

impl ProgressWriter {
    pub fn progress(&self) -> Progress {
        self.0.clone()
    }

    /// Records that `range` has been written. If bytes are written a second time, the readers may
    /// have seen others in their place, so all their later reads fail.
    pub fn add(&self, range: Range<u64>) {
        let (state, changed) = &*self.0.0;
        let state = &mut *state.lock();
        if range.is_empty() || state.has_ended {
            return;
        }
        if range.start < state.complete {
            *state = State { has_ended: true, ..State::default() };
        } else {
            state.ahead.insert(range.start, range.end);
            while let Some(end) = state.ahead.remove(&state.complete) {
                state.complete = end;
            }
        }
        changed.notify_all();
    }

    /// Tells the readers that no more is coming.
    pub(crate) fn end(&self) {
        let (state, changed) = &*self.0.0;
        state.lock().has_ended = true;
        changed.notify_all();
    }
}

impl Drop for ProgressWriter {
    fn drop(&mut self) {
        self.end();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn readable_after(ranges: &[(u64, u64)]) -> Option<u64> {
        let writer = ProgressWriter::default();
        ranges.iter().for_each(|&(start, end)| writer.add(start..end));
        let progress = writer.progress();
        drop(writer);
        (1..=9).rfind(|&bytes| progress.wait_for(bytes).is_ok())
    }

    #[test]
    fn only_the_bytes_before_the_first_gap_can_be_read() {
        assert_eq!(readable_after(&[(2, 4), (0, 2), (5, 9)]), Some(4));
        assert_eq!(readable_after(&[(5, 9), (2, 5), (0, 2)]), Some(9));
    }

    #[test]
    fn a_file_that_is_written_again_cannot_be_read() {
        assert_eq!(readable_after(&[(0, 4), (0, 2), (2, 9)]), None);
    }
}
