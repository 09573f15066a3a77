//! Mutations that mostly keep an input's form. They act on its numbers, quoted strings, words,
//! bracketed groups and lines, which JSON, TOML, YAML, CSV and a machine's replies all have.

use std::ops::Range;

use fastrand::Rng;

/// The most bytes that one repetition adds, and the input size beyond which nothing is repeated.
const MAX_GROWTH: usize = 1 << 16;

const NUMBERS: &str = "0 1 -1 -0.0 0.5 255 256 65535 65536 2147483647 2147483648 -2147483649 \
    4294967295 4294967296 9007199254740993 9223372036854775807 9223372036854775808 \
    18446744073709551615 18446744073709551616 1e11 1e19 1e38 1e308 1.7976931348623157e308 \
    -1.7976931348623157e308 1e999 5e-324 nan inf -inf 007 +1 1,5 0x10 1_000";

#[rustfmt::skip]
const WORDS: &[&[u8]] = &[
    b"", b" ", b"\t", b"\n", b"\r", b"\r\n", b"\0", b"\xff", b"\xc3", b"\xef\xbb\xbf",
    // A terminal or a browser acts on these sequences, given both raw and with JSON escapes.
    b"\x1b[2J", b"\x1b]0;x\x07", b"\xc2\x9b", b"\xe2\x80\xae", br"\u001b[2J", br"\u009b", br"\u202e",
    br"\n", br"\u0000", br"\ud800", b"<script>", b"\">",
    // The first two letters change their length in the other case.
    "ß".as_bytes(), "İ".as_bytes(), "🦀".as_bytes(),
    b".", b"..", b"../", b"../../x", b"/", b"//", b"/x", b"~", b"-", b"--", b"*", b"**", b"?", b"!",
    b"\\", b"'", b"\"", b"$(x)", b"`", b"%", b"#", b"@", b"|", b",", b";", b":", b"=", b"&a", b"*a",
    b"{", b"}", b"[", b"]", b"{}", b"[]", b"[[0]]", b"null", b"true",
];

pub fn mutate(input: &mut Vec<u8>, donor: &[u8], rng: &mut Rng) {
    let word = WORDS[rng.usize(..WORDS.len())];
    let at = rng.usize(..=input.len());
    let (place, text) = match rng.u32(..16) {
        0..4 => {
            let number = rng.choice(NUMBERS.split_whitespace().collect::<Vec<_>>());
            let numbers = runs(input, |byte| byte.is_ascii_digit() || byte == b'.');
            (rng.choice(numbers), number.unwrap_or_default().into())
        }
        4..7 => (piece(input, rng), word.to_vec()),
        7 | 8 => (piece(input, rng).map(|piece| piece.end..piece.end), word.to_vec()),
        9 | 10 => (piece(input, rng), donor[piece(donor, rng).unwrap_or_default()].to_vec()),
        11 => (piece(input, rng), Vec::new()),
        12 | 13 => {
            let Some(place) = piece(input, rng).filter(|_| input.len() < MAX_GROWTH) else {
                return;
            };
            // A list item that is repeated with its separator remains a valid item.
            let unit = &input[place.start..input.len().min(place.end + rng.usize(..2))];
            let unit = if rng.u8(..4) == 0 { word } else { unit };
            let times = [1, 1, 2, 3, 40, 300, MAX_GROWTH][rng.usize(..7)];
            let text = unit.repeat(times.min(MAX_GROWTH / unit.len().max(1)));
            (Some(place.start..place.start), text)
        }
        14 => (Some(at..input.len().min(at + 1)), vec![rng.u8(..)]),
        _ => (Some(at..rng.usize(at..=input.len())), Vec::new()),
    };
    input.splice(place.unwrap_or(at..at), text);
}

/// Picks the range of a random word, string content, bracketed group or line.
fn piece(input: &[u8], rng: &mut Rng) -> Option<Range<usize>> {
    let pieces = match rng.u32(..5) {
        0 | 1 => runs(input, |byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte)),
        2 => runs(input, |byte| byte != b'"').into_iter().skip(1).step_by(2).collect(),
        3 => groups(input),
        _ => runs(input, |byte| byte != b'\n'),
    };
    rng.choice(pieces)
}

/// Returns the ranges of the maximal runs of bytes for which `belongs` is true.
fn runs(input: &[u8], belongs: impl Fn(u8) -> bool) -> Vec<Range<usize>> {
    let mut end = 0;
    let stretches = input.chunk_by(|&one, &other| belongs(one) == belongs(other));
    let mut ranges = Vec::new();
    for stretch in stretches {
        let start = end;
        end += stretch.len();
        if belongs(stretch[0]) {
            ranges.push(start..end);
        }
    }
    ranges
}

fn groups(input: &[u8]) -> Vec<Range<usize>> {
    let mut open = Vec::new();
    let mut groups = Vec::new();
    for (at, byte) in input.iter().enumerate() {
        match byte {
            b'[' | b'{' => open.push(at),
            b']' | b'}' => {
                if let Some(start) = open.pop() {
                    groups.push(start..at + 1);
                }
            }
            _ => {}
        }
    }
    groups
}
