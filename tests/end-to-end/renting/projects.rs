//! Tests rentals whose state folder is removed, and the rentals of other projects.

use std::fs;

use super::{Rig, TOTAL};
use crate::world::{GATE, Running};

fn start_waiting_job(rig: Rig) -> Rig {
    let rig = rig.with_job(&format!("command = 'touch @OUT@/up; {GATE}; echo finished'"));
    rig.ok(&["run", "--detach"]);
    rig.await_file("up");
    rig
}

#[test]
fn a_rental_is_reached_and_released_after_its_state_folder_was_removed() {
    let rig = start_waiting_job(rig!(Vast));
    rig.ok(&["stop"]);
    fs::remove_dir_all(rig.project().join(".schedhost")).unwrap();
    rig.open_gate();
    rig.run(&["wait"]).exits(0).says(&["rented machines: 1"]);
    assert_eq!(rig.ok(&["logs"]), "finished\n");
    assert_eq!(rig.instances().len(), 1);
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn another_projects_rental_is_destroyed_only_with_all_and_yes() {
    let rig = start_waiting_job(rig!(Vast));
    let other = rig.out("other");
    fs::create_dir(&other).unwrap();
    fs::copy(rig.project().join("schedhost.toml"), other.join("schedhost.toml")).unwrap();
    let in_other = |arguments: &[&str], shares_state: bool| {
        let mut command = rig.command(arguments);
        if shares_state {
            command.env("SCHEDHOST_STATE_DIR", rig.project().join(".schedhost"));
        }
        Running::start(command.current_dir(&other)).finish()
    };
    let label = rig.await_instance("running")["label"].as_str().unwrap().to_owned();

    in_other(&["down"], true).exits(0).says(&["sky-1 stays rented for another project"]);
    for shares_state in [false, true] {
        in_other(&["down", "--all"], shares_state).exits(2).says(&[&label, "--yes"]);
    }
    assert_eq!(rig.request_count(rig.destroy_call()), 0);
    assert_eq!(rig.job("1")["state"], "running");

    in_other(&["down", "--all", "--yes"], true).exits(0).says(&["Destroyed", &label]);
    rig.assert_cleaned_up(TOTAL);
}
