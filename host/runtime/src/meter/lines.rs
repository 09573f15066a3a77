//! Whole lines from a file that arrives in pieces.

/// A longer line is passed over, since cutting it might cut a number.
const MAX_LINE_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Lines {
    /// How much has been fed.
    pub offset: u64,
    /// The line that has not ended yet, up to one byte more than the limit.
    open: Vec<u8>,
}

impl Lines {
    /// A carriage return ends a line too, as progress bars have it.
    pub fn feed(&mut self, piece: &[u8], mut take: impl FnMut(&str)) {
        self.offset += piece.len() as u64;
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', piece) {
            self.extend(&piece[start..end]);
            self.finish(&mut take);
            start = end + 1;
        }
        self.extend(&piece[start..]);
    }

    /// Ends the open line.
    pub fn finish(&mut self, mut take: impl FnMut(&str)) {
        if (1..=MAX_LINE_BYTES).contains(&self.open.len()) {
            take(&String::from_utf8_lossy(&self.open));
        }
        self.open.clear();
    }

    fn extend(&mut self, part: &[u8]) {
        let room = MAX_LINE_BYTES + 1 - self.open.len();
        self.open.extend_from_slice(&part[..part.len().min(room)]);
    }
}
