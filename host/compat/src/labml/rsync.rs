//! Translates the file that rsync takes with `--exclude-from` into the lines of a `.gitignore`.

/// Each `**` doubles the number of lines that a pattern becomes.
pub const MAX_DOUBLE_STARS: usize = 6;

/// Translates a whole file. The error is the number of a line that has too many `**`.
pub fn to_gitignore(text: &str) -> Result<Vec<String>, usize> {
    let mut lines = Vec::new();
    let numbered = text.lines().zip(1_usize..);
    // To rsync, a carriage return ends a rule too.
    for (rule, number) in numbered.flat_map(|(line, n)| line.split('\r').map(move |rule| (rule, n)))
    {
        if rule == "!" {
            lines.clear();
        } else if !rule.starts_with(['#', ';']) {
            let (sign, pattern) = match rule.strip_prefix("+ ") {
                Some(pattern) => ("!", pattern),
                None => ("", rule.strip_prefix("- ").unwrap_or(rule)),
            };
            let globs = translate(pattern).ok_or(number)?;
            lines.extend(globs.iter().map(|glob| format!("{sign}{glob}")));
        }
    }
    // The order is reversed because the first match decides in rsync, but the last one in git.
    lines.reverse();
    Ok(lines)
}

/// Returns the git patterns that together match the same paths as one rsync pattern, or `None` if
/// the pattern has too many `**`.
fn translate(pattern: &str) -> Option<Vec<String>> {
    // A backslash escapes only in a pattern that has a wildcard.
    let literal = !pattern.contains(['*', '?', '[']);
    let pattern = if literal { pattern.replace('\\', r"\\") } else { pattern.to_owned() };
    let (pattern, slash) = pattern.strip_suffix('/').map_or((&*pattern, ""), |rest| (rest, "/"));
    if pattern.is_empty() {
        return Some(Vec::new());
    }
    // A leading `**/` also matches at the top, so it adds nothing.
    let pattern = pattern.strip_prefix("**/").unwrap_or(pattern);

    let mut globs: Vec<_> =
        expand_double_stars(pattern)?.iter().map(|glob| to_git_line(glob, slash)).collect();
    if let Some(folder) = pattern.strip_suffix("/***").filter(|folder| !folder.is_empty()) {
        globs.extend(expand_double_stars(folder)?.iter().map(|glob| to_git_line(glob, "/")));
    }
    Some(globs)
}

/// Expands each `**` into two cases, one within a name and one across several. This is needed
/// because rsync's `**` crosses slashes wherever it stands, but git's only as a whole component.
fn expand_double_stars(pattern: &str) -> Option<Vec<String>> {
    let mut globs = vec![String::new()];
    let mut characters = pattern.chars().peekable();
    while let Some(character) = characters.next() {
        let choices = match character {
            '*' if characters.peek() == Some(&'*') => {
                while characters.next_if_eq(&'*').is_some() {}
                vec!["*/**/*".to_owned(), "*".to_owned()]
            }
            '\\' => vec![String::from_iter(['\\'].into_iter().chain(characters.next()))],
            // Git drops a bare space at the end.
            ' ' if characters.peek().is_none() => vec![r"\ ".to_owned()],
            _ => {
                for glob in &mut globs {
                    glob.push(character);
                }
                continue;
            }
        };
        let extend = |glob| choices.iter().map(move |choice| format!("{glob}{choice}"));
        globs = globs.iter().flat_map(extend).collect();
        if globs.len() > 1 << MAX_DOUBLE_STARS {
            return None;
        }
    }
    Some(globs)
}

/// Appends `slash`, and adds a `**/` prefix where git needs one. Only a leading slash anchors an
/// rsync pattern, while an inner slash anchors a git pattern too. The prefix undoes that, and it
/// also keeps git from interpreting a leading `!` or `#`.
fn to_git_line(glob: &str, slash: &str) -> String {
    let needs_prefix =
        !glob.starts_with('/') && (glob.contains('/') || glob.starts_with(['!', '#']));
    format!("{}{glob}{slash}", if needs_prefix { "**/" } else { "" })
}
