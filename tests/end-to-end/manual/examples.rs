//! Runs the README's commands, and checks every page's command lines and configs.

use std::fs;

use itertools::Itertools;

use super::page::Page;
use crate::{
    gpus,
    renting::{Provider, Rig},
    world::{World, checkout, require_ssh, require_torch},
};

const LAMBDA: &str = "examples/plugins/lambda.wasm";
const SHELL_OPERATORS: [&str; 7] = [">", ">>", "2>", "2>&1", "|", "&", "&&"];

/// Returns the arguments of each `schedhost` command in the page's code blocks.
fn commands(page: &Page) -> Vec<Vec<String>> {
    let shell =
        page.blocks.iter().filter(|block| ["sh", "console", ""].contains(&&*block.language));
    let mut commands = Vec::new();
    for block in shell {
        let prefix = if block.language == "console" { "$ schedhost " } else { "schedhost " };
        let text = block.text.replace("\\\n", "");
        for line in text.lines().filter_map(|line| line.strip_prefix(prefix)) {
            let words = shlex::split(line).unwrap().into_iter();
            commands.push(words.take_while(|word| !SHELL_OPERATORS.contains(&&**word)).collect());
        }
    }
    commands
}

#[test]
fn the_readmes_commands_run_on_two_machines_and_a_rented_one() {
    require_ssh!();
    let torch = require_torch!();
    let Some(rig) = Rig::within(gpus::with_gpus(), Provider::Vast) else { return };
    let rig = rig.with_programs(&torch);
    let _servers = ["lab1", "lab2"].map(|name| rig.add_machine(name, "cpus = 8"));
    rig.add_cloud_as("vast", "", Some(crate::renting::TOTAL));
    let readme = Page::read("README.md");
    let rounds = &readme.blocks_in("python").exactly_one().ok().unwrap().text;
    rig.write("train.py", &format!("import numpy\nmodel = dict(w=numpy.ones(2))\n{rounds}"));
    rig.write("ddp.py", include_str!("../scripts/ddp.py"));

    for line in commands(&readme) {
        rig.ok(&line.iter().map(String::as_str).collect_vec());
    }
    rig.ok(&["wait", "long"]);
    assert!(rig.jobs().len() >= 5 && rig.jobs().iter().all(|job| job["state"] == "succeeded"));
    rig.assert_cleaned_up(crate::renting::TOTAL);
}

#[test]
fn every_command_line_is_accepted() {
    let world = World::new();
    let mut count = 0;
    for page in Page::all() {
        for line in commands(&page) {
            // `--help` takes effect only once all the arguments before it have been parsed.
            let words = line.iter().map(String::as_str).take_while(|word| *word != "--");
            let outcome = world.run(&words.chain(["--help"]).collect_vec());
            assert_eq!(outcome.code, Some(0), "{}: {}", page.path.display(), outcome.stderr);
            count += 1;
        }
    }
    assert!(count > 25, "{count}");
}

#[test]
fn every_config_is_accepted() {
    let mut count = 0;
    for page in Page::all() {
        // A block that is written to a file is tested when its page is followed.
        for block in page.blocks_in("toml").filter(|block| block.attribute.is_empty()) {
            let world = World::new();
            world.write(world.home().join("owt/part"), "");
            world.write("requirements/gpu.txt", "");
            world.write("raw/part", "");
            for name in ["my_cloud.wasm", "lambda.wasm"] {
                fs::copy(checkout().join(LAMBDA), world.project().join(name)).unwrap();
            }
            let origins =
                r#"cloud.lambda.ai", "https://cloud.lambda.com", "https://cloud.lambdalabs.com"#;
            world.configure(&complete_example(&block.text.replace("api.example.org", origins)));
            let outcome = world.run(&["run", "--dry-run"]);
            assert_eq!(outcome.code, Some(0), "{}: {}", page.path.display(), outcome.stderr);
            count += 1;
        }
    }
    assert!(count > 20, "{count}");
}

/// Adds to an example config the parts that it leaves to the reader: a job, and that job's command.
fn complete_example(example: &str) -> String {
    let table = if example.starts_with('[') { "" } else { "[jobs.train]\n" };
    let mut config: toml::Table = format!("{table}{example}").parse().unwrap();
    let jobs = config.entry("jobs").or_insert(toml::toml!([train]).into());
    for job in jobs.as_table_mut().unwrap().iter_mut().filter_map(|(_, job)| job.as_table_mut()) {
        job.entry("command").or_insert("true".into());
    }
    config.to_string()
}
