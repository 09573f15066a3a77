//! Whole lines from a file that arrives in pieces.

/// A longer line is read in parts, which bounds the memory and the work for each.
const MAX_LINE_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Lines {
    /// How much has been fed.
    pub offset: u64,
    /// The line that has not ended yet, or its last part.
    open: Vec<u8>,
}

impl Lines {
    /// A carriage return ends a line too, as progress bars have it.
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

    /// Ends the open line.
    pub fn finish(&mut self, mut take: impl FnMut(&str)) {
        if !self.open.is_empty() {
            take(&String::from_utf8_lossy(&self.open));
        }
        self.open.clear();
    }

    fn extend(&mut self, mut bytes: &[u8], mut take: impl FnMut(&str)) {
        while self.open.len() + bytes.len() > MAX_LINE_BYTES {
            let (fitting, rest) = bytes.split_at(MAX_LINE_BYTES - self.open.len());
            self.open.extend_from_slice(fitting);
            bytes = rest;
            match end_of_last_value(&self.open) {
                Some(end) => {
                    take(&String::from_utf8_lossy(&self.open[..end]));
                    self.open.drain(..end);
                }
                // The last bytes may be the start of a name, and the mark keeps them from passing
                // for the start of a word.
                None => drop(self.open.splice(..MAX_LINE_BYTES - 256, *b"_")),
            }
        }
        self.open.extend_from_slice(bytes);
    }
}

/// The last place where a cut parts neither a number nor a name from its value.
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
