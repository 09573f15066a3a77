//! Tests which files are downloaded when a job ends.

use std::{fs, path::Path};

use schedhost_test_support::wait;

use serde_json::Value;

use crate::world::{World, files, output, require_ssh};

/// Returns the sorted relative paths of the files that were downloaded.
fn output_names(job: &Value) -> Vec<String> {
    let folder = output(job, "");
    let name = |file: &Path| file.strip_prefix(&folder).unwrap().display().to_string();
    let mut paths: Vec<_> = files(&folder).iter().map(|file| name(file)).collect();
    paths.sort();
    paths
}

#[test]
fn members_outputs_are_merged_and_no_version_is_lost() {
    let world = World::new();
    let line = "mkdir out; echo $SCHEDHOST_RANK >out/differs; echo x >out/same; touch out/only$SCHEDHOST_RANK";
    let flags = ["--mock", "--nodes", "2", "--output", "out/", "--output", "forgotten", "--json"];
    let job = world.sh(&flags, line).exits(0).says(&["did not write its output forgotten"]).job();
    let read = |name| fs::read_to_string(output(&job, name)).unwrap();
    assert_eq!(
        [read("out/differs"), read("worker-1/out/differs"), read("out/same")],
        ["0\n", "1\n", "x\n"]
    );
    assert_eq!(files(&output(&job, "")).len(), 5);
}

#[test]
fn a_file_that_was_not_asked_for_is_where_show_says() {
    let world = World::new();
    let job = world.sh(&["--json", "--output", "log"], "touch model.pt log").exits(0).job();
    let folder = Path::new(job["members"][0]["folder"].as_str().unwrap());
    assert_eq!(output_names(&job), ["log"]);
    wait::until("its folder is put away", || folder.join("model.pt").exists());
}

#[test]
fn unlisted_outputs_are_named_in_the_summary_if_there_is_one() {
    let world = World::new();
    let run = world.sh(&[], "echo loss=1 | tee log").exits(0).says(&["The files that job 1"]);
    assert_eq!(run.stdout, "loss=1\n");
    let run = world.sh(&["--metric", "loss"], "echo loss=1 | tee log").exits(0);
    assert!(run.stdout.contains("\n  outputs "), "{}", run.stdout);
    assert!(!run.stderr.contains("The files that"), "{}", run.stderr);
}

#[test]
fn an_output_that_is_a_link_is_followed() {
    let world = World::new();
    let line = "echo 1 >@OUT@/a; ln -s @OUT@ out; echo 2 >step9; ln -s step9 best";
    let job = world.sh(&["--output", "out", "--output", "best", "--json"], line).exits(0).job();
    assert_eq!(
        ["out/a", "best"].map(|name| fs::read_to_string(output(&job, name)).unwrap()),
        ["1\n", "2\n"]
    );
}

#[test]
fn an_absolute_link_within_the_outputs_leads_to_its_file_on_the_host() {
    let world = World::new();
    fs::create_dir(world.out("disk")).unwrap();
    std::os::unix::fs::symlink("disk", world.out("alias")).unwrap();
    world.add_local("workdir = '@OUT@/alias'");
    let line = "echo 1 >step9; ln -s $PWD/step9 best; ln -s $(pwd -P)/step9 last";
    let job = world.sh(&["--json"], line).exits(0).job();
    for link in ["best", "last"] {
        assert_eq!(fs::read_link(output(&job, link)).unwrap(), Path::new("step9"));
    }
}

#[test]
fn outputs_that_cannot_all_be_fetched_fail_the_job_once_and_stay_on_the_machine() {
    let world = World::new();
    // Not even root can read this file.
    let line = "touch a; ln -s /proc/sys/vm/compact_memory b";
    let run = world.sh(&["--output", "a", "--output", "b", "--retries", "3", "--json"], line);
    let job = run.exits(1).says(&["downloading outputs from", "Permission denied"]).job();
    assert!(output(&job, "a").exists() && job["attempts"] == 1);
    assert!(Path::new(job["members"][0]["folder"].as_str().unwrap()).join("a").exists());
}

#[test]
fn with_no_outputs_or_a_mistyped_one_everything_that_the_job_wrote_is_downloaded() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "");
    for file in ["untouched", "edited", "old", "moved", "two\nlines"] {
        world.write(file, "1");
    }
    let line = "mkdir -p outputs output __pycache__ tool/lib .cache; echo w >outputs/model.pt
        touch __pycache__/a.pyc tool/pyvenv.cfg tool/lib/a .cache/a
        printf 2 >edited; printf 2 >two?lines; cp -p old copied; mv moved renamed";
    let line = line.replace("two?lines", "'two\nlines'");
    for flags in
        [&["--json"][..], &["--json", "--output", "output/"], &["--json", "--output", "*.ckpt"]]
    {
        let job = world.sh(flags, &line).exits(0).job();
        assert_eq!(
            output_names(&job),
            ["copied", "edited", "outputs/model.pt", "renamed", "two\nlines"]
        );
    }

    world.configure("[jobs.a]\ncommand = 'touch model.pt'\noutputs = []");
    assert!(output_names(&world.run(&["run", "--json"]).exits(0).job()).is_empty());
}

#[test]
fn a_sweep_loses_no_model_to_the_clean_up() {
    let world = World::new();
    world.add_local("keep = 1");
    world.configure("[jobs.a]\ncommand = 'echo {n} >model.pt'\nmatrix = { n = [1, 2, 3, 4] }");
    for job in world.run(&["run", "--json"]).exits(0).jobs() {
        let model = fs::read_to_string(output(&job, "model.pt")).unwrap();
        assert_eq!(model.trim(), job["matrix"]["n"].to_string());
    }
}

#[test]
fn a_file_that_came_with_the_project_is_no_output() {
    let world = World::new();
    world.write("out/result.json", "old");
    let flags = ["--output", "out/", "--json"];
    let run = world.sh(&flags, "true").exits(0).says(&["did not write its output out"]);
    assert!(output_names(&run.job()).is_empty());
    assert_eq!(output_names(&world.sh(&flags, "touch out/new").exits(0).job()), ["out/new"]);
}

#[test]
fn outputs_that_could_not_be_downloaded_outlast_the_clean_up() {
    let world = World::new();
    world.add_local("keep = 0");
    let line = "[ $SCHEDHOST_ATTEMPT = 2 ] || { truncate -s 2M big; exit 1; }";
    world.configure(&format!("[jobs.a]\ncommand = '{line}'\nmax_download = '1 MiB'\nretries = 1"));
    world.run(&["run"]).exits(0).says(&["max_download"]);
    world.sh(&[], "true").exits(0);
    let left = files(&world.home().join(".schedhost"));
    assert!(left.iter().any(|file| file.ends_with("project/big")));
}
