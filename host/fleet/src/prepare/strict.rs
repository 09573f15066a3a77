//! Runs a `setup` or `fetch` script so that it fails at its first failing line. Otherwise half a
//! result would be cached as done.
//!
//! `set -e` misses a failure of `a` in `a && b` and in `a | b`, so such lines get a check of their
//! own. `pipefail` is no substitute: it changes what `yes | a && b` and `if a | grep -q b` do.

use schedhost_protocol::{
    command::{Command, Task},
    files::FileOperation,
};

/// Status 141 is SIGPIPE, which is how `yes | …` and `… | head` normally end. A script that has run
/// `set +e` handles failures in its own way.
const DEFINE_CHECK: &str = "schedhost_check() { case $- in *e*) ;; *) return 0 ;; esac; \
    for schedhost_code do case $schedhost_code in 0 | 141) ;; *) exit $schedhost_code ;; esac; done; }; ";
/// A line that begins with one of these is a condition, or part of a larger command.
const CONDITIONS: [&str; 11] =
    ["[", "[[", "test", "!", "if", "elif", "while", "until", "for", "case", "command"];
/// A line that ends with one of these continues in the next.
const CONTINUATIONS: [&str; 4] = ["&&", "||", "|", "\\"];

/// Returns a task that writes `script` to `file`, and runs it in the environment of `command`.
/// Unlike an argument, a file has no limit on its length.
pub(super) fn run_strictly(script: &str, file: &str, bash: Option<&str>, command: Command) -> Task {
    // Only bash reports the status of each part of a pipeline. The options make it agree with `sh`.
    let (shell, statuses) = match bash {
        Some(bash) => (vec![bash, "--norc", "--posix", "-O", "xpg_echo"], "${PIPESTATUS[@]}"),
        None => (vec!["sh"], "$?"),
    };
    Task::All(vec![
        Task::Edit(FileOperation::write(file, with_checks(script, statuses))),
        Task::Run(command.arguments(shell).arguments(["-e", file])),
    ])
}

/// Adds a check after each command that needs one. `statuses` is the shell's expression for the
/// last command's exit codes.
fn with_checks(script: &str, statuses: &str) -> String {
    let mut checked = DEFINE_CHECK.to_owned();
    let mut command = String::new();
    let mut heredoc_end: Option<String> = None;
    for line in script.lines() {
        checked += line;
        checked.push('\n');
        if let Some(end) = &heredoc_end {
            if line.trim() == end {
                heredoc_end = None;
            }
            continue;
        }
        command += line;
        command.push('\n');
        let continues = CONTINUATIONS.iter().any(|end| line.trim_end().ends_with(end));
        // The split fails while a quotation is open.
        if let Some(words) = shlex::split(&command).filter(|_| !continues) {
            heredoc_end = heredoc_delimiter(&command);
            if heredoc_end.is_none() && needs_check(&words) {
                checked += &format!("schedhost_check {statuses}\n");
            }
            command.clear();
        }
    }
    checked
}

fn needs_check(words: &[String]) -> bool {
    let (Some(first), Some(last)) = (words.first(), words.last()) else { return false };
    let has = |text: &str| words.iter().any(|word| word.contains(text));
    let is_case_pattern = last.ends_with(')') && !has("(");
    (has("&&") || has("|"))
        && !has("||")
        && !is_case_pattern
        && !CONDITIONS.contains(&first.as_str())
        && !["then", "do", "else", "in"].contains(&last.as_str())
        && !last.ends_with([';', '&', '{', '('])
}

fn heredoc_delimiter(command: &str) -> Option<String> {
    let (_, rest) = command.split_once("<<").filter(|(_, rest)| !rest.starts_with('<'))?;
    let word = rest.trim_start_matches('-').split_whitespace().next()?;
    Some(word.trim_matches(['\'', '"', '\\']).to_owned())
}
