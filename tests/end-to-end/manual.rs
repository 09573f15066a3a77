//! Tests the examples in the README and the docs, which it reads from their pages.

use std::{fs, path::PathBuf};

use itertools::Itertools;

use crate::{
    gpus,
    renting::{Provider, Rig},
    world::{World, checkout, files, require_ssh, require_torch},
};

const LAMBDA: &str = "examples/plugins/lambda.wasm";

fn pages() -> Vec<(PathBuf, String)> {
    let all = ["docs", "examples"].into_iter().flat_map(|folder| files(&checkout().join(folder)));
    let is_page = |path: &PathBuf| {
        path.extension().is_some_and(|extension| extension == "md")
            && !path.iter().any(|part| part == ".schedhost" || part == "target")
    };
    let read = |path: PathBuf| (path.clone(), fs::read_to_string(path).unwrap());
    all.filter(is_page).chain([checkout().join("README.md")]).map(read).collect()
}

fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```").filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// Returns the arguments of each `schedhost` command in the page's code blocks.
fn commands(page: &str) -> Vec<Vec<String>> {
    let page = page.replace("\\\n", "");
    let mut is_fenced = false;
    let mut code = Vec::new();
    for line in page.lines() {
        if line.starts_with("```") {
            is_fenced = !is_fenced;
        }
        if is_fenced || line.starts_with("    ") {
            code.push(line);
        }
    }
    let ours = code
        .iter()
        .filter_map(|line| line.trim_start_matches([' ', '$']).strip_prefix("schedhost "));
    ours.map(|line| shlex::split(line.split(" > ").next().unwrap()).unwrap()).collect()
}

#[test]
fn the_readmes_commands_run_on_two_machines_and_a_rented_one() {
    require_ssh!();
    let torch = require_torch!();
    let Some(rig) = Rig::within(gpus::with_gpus(), Provider::Vast) else { return };
    let rig = rig.with_programs(&torch);
    let _servers = ["lab1", "lab2"].map(|name| rig.add_machine(name, "cpus = 8"));
    rig.add_cloud("", Some(crate::renting::TOTAL));
    let readme = fs::read_to_string(checkout().join("README.md")).unwrap();
    let rounds = blocks(&readme, "python").exactly_one().ok().unwrap();
    rig.write("train.py", &format!("import numpy\nmodel = dict(w=numpy.ones(2))\n{rounds}"));
    rig.write("ddp.py", include_str!("scripts/ddp.py"));

    // The Compose command is skipped because its default image would come from a registry. The
    // Compose tests cover it with an image of their own.
    let lines = commands(&readme).into_iter().filter(|line| !line.contains(&"compose".into()));
    for line in lines {
        let words = line.iter().map(|word| if word == "vast" { "sky" } else { word });
        // `doctor --rent` always asks for consent, and there is no terminal here.
        let consent = line.contains(&"--rent".into()).then_some("--yes");
        rig.ok(&words.chain(consent).collect_vec());
    }
    rig.ok(&["wait", "long"]);
    assert!(rig.jobs().len() >= 5 && rig.jobs().iter().all(|job| job["state"] == "succeeded"));
    rig.assert_cleaned_up(crate::renting::TOTAL);
}

#[test]
fn every_command_line_is_accepted() {
    let world = World::new();
    let mut count = 0;
    for (path, page) in pages() {
        for line in commands(&page) {
            // `--help` takes effect only once all the arguments before it have been parsed.
            let words = line.iter().map(String::as_str).take_while(|word| *word != "--");
            let outcome = world.run(&words.chain(["--help"]).collect_vec());
            assert_eq!(outcome.code, Some(0), "{}: {}", path.display(), outcome.stderr);
            count += 1;
        }
    }
    assert!(count > 25, "{count}");
}

#[test]
fn every_config_is_accepted() {
    let mut count = 0;
    for (path, page) in pages() {
        for block in blocks(&page, "toml") {
            let world = World::new();
            world.write(world.home().join("owt/part"), "");
            for name in ["my_cloud.wasm", "lambda.wasm"] {
                fs::copy(checkout().join(LAMBDA), world.project().join(name)).unwrap();
            }
            let origins =
                r#"cloud.lambda.ai", "https://cloud.lambda.com", "https://cloud.lambdalabs.com"#;
            world.configure(&complete_example(&block.replace("api.example.org", origins)));
            let outcome = world.run(&["run", "--dry-run"]);
            assert_eq!(outcome.code, Some(0), "{}: {}", path.display(), outcome.stderr);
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
