//! Tests the `doctor` and `completions` commands.

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::{
    renting::{Provider, Rig},
    world::{GATE, Running, World, assert_contains, require_ssh},
};

/// Asserts that the named check has this state, and returns its detail text.
#[track_caller]
fn assert_check<'a>(document: &'a Value, name: &str, state: &str) -> &'a str {
    let found = document["checks"].as_array().unwrap().iter().find(|item| item["name"] == name);
    assert_eq!(found.map(|item| &item["state"]), Some(&json!(state)), "{name} in {document:#}");
    found.unwrap()["detail"].as_str().unwrap()
}

#[test]
fn doctor_names_every_fault_in_one_run_and_leaves_the_project_as_it_was() {
    require_ssh!();
    let world = World::new();
    let server = world.add_machine("good", "cpus = 3");
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    world.add_machine_at("bad", &server, closed, "");
    world.configure(
        "[placement]\nplugin = 'fifo'\nsettings = { colour = 1 }\n\
         [jobs.fine]\ncommand = 'touch @OUT@/ran'\n\
         [jobs.shy]\ncommand = 'true'\nsecrets = 'NO_SUCH_TOKEN'\n\
         [jobs.astray]\ncommand = 'true'\non = ['good', 'lab']\n\
         [jobs.wrong]\ncommand = 'true'\nlauncher = 'torchrn'",
    );

    let found = world.run(&["doctor", "--json"]).exits(1).json();
    assert_contains(assert_check(&found, "good", "ok"), &["3 CPUs"]);
    assert_contains(assert_check(&found, "bad", "failed"), &["refused"]);
    assert_contains(assert_check(&found, "placement", "failed"), &["colour"]);
    assert_contains(assert_check(&found, "shy", "warning"), &["NO_SUCH_TOKEN"]);
    assert_contains(assert_check(&found, "wrong", "failed"), &["did you mean `torchrun`?"]);
    assert_contains(assert_check(&found, "astray", "failed"), &["run on lab"]);
    assert_check(&found, "fine", "ok");
    assert!(!world.out("ran").exists() && !world.project().join(".schedhost").exists());
    world.assert_nothing_left();
}

#[test]
fn a_config_that_does_not_parse_is_the_one_finding() {
    let world = World::new();
    assert_contains(&world.ok(&["doctor"]), &["jobs run on this machine", "ok       machine"]);
    world.ok(&["doctor"]);
    assert_eq!(world.home().join(".schedhost/work").read_dir().unwrap().count(), 1);
    world.configure("[jobs.train]\ncomand = 'true'");
    assert_contains(&world.run(&["doctor"]).exits(1).stdout, &["failed", "`command`"]);
}

#[test]
fn doctor_tries_each_credential_and_rents_nothing() {
    for rig in [Provider::Vast, Provider::Gce].into_iter().filter_map(Rig::new) {
        let rig = rig.with_job("command = 'true'");
        assert_check(&rig.run(&["doctor", "--json"]).exits(0).json(), "sky", "ok");

        let mut doctor = rig.command(&["doctor", "--json"]);
        doctor.env("VAST_API_KEY", "wrong").env("GOOGLE_APPLICATION_CREDENTIALS", rig.out("none"));
        assert_check(&Running::start(&mut doctor).finish().exits(1).json(), "sky", "failed");
        assert_eq!(rig.request_count(rig.create_call()), 0);
    }
}

#[test]
fn doctor_starts_no_job_that_waits_for_a_scheduler() {
    let world = World::new();
    world.add_local("cpus = 1");
    world.detach(&[], &format!("{GATE}; touch @OUT@/first"));
    let second = world.detach(&[], "true");
    world.await_shown("1", "worker 0 on here: running");
    world.ok(&["stop"]);
    world.open_gate();
    world.await_file("first");

    assert_contains(&world.ok(&["doctor"]), &["jobs queued or running: 2"]);
    assert_eq!(world.job(&second)["state"], "queued");
}

#[test]
fn completions_work_in_real_shells() {
    schedhost_test_support::require!("shell completions", "bash", "fish", "zsh");
    let world = World::new();
    let run = |shell: &str, line: &str| {
        world.write("completions", &world.ok(&["completions", shell]));
        Running::start(world.program(shell).args(["-c", line])).finish().exits(0).stdout
    };
    let ask_bash = "source ./completions; COMP_WORDS=(schedhost run --local); COMP_CWORD=2; \
                    _schedhost schedhost --local run; echo ${COMPREPLY[@]}";
    assert_eq!(run("bash", ask_bash), "--local-steps\n");
    let ask_fish = "source ./completions; complete -C 'schedhost plugin ins'";
    assert!(run("fish", ask_fish).starts_with("inspect\t"));
    let ask_zsh =
        "autoload compinit; compinit -u -D; source ./completions; print $_comps[schedhost]";
    assert_eq!(run("zsh", ask_zsh), "_schedhost\n");
}

#[test]
fn doctor_fails_even_if_nobody_reads_its_output() {
    let world = World::new();
    world.configure("no_such_key = 1");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut doctor = world.program(env!("CARGO_BIN_EXE_schedhost"));
    assert_eq!(doctor.arg("doctor").stdout(writer).status().unwrap().code(), Some(1));
}

#[test]
fn down_all_searches_a_cloud_that_only_a_role_names() {
    let Some(rig) = Rig::new(Provider::Vast) else { return };
    rig.add_cloud("", None);
    rig.configure("[jobs.train.roles.worker]\ncommand = 'true'\ncloud = 'gce'");
    // There is no key for this cloud, so it is reported and never contacted.
    rig.run(&["down", "--all", "--yes"]).says(&["gce"]);
}
