//! Generates the reference page of the commands from their `--help` text, and checks that the
//! committed page matches. `cargo xtask docs` rewrites it.

use clap::{Arg, Command, CommandFactory};
use expect_test::expect_file;
use itertools::Itertools;

use super::Cli;

const INTRODUCTION: &str = "\
# Commands

<!-- `cargo xtask docs` writes this page from the --help text in host/cli/src/args. -->

This page lists every command and flag, as `schedhost COMMAND --help` does.
[Command-line behaviour](command-line.md) explains what the commands have in common, such as how
they select jobs and what their exit statuses mean. Most flags of `run` set a
[key of the job](configuration.md#jobs).
";

#[test]
fn the_page_is_current() {
    let mut root = Cli::command();
    root.build();
    let commands = runnable(&root);

    let mut page = format!("{INTRODUCTION}\n| Command | What it does |\n|---|---|\n");
    for command in &commands {
        let name = command.get_bin_name().unwrap();
        let short_name = name.trim_start_matches("schedhost ");
        let anchor = name.replace(' ', "-");
        page += &format!("| [`{short_name}`](#{anchor}) | {} |\n", summary(command));
    }
    page += "\nEvery command takes `-h` or `--help`, and this flag:\n";
    page += &table(root.get_arguments().filter(|argument| argument.is_global_set()));
    page.extend(commands.into_iter().map(section));
    expect_file!["../../../../docs/reference/commands.md"].assert_eq(&page);
}

/// Returns the commands beneath `parent` that have no subcommands of their own.
fn runnable(parent: &Command) -> Vec<&Command> {
    let children = parent.get_subcommands().filter(|command| command.get_name() != "help");
    children
        .flat_map(|child| if child.has_subcommands() { runnable(child) } else { vec![child] })
        .collect()
}

fn summary(command: &Command) -> String {
    sentence(&command.get_about().unwrap().to_string())
}

fn section(command: &Command) -> String {
    let name = command.get_bin_name().unwrap();
    let usage = command.clone().render_usage().to_string().replace("Usage: ", "");
    let mut section = format!("\n## `{name}`\n\n{}\n\n```text\n{usage}\n```\n", summary(command));

    let is_listed = |argument: &&Arg| {
        !argument.is_hide_set() && !argument.is_global_set() && argument.get_id() != "help"
    };
    let arguments = command.get_arguments().filter(is_listed).collect_vec();
    let headings = arguments.iter().map(|argument| argument.get_help_heading()).unique();
    for heading in headings.sorted_by_key(Option::is_some) {
        if let Some(heading) = heading {
            section += &format!("\n**{heading}**\n");
        }
        let is_here = |argument: &&Arg| argument.get_help_heading() == heading;
        section += &table(arguments.iter().copied().filter(is_here));
    }
    section
}

fn table<'a>(arguments: impl Iterator<Item = &'a Arg>) -> String {
    let rows = arguments
        .sorted_by_key(|argument| !argument.is_positional())
        .map(|argument| format!("| {} | {} |\n", spelling(argument), meaning(argument)))
        .join("");
    format!("\n| Argument | Meaning |\n|---|---|\n{rows}")
}

fn spelling(argument: &Arg) -> String {
    let short = argument.get_short().map(|letter| format!("-{letter}"));
    let aliases = argument.get_visible_aliases().into_iter().flatten();
    let aliases = aliases.map(|alias| format!("--{alias}"));
    let spellings = short.into_iter().chain([argument.to_string()]).chain(aliases);
    spellings.map(|spelling| format!("`{spelling}`")).join(", ")
}

fn meaning(argument: &Arg) -> String {
    let help = argument.get_help().unwrap_or_else(|| panic!("describe {argument}")).to_string();
    // A default that clap does not know is written into the help text, in clap's notation.
    let (text, stated_default) = help.split_once(" [default").unwrap_or((&help, ""));
    let mut sentences = vec![sentence(text)];
    if let Some(default) = stated_default.strip_suffix(']') {
        sentences.push(sentence(&format!("Default{default}")));
    }
    if argument.get_action().takes_values() {
        let choices = argument.get_possible_values();
        if !choices.is_empty() && !argument.is_require_equals_set() {
            let mut names = choices.iter().map(|choice| format!("`{}`", choice.get_name()));
            sentences.push(format!("Values: {}.", names.join(", ")));
        }
        if let [default] = argument.get_default_values()
            && !argument.is_hide_default_value_set()
        {
            sentences.push(format!("Default: `{}`.", default.display()));
        }
    }
    sentences.join(" ")
}

fn sentence(text: &str) -> String {
    format!("{}.", text.trim_end_matches('.').replace('|', "\\|"))
}
