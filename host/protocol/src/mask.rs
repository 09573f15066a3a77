//! Keeps secrets out of logs and messages, on machines and on the host.

use memchr::memmem;

/// A shorter value would match all over a log, and is no secret anyway.
const MIN_SECRET_BYTES: usize = 4;

/// Overwrites secrets with as many asterisks, so that offsets into a log still hold.
#[derive(Clone, Default)]
pub struct Mask(Vec<String>);

impl Mask {
    /// Creates a mask for `secrets`. A secret of several lines is masked line by line.
    pub fn of<'a>(secrets: impl IntoIterator<Item = &'a String>) -> Self {
        let lines = secrets.into_iter().flat_map(|secret| secret.lines()).map(str::trim);
        let mut lines: Vec<_> =
            lines.filter(|line| line.len() >= MIN_SECRET_BYTES).map(String::from).collect();
        // One secret may be part of another.
        lines.sort_by_key(|line| std::cmp::Reverse(line.len()));
        Self(lines)
    }

    pub fn text(&self, text: &str) -> String {
        let mut bytes = text.as_bytes().to_vec();
        self.apply(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Masks a piece of a stream. Unless it `is_last`, an end that may be the beginning of a secret
    /// is cut off, to be read again with what follows.
    pub fn piece(&self, piece: &mut Vec<u8>, is_last: bool) {
        let mut end = piece.len();
        // This repeats because the cut may fall within an earlier secret.
        while let Some(length) = self.partial_secret_at_end(&piece[..end]).filter(|_| !is_last) {
            end -= length;
        }
        piece.truncate(end);
        self.apply(piece);
    }

    /// Returns the length of the longest proper prefix of a secret that `bytes` ends with.
    fn partial_secret_at_end(&self, bytes: &[u8]) -> Option<usize> {
        let prefixes =
            self.0.iter().flat_map(|secret| (1..secret.len()).map(|n| &secret.as_bytes()[..n]));
        prefixes.filter(|prefix| bytes.ends_with(prefix)).map(<[u8]>::len).max()
    }

    fn apply(&self, bytes: &mut [u8]) {
        for secret in &self.0 {
            for start in memmem::find_iter(bytes, secret).collect::<Vec<_>>() {
                bytes[start..start + secret.len()].fill(b'*');
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_wherever_the_stream_is_cut() {
        let mask = Mask::of(&["abcab", "abcabd\nline two", "1"].map(String::from));
        let log = b"1 abcab abcabd line two ab";
        for cut in 0..=log.len() {
            let mut first = log[..cut].to_vec();
            mask.piece(&mut first, false);
            let mut rest = log[first.len()..].to_vec();
            mask.piece(&mut rest, true);
            assert_eq!([first, rest].concat(), b"1 ***** ****** ******** ab", "cut at {cut}");
        }
    }
}
