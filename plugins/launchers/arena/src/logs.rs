//! Reads a pod's log in parts. Kubernetes rotates the log, so only a time can mark a position.
//!
//! A cursor is `BYTES@SECOND`, where `BYTES` counts what has been read from that second on.

use schedhost_sdk::delegation::Excerpt;

pub const FROM_CURSOR: &str =
    r#"since=${SCHEDHOST_CURSOR#*@}; exec "$@" ${since:+"--since-time=$since"}"#;

pub fn read(cursor: &str, printed: &[u8]) -> Excerpt {
    let (seen, since) = cursor.split_once('@').unwrap_or(("0", ""));
    let seen = seen.parse().unwrap_or(0);
    let mut lines: Vec<(String, &[u8])> = Vec::new();
    for line in printed.split_inclusive(|&byte| byte == b'\n') {
        // Text that comes before any timestamp counts as older than any cursor.
        let previous = lines.last().map_or("", |(second, _)| second).to_owned();
        match stamped(line) {
            Some(stamped) => lines.push(stamped),
            // The stream broke off within a timestamp.
            None if !previous.is_empty() && !line.ends_with(b"\n") => {}
            None => lines.push((previous, line)),
        }
    }

    // Only lines of the cursor's own second can have been seen, and those may have been rotated.
    let mut text = Vec::new();
    let mut bytes_to_skip = seen;
    for (second, line) in lines.iter().filter(|(second, _)| second.as_str() >= since) {
        let skipped = if second == since { line.len().min(bytes_to_skip) } else { 0 };
        bytes_to_skip -= skipped;
        text.extend(&line[skipped..]);
    }
    let last = lines.iter().map(|(second, _)| second.as_str()).fold(since, Ord::max);
    let bytes = lines.iter().filter(|(second, _)| second == last).map(|(_, line)| line.len()).sum();
    let bytes: usize = if last == since { seen.max(bytes) } else { bytes };
    Excerpt { text, cursor: format!("{bytes}@{last}") }
}

/// Splits a line such as `2025-01-31T12:00:00.123456789Z text` into its second and its text.
fn stamped(line: &[u8]) -> Option<(String, &[u8])> {
    let space = line.iter().position(|&byte| byte == b' ')?;
    let (second, rest) = str::from_utf8(&line[..space]).ok()?.split_at_checked(19)?;
    let zone = rest.trim_start_matches(|c: char| c == '.' || c.is_ascii_digit());
    let shape = second.replace(|c: char| c.is_ascii_digit(), "0");
    let is_time = shape == "0000-00-00T00:00:00" && zone.starts_with(['Z', '+', '-']);
    is_time.then(|| (format!("{second}{zone}"), &line[space + 1..]))
}
