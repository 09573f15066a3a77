//! Follows a page as a reader would: writes its files, runs its commands in one shell, and checks
//! that they print what the page shows.

use std::{fmt::Write, fs, path::Path};

use itertools::Itertools;

use super::{
    page::{Block, Page},
    transcript::{self, Numbers},
};
use crate::{authoring, world::World};

enum Step {
    /// Sends `text` to a file through a shell redirection, such as `>> schedhost.toml`.
    Write {
        redirection: String,
        text: String,
    },
    Run {
        command: String,
        shown: String,
        status: i32,
    },
}

/// Follows the page at `path`, starting in the world's project folder, and prints the transcript.
pub fn follow(world: &World, path: impl AsRef<Path>) {
    let steps = Page::read(path).blocks.iter().flat_map(steps).collect_vec();
    assert!(steps.iter().any(|step| matches!(step, Step::Run { .. })), "the page runs nothing");
    authoring::shell_command(world, &script(world, &steps)).status().unwrap();

    let mut missing = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        let Step::Run { command, shown, status } = step else { continue };
        let printed = world.read(&format!("printed-{index}"));
        let printed = printed.replace(world.project().to_str().unwrap(), "/home/me");
        print!("$ {command}\n{printed}");
        let actual = world.read(&format!("status-{index}"));
        assert_eq!(actual.trim(), status.to_string(), "the exit status of `{command}`");
        // A simulation gives the same figures on every run.
        let is_simulation = command.starts_with("schedhost simulate");
        let numbers = if is_simulation { Numbers::MustMatch } else { Numbers::MayDiffer };
        let lines = transcript::missing_lines(shown, &printed, numbers);
        missing.extend(lines.iter().map(|line| format!("`{command}` did not print: {line}")));
    }
    assert!(missing.is_empty(), "{}", missing.join("\n"));
    world.assert_nothing_left();
}

fn steps(block: &Block) -> Vec<Step> {
    let write = |redirection| vec![Step::Write { redirection, text: block.text.clone() }];
    match block.attribute.split_once('=') {
        Some(("file", path)) => write(format!("> {path}")),
        Some(("append", path)) => write(format!(">> {path}")),
        Some(_) => panic!("`{}` is neither file= nor append=", block.attribute),
        None if block.language == "console" => commands(&block.text),
        None => Vec::new(),
    }
}

/// Splits a `console` block into its commands, each with the output that is shown beneath it.
fn commands(block: &str) -> Vec<Step> {
    let block = format!("\n{}", block.replace("\\\n", ""));
    assert!(block.starts_with("\n$ "), "a console block starts with a command: {block}");
    let mut steps = Vec::new();
    for part in block.split("\n$ ").skip(1) {
        let (command, shown) = part.split_once('\n').unwrap_or((part, ""));
        match steps.last_mut() {
            Some(Step::Run { status, .. }) if command == "echo $?" => {
                *status = shown.trim().parse().unwrap();
            }
            _ => steps.push(Step::Run { command: command.into(), shown: shown.into(), status: 0 }),
        }
    }
    steps
}

/// Returns a script that takes the steps, and keeps each command's output and status in scratch
/// files. It stops at the first unexpected status.
fn script(world: &World, steps: &[Step]) -> String {
    let mut script = String::new();
    for (index, step) in steps.iter().enumerate() {
        let scratch = |name: &str| world.out(&format!("{name}-{index}"));
        match step {
            Step::Write { redirection, text } => {
                fs::write(scratch("text"), text).unwrap();
                writeln!(script, "cat {:?} {redirection}", scratch("text")).unwrap();
            }
            Step::Run { command, status, .. } => {
                let printed = scratch("printed");
                writeln!(script, "status=0\n{{ {command}\n}} > {printed:?} 2>&1 || status=$?")
                    .unwrap();
                writeln!(script, "echo $status > {:?}", scratch("status")).unwrap();
                writeln!(script, "[ $status = {status} ]").unwrap();
            }
        }
    }
    script
}
