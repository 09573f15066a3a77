//! Finds the line of a failed program's output that most likely says what went wrong.

/// torchrun ends with this exception of its own, and then a summary of its workers' exits.
const TORCHRUN_ERROR: &str = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError";

/// These exceptions are what a worker raises because another one has failed.
const CONSEQUENCES: [&str; 6] = [
    "Connection closed by peer",
    "Connection reset by peer",
    "remote process exited",
    "DistNetworkError",
    "SignalException",
    "BrokenPipeError",
];

pub(crate) fn find(tail: &str) -> Option<&str> {
    under_torchrun(tail).or_else(|| last_error(tail))
}

fn last_error(text: &str) -> Option<&str> {
    let last_lines = || lines_backwards(text).take(5);
    // Many programs print `NAME: what is wrong`, and follow it with advice to read their help.
    let misused_program = last_lines().find_map(program_in_help_advice);
    let is_error = |line: &&str| {
        line.split_once(": ").is_some_and(|(name, _)| Some(name) == misused_program)
            || ["Error", "ERROR", "error", "Exception"].iter().any(|word| line.contains(word))
    };
    last_lines().find(is_error).or_else(|| last_lines().next())
}

/// Returns `NAME` from a line such as `See 'NAME run --help'.`
fn program_in_help_advice(line: &str) -> Option<&str> {
    let (before_flag, _) = line.split_once(" --help'")?;
    let (_, command) = before_flag.rsplit_once('\'')?;
    command.split(' ').next()
}

/// Finds the failed worker's own exception, which comes before all that torchrun prints about it.
fn under_torchrun(tail: &str) -> Option<&str> {
    let (before, summary) = tail.rsplit_once(TORCHRUN_ERROR)?;
    let (_, root_cause) = summary.split_once("Root Cause")?;
    let (root_cause, after) = root_cause.split_once("\n=====")?;
    // `accelerate launch` only passes the failure on, but a script may go on and fail again.
    if lines_backwards(after).any(|line| is_exception(line) && !line.contains("CalledProcessError"))
    {
        return None;
    }
    let field = |name: &str| {
        let mut fields = root_cause.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
    };
    if let Some(signal) = field("traceback").filter(|text| text.starts_with("Signal ")) {
        return Some(signal);
    }

    let workers = workers_output(before);
    let raised = exceptions_in(workers);
    let exceptions = || raised.iter().rev().copied();
    let causes = || exceptions().filter(|line| !CONSEQUENCES.iter().any(|it| line.contains(it)));
    let rank = field("rank").and_then(|text| text.split(' ').next()).unwrap_or_default();
    let prefix = format!("[rank{rank}]:");
    let exception = causes()
        .find(|line| line.starts_with(&prefix))
        .or_else(|| causes().next())
        // With torch's `@record`, the summary has the traceback.
        .or_else(|| lines_backwards(root_cause).map(str::trim).find(|line| is_exception(line)))
        .or_else(|| exceptions().next());
    exception
        .map(without_rank)
        .or_else(|| last_error(workers))
        .or_else(|| root_cause.lines().find(|line| line.trim_start().starts_with("exitcode")))
}

/// Leaves out torchrun's banner before the workers' output, and its log and traceback after it.
fn workers_output(text: &str) -> &str {
    let mut text = text.rsplit_once("Traceback (most recent call last):").map_or(text, |it| it.0);
    loop {
        let (earlier, line) = text.trim_end().rsplit_once('\n').unwrap_or(("", text));
        let is_torchruns = ["distributed/elastic/", "distributed.elastic.", "distributed/run.py"]
            .iter()
            .any(|module| line.contains(module))
            || line.starts_with("*****")
            || line.starts_with("Setting OMP_NUM_THREADS");
        if !is_torchruns {
            return text;
        }
        text = earlier;
    }
}

/// Returns the lines that name an exception. An exception class may have any name, so the line that
/// follows a traceback's frames counts too.
fn exceptions_in(text: &str) -> Vec<&str> {
    let mut exceptions = Vec::new();
    let mut is_in_frames = false;
    for line in text.split(['\n', '\r']) {
        let content = without_rank(line);
        let name = content.split(':').next().unwrap_or(content);
        let is_name = !name.is_empty() && !name.contains(' ');
        if is_exception(content) || (is_in_frames && is_name) {
            exceptions.push(line);
        }
        is_in_frames =
            content.starts_with("  File \"") || (is_in_frames && content.starts_with(' '));
    }
    exceptions
}

/// Returns whether `line` ends a Python traceback, as `ValueError: no such column` does.
fn is_exception(line: &str) -> bool {
    let name = line.split(':').next().unwrap_or(line).trim_end();
    let endings = ["Error", "Exception", "Interrupt", "StopIteration"];
    name.chars().all(|c| c.is_alphanumeric() || "._".contains(c))
        && endings.iter().any(|ending| name.ends_with(ending))
}

/// Strips the `[rank1]: ` prefixes that torch.distributed and `--tee` put before a line.
fn without_rank(mut line: &str) -> &str {
    while let Some((_, rest)) = line.strip_prefix('[').and_then(|rest| rest.split_once("]:")) {
        line = rest.strip_prefix(' ').unwrap_or(rest);
    }
    line
}

fn lines_backwards(text: &str) -> impl Iterator<Item = &str> {
    text.rsplit(['\n', '\r']).filter(|line| line.contains(char::is_alphanumeric))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_preferred_to_the_advice_that_follows_it() {
        for (message, advice) in [
            ("docker: invalid reference format.", "See 'docker run --help'."),
            ("docker: invalid reference format", "\nRun 'docker run --help' for more information"),
            ("cp: missing file operand", "Try 'cp --help' for more information."),
        ] {
            assert_eq!(find(&format!("epoch: 1\n{message}\n{advice}\n")), Some(message));
        }
        assert_eq!(find("epoch: 1\nKilled\n"), Some("Killed"));
    }
}
