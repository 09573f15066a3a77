//! Models how shells and torchrun change a command's words before they reach the user's program.

use std::{iter::Peekable, str::Chars};

use base64::{Engine, prelude::BASE64_STANDARD};

/// This character marks a place where a shell or torchrun would substitute other text.
const EXPANDED: char = '\u{fffd}';
/// How many shells may stand between a process and the user's program.
const MAX_SHELL_DEPTH: usize = 3;

/// Returns `argv` itself and, recursively, each command that a shell would parse from one of its
/// words.
pub fn nested_commands(argv: &[String]) -> Vec<Vec<String>> {
    let mut commands = vec![expand_torchrun(argv.to_vec())];
    let mut unread = 0;
    for _ in 0..MAX_SHELL_DEPTH {
        let lines = commands[unread..].iter().flatten().filter(|word| word.contains(' '));
        let lines = lines.cloned().chain(commands[unread..].iter().flat_map(|argv| decoded(argv)));
        let inner: Vec<_> = lines.map(|line| expand_torchrun(shell_words(&line))).collect();
        unread = commands.len();
        commands.extend(inner);
    }
    commands
}

/// Returns the decoded text of each base64 word, if the command runs the `base64` program.
fn decoded(argv: &[String]) -> Vec<String> {
    let has_decoder = argv.iter().any(|word| word == "base64");
    let decode = |word: &String| String::from_utf8(BASE64_STANDARD.decode(word).ok()?).ok();
    argv.iter().filter(|_| has_decoder).filter_map(decode).collect()
}

/// Applies torchrun's substitutions. torchrun reads its program's arguments as Python templates
/// with the single variable `local_rank`.
fn expand_torchrun(mut argv: Vec<String>) -> Vec<String> {
    let is_torchrun = |word: &String| {
        word.rsplit('/').next() == Some("torchrun") || word == "torch.distributed.run"
    };
    for word in argv.iter_mut().skip_while(|word| !is_torchrun(word)) {
        let fill = |part: &str| {
            let filled = ["${local_rank}", "$local_rank"].into_iter();
            filled.fold(part.to_owned(), |part, name| part.replace(name, "\u{fffd}"))
        };
        *word = word.split("$$").map(fill).collect::<Vec<_>>().join("$");
    }
    argv
}

/// Splits a line as POSIX sh does. Unlike a plain splitter, it marks what would be expanded.
fn shell_words(line: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut chars = line.chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            ' ' | '\t' => words.extend(word.take()),
            '\n' | ';' | '|' | '&' | '<' | '>' | '(' | ')' => {
                words.extend(word.take().into_iter().chain([EXPANDED.into()]));
            }
            '#' if word.is_none() => while chars.next_if(|&c| c != '\n').is_some() {},
            '~' if word.is_none() => word = Some(EXPANDED.into()),
            '\\' if chars.next_if_eq(&'\n').is_some() => {}
            '\\' => word.get_or_insert_default().extend(chars.next()),
            '\'' => word.get_or_insert_default().extend(chars.by_ref().take_while(|&c| c != '\'')),
            '"' => double_quoted(&mut chars, word.get_or_insert_default()),
            '$' | '`' | '*' | '?' | '[' => word.get_or_insert_default().push(EXPANDED),
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    words
}

fn double_quoted(chars: &mut Peekable<Chars>, word: &mut String) {
    while let Some(c) = chars.next().filter(|&c| c != '"') {
        match c {
            '\\' if chars.next_if_eq(&'\n').is_some() => {}
            '\\' => word.push(chars.next_if(|&c| "$`\"\\".contains(c)).unwrap_or('\\')),
            '$' | '`' => word.push(EXPANDED),
            _ => word.push(c),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn quoting_is_undone_as_sh_undoes_it() {
        let line = r#"a\ b '' 'it'\''s' "\$x \"y\" \z" 'one
two' a#b x~ "*" joi\
ned # a comment"#;
        let script = format!(r"printf '%s\0' {line}");
        let printed = Command::new("sh").args(["-c", &script]).output().unwrap().stdout;
        let printed = String::from_utf8(printed).unwrap();
        assert_eq!(shell_words(line), printed.split_terminator('\0').collect::<Vec<_>>());
    }

    #[test]
    fn what_would_be_expanded_never_reads_as_itself() {
        for line in ["$HOME", "\"$HOME\"", "\"`id`\"", "*.py", "~", "a;b", "one\ntwo"] {
            assert!(shell_words(line).concat().contains(EXPANDED), "{line}");
        }
    }

    #[test]
    fn torchrun_halves_dollars_and_fills_in_the_local_rank() {
        let argv = ["$$", "torchrun", "$$$$", "$$local_rank", "$local_rank", "$HOME"];
        let read = expand_torchrun(argv.map(String::from).into());
        assert_eq!(read, ["$$", "torchrun", "$$", "$local_rank", "\u{fffd}", "$HOME"]);
    }
}
