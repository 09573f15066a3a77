//! What comes home.

use std::{fs, path::Path};

use schedhost_test_support::{suite, wait};

use crate::world::{World, files, output};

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
    let job = world.sh(&["--json"], "touch model.pt").exits(0).job();
    let folder = Path::new(job["members"][0]["folder"].as_str().unwrap());
    wait::until("its folder is put away", || folder.join("model.pt").exists());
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
fn outputs_that_cannot_all_be_fetched_fail_the_job_once_and_stay_on_the_machine() {
    let world = World::new();
    let (bin, tar) = (world.out("bin"), suite::program("tar").unwrap());
    let complain = "[ $1 != -chf ] || { echo 'tar: b: Permission denied' >&2; exit 2; }";
    world.write(bin.join("tar"), &format!("#!/bin/sh\n{tar:?} \"$@\" || exit\n{complain}"));
    let world = world.with_programs(&bin);
    let run = world.sh(&["--output", "a", "--retries", "3", "--json"], "touch a");
    let job = run.exits(1).says(&["bringing outputs home from", "Permission denied"]).job();
    assert!(output(&job, "a").exists() && job["attempts"] == 1);
    assert!(Path::new(job["members"][0]["folder"].as_str().unwrap()).join("a").exists());
}
