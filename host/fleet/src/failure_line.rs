//! Finds the line of a failed program's output that most likely says what went wrong.

pub(crate) fn find(tail: &str) -> Option<&str> {
    let lines = || tail.rsplit(['\n', '\r']).filter(|line| line.contains(char::is_alphanumeric));
    let is_error = |line: &&str| {
        // Docker follows its complaint with a line of advice.
        line.starts_with("docker: ")
            || ["Error", "ERROR", "error", "Exception"].iter().any(|word| line.contains(word))
    };
    lines().take(5).find(is_error).or_else(|| lines().next())
}
