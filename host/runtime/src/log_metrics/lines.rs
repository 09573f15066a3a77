//! Assembles whole lines from a file that arrives in pieces.

/// A longer line is read in parts, which bounds the memory and the work for each.
const MAX_LINE_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Lines {
    /// The number of bytes that have been fed.
    pub offset: u64,
    /// The line that has not ended yet, or its last part.
    partial_line: Vec<u8>,
}

impl Lines {
    /// Calls `take` with each line that `piece` completes. A carriage return ends a line too,
    /// because progress bars use it that way.
    pub fn feed(&mut self, piece: &[u8], mut take: impl FnMut(&str)) {
        self.offset += piece.len() as u64;
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', piece) {
            self.extend(&piece[start..end], &mut take);
            self.finish(&mut take);
            start = end + 1;
        }
        self.extend(&piece[start..], &mut take);
    }

    /// Ends the unfinished line, and passes it to `take`.
    pub fn finish(&mut self, mut take: impl FnMut(&str)) {
        if !self.partial_line.is_empty() {
            take(&String::from_utf8_lossy(&self.partial_line));
        }
        self.partial_line.clear();
    }

    fn extend(&mut self, mut bytes: &[u8], mut take: impl FnMut(&str)) {
        while self.partial_line.len() + bytes.len() > MAX_LINE_BYTES {
            let (fitting, rest) = bytes.split_at(MAX_LINE_BYTES - self.partial_line.len());
            self.partial_line.extend_from_slice(fitting);
            bytes = rest;
            match end_of_last_value(&self.partial_line) {
                Some(end) => {
                    take(&String::from_utf8_lossy(&self.partial_line[..end]));
                    self.partial_line.drain(..end);
                }
                // The last bytes are kept because they may be the start of a name. The underscore
                // keeps them from being mistaken for the start of a word.
                None => {
                    self.partial_line.splice(..MAX_LINE_BYTES - 256, *b"_");
                }
            }
        }
        self.partial_line.extend_from_slice(bytes);
    }
}

/// Returns the last position at which a cut neither splits a number nor separates a name from its
/// value.
fn end_of_last_value(line: &[u8]) -> Option<usize> {
    let is_between = |bytes: &[u8]| match bytes {
        [before, b' ', after] => {
            (before.is_ascii_digit() || *before == b',')
                && (after.is_ascii_alphabetic() || b"\"'".contains(after))
        }
        _ => false,
    };
    line.windows(3).rposition(is_between).map(|start| start + 1)
}
