//! Running a `setup` or `fetch` script so that it fails at its first failing line. Otherwise half a
//! result would be cached as done.

use crate::quote::sh;

/// `set -e` alone misses a failure within a pipeline. Status 141 is SIGPIPE, which is how `yes | …`
/// and `… | head` normally end.
const BASH: &str = r#"trap 'code=$?; [ $code = 141 ] || exit $code' ERR; . "$0"; :"#;
const CHECK: &str = "\nschedhost_code=$?; [ $schedhost_code = 0 ] || exit $schedhost_code";
/// A line that begins with one of these is a condition, or part of a larger command.
const CONDITIONS: [&str; 11] =
    ["[", "[[", "test", "!", "if", "elif", "while", "until", "for", "case", "command"];
/// A line that ends with one of these goes on in the next.
const CONTINUATIONS: [&str; 4] = ["&&", "||", "|", "\\"];

/// Shell text that writes `script` to `file` and runs it. A file has no limit on its length.
pub(super) fn run_strictly(script: &str, file: &str) -> String {
    let write = sh!("printf '%s\\n' {} >{} || exit\n", check_and_lists(script), file);
    if script.contains("set +e") {
        // The script handles failures in its own way, which a trap would override.
        return write + &sh!("sh -e {}", file);
    }
    // The options make bash agree with `sh` wherever it can.
    write
        + &sh!(
            r#"if command -v bash >/dev/null; then
                bash --norc --posix -O xpg_echo -E -o pipefail -c {} {}
            else
                sh -e {}
            fi"#,
            BASH,
            file,
            file
        )
}

/// Shells go on after `a && b` when `a` fails, even with `set -e`, so each such line gets a check.
fn check_and_lists(script: &str) -> String {
    let mut checked = String::new();
    let mut command = String::new();
    let mut heredoc_end: Option<String> = None;
    for line in script.lines() {
        checked += line;
        if let Some(end) = &heredoc_end {
            if line.trim() == end {
                heredoc_end = None;
            }
        } else {
            command += line;
            command.push('\n');
            let goes_on = CONTINUATIONS.iter().any(|end| line.trim_end().ends_with(end));
            // The split fails while a quotation is open.
            if let Some(words) = shlex::split(&command).filter(|_| !goes_on) {
                heredoc_end = heredoc_delimiter(&command);
                if heredoc_end.is_none() && is_plain_and_list(&words) {
                    checked += CHECK;
                }
                command.clear();
            }
        }
        checked.push('\n');
    }
    checked
}

fn is_plain_and_list(words: &[String]) -> bool {
    let (Some(first), Some(last)) = (words.first(), words.last()) else { return false };
    words.iter().any(|word| word == "&&")
        && !CONDITIONS.contains(&first.as_str())
        && !["then", "do", "else", "in"].contains(&last.as_str())
        && !last.ends_with([';', '&', '{', '('])
}

fn heredoc_delimiter(command: &str) -> Option<String> {
    let (_, rest) = command.split_once("<<").filter(|(_, rest)| !rest.starts_with('<'))?;
    let word = rest.trim_start_matches('-').split_whitespace().next()?;
    Some(word.trim_matches(['\'', '"', '\\']).to_owned())
}
