//! From the file that rsync takes with `--exclude-from` to the lines of a `.gitignore`.

/// Each `**` doubles the number of lines that a pattern becomes.
pub const MAX_DOUBLE_STARS: usize = 6;

/// Translates a whole file, or gives the number of a line with too many `**`.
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
    // For rsync the first match decides, for git the last.
    lines.reverse();
    Ok(lines)
}

/// The git patterns that together match what one rsync pattern does.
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

    let mut globs: Vec<_> = spell_out(pattern)?.iter().map(|glob| finish(glob, slash)).collect();
    if let Some(folder) = pattern.strip_suffix("/***").filter(|folder| !folder.is_empty()) {
        globs.extend(spell_out(folder)?.iter().map(|glob| finish(glob, "/")));
    }
    Some(globs)
}

/// Rsync's `**` crosses slashes wherever it stands, but git's only as a whole component.
/// So each becomes two cases: within one name, and across several.
fn spell_out(pattern: &str) -> Option<Vec<String>> {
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
                globs.iter_mut().for_each(|glob| glob.push(character));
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

/// Only a leading slash anchors an rsync pattern, while any inner one anchors git's. The same
/// prefix that undoes this keeps git from reading a leading `!` or `#`.
fn finish(glob: &str, slash: &str) -> String {
    let floats = !glob.starts_with('/') && (glob.contains('/') || glob.starts_with(['!', '#']));
    format!("{}{glob}{slash}", if floats { "**/" } else { "" })
}
