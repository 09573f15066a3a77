//! Tests that a revoked machine is distinguished from a failed program, in every phase of a job.

use std::{fs, path::PathBuf};

use schedhost_test_support::wait;
use serde_json::json;

use super::{Rig, TOTAL};
use crate::{
    averaging::workers,
    world::{GATE, each, files, output},
};

on_both_clouds!(
    a_machine_is_revoked_in_each_phase_and_the_job_resumes,
    a_failing_program_is_not_rented_for_again,
    local_sgd_goes_on_and_the_replacement_joins,
);

fn revoke(rig: &Rig, state: &str) {
    rig.cloud.post("revoke", json!({ "id": rig.await_instance(state)["id"] }));
}

fn a_machine_is_revoked_in_each_phase_and_the_job_resumes(rig: Rig) {
    // Each phase hangs the first time. On TERM the program exits with 0, as if it had succeeded.
    let once = |name| format!("if mkdir @OUT@/{name}; then sleep 600 & wait; fi");
    rig.write("setup.sh", &once("setup"));
    rig.write(
        "train.sh",
        &format!(
            "trap 'exit 0' TERM\necho ${{PWD#$HOME}} >>@OUT@/folders\nmkdir -p ckpt\n[ -e ckpt/step ] || echo 1 > ckpt/step\n{}\n\
             echo $1 $(cat ckpt/step) > result",
            once("training")
        ),
    );
    let rig = rig.with_job(
        "command = ['sh', 'train.sh']\nsetup = 'sh setup.sh'\nspot = true\noutputs = ['result']\n\
         checkpoint = 'ckpt'\ncheckpoint_every = '200ms'\nresume_args = ['--resume']",
    );
    rig.cloud.fault(json!({ "call": rig.create_call(), "kind": "never_boots" }));
    let run = rig.start(&["run", "--json"]);
    revoke(&rig, "starting");
    rig.await_file("setup");
    revoke(&rig, "running");
    rig.await_file("training");
    wait::until("the checkpoint is home", || rig.job("1")["checkpoint"].is_string());
    revoke(&rig, "running");

    let job = run.finish().exits(0).job();
    assert_eq!(fs::read_to_string(output(&job, "result")).unwrap(), "--resume 1\n");
    let folders = rig.read("folders");
    let folders = Vec::from_iter(folders.lines());
    assert_eq!(folders, [folders[0]; 2], "a replacement has the same path in its home folder");
    assert_eq!(job["attempts"], 3);
    assert_eq!(each(&rig.instances(), "spot"), json!([true, true, true, true]));
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn a_machine_is_revoked_while_its_outputs_are_downloaded() {
    // The first result is so large that its download lasts until the revocation.
    let command = "echo done >result; [ $SCHEDHOST_ATTEMPT != 1 ] || truncate -s 3G result";
    let rig =
        rig!(Vast).with_job(&format!("command = '{command}'\noutputs = ['result']\nspot = true"));
    let run = rig.start(&["run", "--json"]);
    let jobs = rig.project().join(".schedhost/jobs");
    let is_large = |path: &PathBuf| path.metadata().is_ok_and(|file| file.len() > 1 << 20);
    wait::until("the download has begun", || files(&jobs).iter().any(is_large));
    revoke(&rig, "running");
    let job = run.finish().exits(0).job();
    assert_eq!(fs::read_to_string(output(&job, "result")).unwrap(), "done\n");
    rig.assert_cleaned_up(TOTAL);
}

fn a_failing_program_is_not_rented_for_again(rig: Rig) {
    let rig = rig.with_job("command = 'exit 3'\nspot = true");
    rig.configure("[jobs.broken]\ncloud = 'sky'\ncommand = 'true'\nsetup = 'exit 4'\nspot = true");
    rig.run(&["run", "--job", "work"]).exits(3);
    rig.run(&["run", "--job", "broken"]).exits(4);
    assert_eq!(rig.instances().len(), 2);
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn a_gang_keeps_its_other_machine_though_its_member_there_crashes_first() {
    let rig = rig!(Gce).with_job(&format!(
        "nodes = 2\nspot = true\ncommand = '''\n\
         [ $SCHEDHOST_ATTEMPT = 1 ] || exit 0\n\
         echo $HOME > @OUT@/home-$SCHEDHOST_RANK\n\
         [ $SCHEDHOST_RANK = 1 ] || {{ {GATE}; exit 1; }}\n\
         trap 'touch @OUT@/gate' TERM; while :; do sleep 0.05; done'''"
    ));
    rig.cloud.set(json!({ "notice": 3 }));
    let run = rig.start(&["run", "--json"]);
    let home = |rank| Some(rig.read(&format!("home-{rank}"))).filter(|home| home.ends_with('\n'));
    let (_, home) = wait::for_value("both run", || home(0).zip(home(1)));
    let victim = rig.instances().into_iter().find(|i| i["home"] == home.trim()).unwrap();
    rig.cloud.post("revoke", json!({ "id": victim["id"] }));
    assert_eq!(run.finish().exits(0).says(&["taken back"]).job()["attempts"], 2);
    assert_eq!(rig.instances().len(), 3);
    rig.assert_cleaned_up(TOTAL);
}

fn local_sgd_goes_on_and_the_replacement_joins(rig: Rig) {
    // Round 2 waits for the revocation, and round 3 for the replacement.
    let hook = "rnd.number == 2 and gate(); \
                  rnd.number == 3 and wait_for((out / 'joined').exists)";
    rig.write("counter.py", include_str!("../scripts/counter.py"));
    let rig = rig.with_job(&format!(
        "command = ['python', 'counter.py', '@OUT@', {hook:?}]\nnodes = 2\nrounds = 4\nspot = true"
    ));
    let run = rig.start(&["run", "--json"]);
    rig.await_file("waiting-0");
    rig.await_file("waiting-1");
    revoke(&rig, "running");
    run.await_stderr("taken back");
    rig.open_gate();
    wait::until("the replacement has joined", || rig.job("1")["members"][2]["joined"] == true);
    fs::write(rig.out("joined"), "").unwrap();
    let job = run.finish().exits(0).job();
    let counts = workers(&job);
    assert_eq!([&counts[0], &counts[1], &counts[3], &job["attempts"]], [2, 1, 2, 1]);
    rig.assert_cleaned_up(TOTAL);
}
