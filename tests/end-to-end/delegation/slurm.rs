//! Tests the `slurm` launcher on a real Slurm that is reached over SSH.

use std::{fs, time::Instant};

use schedhost_test_support::wait;
use serde_json::json;

use super::{AWKWARD, ECHO, cluster::require_slurm, echoed};
use crate::{
    launchers::train_ddp,
    world::{GATE, World, assert_contains, each, files, output, require_torch},
};

const SLURM: [&str; 4] = ["--launcher", "slurm", "--set", "poll=200ms"];

fn slurm_flags<'a>(flags: &[&'a str]) -> Vec<&'a str> {
    [&SLURM, flags].concat()
}

fn reason(world: &World, job: &str) -> String {
    world.job(job)["reason"].as_str().unwrap_or_default().to_owned()
}

#[test]
fn a_job_has_its_files_resources_and_secrets_and_its_results_are_downloaded() {
    let cluster = require_slurm!(World::new().with_variable("TOKEN", "hunter2-secret"));
    let world = &cluster.world;
    world.write("input.txt", "from the project");
    world.configure(
        r#"[jobs.train]
        command = '''cp input.txt copy.txt; echo "$TOKEN" >@OUT@/token; echo "token $TOKEN" >/dev/stderr
            echo "$SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE $CUDA_VISIBLE_DEVICES $SLURM_JOB_ACCOUNT"
            squeue --noheader --format='%l %P'; echo loss=-1.5e-3'''
        launcher = { plugin = "slurm", settings = { poll = "200ms", partition = "urgent", account = "lab" } }
        gpus = 2
        cpus = 3
        memory = "300 MiB"
        max_run = "10m"
        secrets = ["TOKEN"]
        outputs = ["copy.txt"]
        metrics = ["loss"]"#,
    );
    let job = world.run(&["run", "--json"]).exits(0).says(&["submitted as slurm job 1"]).job();
    assert_eq!(
        (&job["metrics"], &job["outside"]["id"]),
        (&json!({ "loss": -0.0015 }), &json!("1"))
    );
    assert_eq!(fs::read_to_string(output(&job, "copy.txt")).unwrap(), "from the project");
    let logs = world.run(&["logs", "train"]).exits(0);
    assert_eq!(logs.stdout, "3 300 0,1 lab\n10:00 urgent\nloss=-1.5e-3\n");
    assert_eq!(logs.stderr, "token **************\n");

    assert_eq!(world.read("token"), "hunter2-secret\n");
    let stored = files(&world.project().join(".schedhost")).into_iter().flat_map(fs::read);
    for bytes in stored.chain([world.read("sbatch").into()]) {
        assert!(!String::from_utf8_lossy(&bytes).contains("hunter2"));
    }

    let note = format!("NOTE={}", AWKWARD.concat());
    let run = [&["run", "--env", &note], &SLURM[..], &["--"], &ECHO, &AWKWARD].concat();
    assert_eq!(world.ok(&run), echoed(&AWKWARD.concat()));
    world.assert_nothing_left();
}

#[test]
fn a_failure_has_the_code_of_the_node_that_failed_first() {
    let cluster = require_slurm!(World::new());
    let world = &cluster.world;
    world.sh(&SLURM, "echo no data >&2; exit 42").exits(42).says(&["exited with code 42: no data"]);

    let line = r#"echo "$SCHEDHOST_RANK of $SCHEDHOST_WORLD_SIZE on $SLURMD_NODENAME"
        [ "$SCHEDHOST_RANK" = 1 ] || { touch @OUT@/up; exec sleep 600; }
        until [ -e @OUT@/up ]; do sleep 0.05; done; exit 7"#;
    world.sh(&slurm_flags(&["--nodes", "2"]), line).exits(7).says(&["rank 1 exited with code 7"]);
    assert_eq!(world.ok(&["logs", "2", "--rank", "0"]), "0 of 2 on n1\n");
    assert_eq!(world.ok(&["logs", "2", "--rank", "1"]), "1 of 2 on n2\n");

    // Each copy removes `done` as it starts, so the first must not end before the second has begun.
    let line = r#"touch @OUT@/copy$SLURM_LOCALID
        until [ -e @OUT@/copy1 ]; do sleep 0.05; done
        [ "$SLURM_LOCALID" = 1 ] || exit 0
        until [ -e "$SCHEDHOST_EXCHANGE/../done" ]; do sleep 0.05; done; echo late >&2; exit 5"#;
    let copies = slurm_flags(&["--cpus", "2", "--set", "tasks_per_node=2"]);
    world.sh(&copies, line).exits(5).says(&["exited with code 5: late"]);

    let refused = world.sh(&slurm_flags(&["--set", "partition=none"]), "true").exits(1);
    refused.says(&["slurm did not accept the job", "nvalid partition"]);
    assert_eq!(cluster.states(), "FAILED FAILED FAILED");
    world.assert_nothing_left();
}

#[test]
fn signals_and_cancellations_pass_both_ways() {
    let cluster = require_slurm!(World::new());
    let world = &cluster.world;
    let line = "trap 'touch @OUT@/usr1' USR1; trap 'echo saved; exit' TERM; touch @OUT@/up; \
                while :; do sleep 0.1; done";
    let job = world.detach(&slurm_flags(&["--retries", "2"]), line);
    world.await_file("up");
    world.await_shown(&job, "has started");
    assert_eq!(world.job(&job)["state"], "running");
    world.ok(&["kill", &job, "--signal", "USR1"]);
    world.await_file("usr1");
    world.ok(&["kill", &job]);
    assert_eq!(
        (cluster.states().as_str(), world.ok(&["logs", &job]).as_str()),
        ("CANCELLED", "saved\n")
    );

    let job = world.detach(&slurm_flags(&["--retries", "2", "--set", "partition=shut"]), "true");
    world.await_shown(&job, "waits in slurm's queue (PartitionDown)");
    assert_contains(&world.ok(&["ps"]), &["queued", "PartitionDown"]);
    cluster.run("scancel 2");
    world.run(&["wait", &job]).exits(1).says(&["slurm job 2 was cancelled outside schedhost"]);
    assert_eq!(
        (each(&world.jobs(), "state"), cluster.submissions()),
        (json!(["cancelled", "cancelled"]), 2)
    );
    world.assert_nothing_left();
}

#[test]
fn a_save_that_is_made_on_slurms_term_is_kept() {
    let cluster = require_slurm!(World::new());
    let world = &cluster.world;
    let line = "echo 1 >step; trap 'echo 2 >new; mv new step; exit' TERM; touch @OUT@/up; \
                while :; do sleep 0.1; done";
    let job = world.detach(&slurm_flags(&["--checkpoint", "step"]), line);
    world.await_file("up");
    world.await_shown(&job, "has started");
    world.ok(&["kill", &job]);
    let saved = fs::read_to_string(world.job(&job)["checkpoint"].as_str().unwrap());
    assert_eq!(saved.unwrap(), "2\n");
}

#[test]
fn a_limit_on_waiting_or_running_cancels_the_external_job() {
    let cluster = require_slurm!(World::new());
    let world = &cluster.world;
    let flags = slurm_flags(&["--max-wait", "3s", "--retries", "1", "--set", "partition=shut"]);
    world.sh(&flags, "true").exits(1).says(&["not started within its max_wait of 3s"]);
    world.sh(&slurm_flags(&["--max-run", "1s"]), "sleep 600").exits(1).says(&["its max_run of 1s"]);
    assert_eq!(cluster.states(), "CANCELLED CANCELLED");
    world.assert_nothing_left();
}

#[test]
fn a_killed_host_finds_its_jobs_again_and_submits_each_once() {
    let cluster = require_slurm!(World::new());
    let world = &cluster.world;
    let is_recorded = |job: &str| world.job(job)["outside"]["name"].is_string();
    let host = world.serve();
    let running = world.detach(&SLURM, &format!("echo before; {GATE}; echo after; exit 5"));
    wait::until("its log has begun", || world.ok(&["logs", &running]) == "before\n");

    // One job has been submitted and awaits the reply. The next is recorded and awaits its turn.
    fs::write(world.out("hold"), "").unwrap();
    let unanswered = world.detach(&SLURM, "echo ran >>@OUT@/runs");
    wait::until("it is submitted", || cluster.submissions() == 2);
    let recorded = world.detach(&SLURM, "echo ran >>@OUT@/runs");
    wait::until("the next is recorded", || is_recorded(&recorded));
    host.kill();
    assert_eq!(cluster.submissions(), 2);

    world.open_gate();
    world.run(&["wait", &running, &unanswered, &recorded]).exits(5);
    assert_eq!(each(&world.jobs(), "exit_code"), json!([5, 0, 0]));
    assert_eq!((cluster.submissions(), world.read("runs").as_str()), (3, "ran\nran\n"));
    assert_eq!(world.ok(&["logs", &running]), "before\nafter\n");
    world.assert_nothing_left();
}

#[test]
fn a_job_that_slurm_has_forgotten_is_judged_by_its_exit_markers_or_is_unknown() {
    let cluster = require_slurm!(World::new());
    let world = &cluster.world;
    let host = world.serve();
    world.detach(&SLURM, GATE);
    world.detach(&SLURM, &format!("{GATE}; exit 9"));
    world.detach(&slurm_flags(&["--retries", "3"]), "touch @OUT@/up; exec sleep 600");
    world.await_file("up");
    wait::until("all run", || cluster.states() == "RUNNING RUNNING RUNNING");
    host.kill();
    world.open_gate();
    let name = world.job("3")["outside"]["name"].as_str().unwrap().to_owned();
    cluster.run(&format!("scancel --name={name}"));
    wait::until("all have ended", || cluster.run("squeue --noheader").is_empty());
    cluster.forget_every_job();

    world.run(&["wait", "1", "2", "3"]).exits(9);
    assert_eq!(each(&world.jobs(), "exit_code"), json!([0, 9, null]));
    assert_contains(&reason(world, "3"), &["outcome unknown"]);
    assert_eq!(cluster.submissions(), 3);
}

#[test]
fn a_preempted_job_resumes_and_a_failed_node_uses_a_retry() {
    let cluster = require_slurm!(World::new());
    let world = &cluster.world;
    world.write(
        "train.sh",
        r#"echo "start $*" $(cat step 2>/dev/null) >>@OUT@/starts; echo $SCHEDHOST_ATTEMPT >step
        [ $SCHEDHOST_ATTEMPT = 3 ] || exec sleep 600"#,
    );
    world.configure(
        "[jobs.train]\ncommand = ['sh', 'train.sh']\ncheckpoint = 'step'\ncheckpoint_every = '200ms'\n\
         resume_args = ['--resume']\nretries = 1\n\
         launcher = { plugin = 'slurm', settings = { poll = '200ms' } }",
    );
    let run = world.start(&["run"]);
    let await_attempt = |number| {
        wait::until("it has started", || world.read("starts").lines().count() == number);
        let saved = || fs::read_to_string(world.job("train")["checkpoint"].as_str()?).ok();
        wait::until("its checkpoint is home", || saved() == Some(format!("{number}\n")));
    };
    await_attempt(1);
    cluster.run("sbatch --partition=urgent --nodes=2 --exclusive --wrap=true");
    await_attempt(2);
    let node = cluster.run("squeue --noheader --partition=main --format=%N");
    cluster.run(&format!("scontrol update nodename={node} state=down reason=test"));
    run.finish().exits(0).says(&[
        "queued again, since slurm job 1 was preempted",
        "retry 1 of 1",
        "NODE_FAIL",
    ]);
    assert_eq!(world.read("starts"), "start \nstart --resume 1\nstart --resume 2\n");
}

#[test]
fn a_job_that_slurm_queues_again_is_followed_through_it() {
    let cluster = require_slurm!(World::new());
    let world = &cluster.world;
    let job = world.detach(&SLURM, &format!("echo start; touch @OUT@/up; {GATE}"));
    world.await_file("up");
    world.await_shown(&job, "has started");
    cluster.run("scontrol requeuehold 1");
    world.await_shown(&job, "is back in the queue");
    assert_eq!(world.job(&job)["state"], "queued");
    world.open_gate();
    // A node refuses a job's credential unless it dates from a later second than the revoked one.
    cluster.run("scontrol release 1; scontrol update jobid=1 starttime=now+2");
    assert_eq!(world.run(&["wait", &job, "--json"]).exits(0).job()["attempts"], 1);
    assert_eq!((world.ok(&["logs", &job]).as_str(), cluster.submissions()), ("start\nstart\n", 1));
}

#[test]
fn a_sweep_asks_for_its_status_as_seldom_as_one_job() {
    let cluster = require_slurm!(World::new());
    let world = &cluster.world;
    world.configure(
        "[jobs.sweep]\ncommand = 'true'\nenv = { N = '{n}' }\nmatrix = { n = [1, 2, 3, 4, 5, 6, 7, 8] }\n\
         launcher = { plugin = 'slurm', settings = { poll = '500ms', partition = 'shut' } }",
    );
    let began = Instant::now();
    world.ok(&["run", "--detach"]);
    wait::until("all wait", || world.ok(&["ps"]).matches("PartitionDown").count() == 8);
    wait::until("it has asked for a while", || world.read("squeue").lines().count() >= 6);
    let asked = world.read("squeue").lines().count();
    let allowed = began.elapsed().as_millis() / 500;
    assert!(asked as u128 <= allowed + 1, "{asked} calls in the time for {allowed}");
    world.ok(&["kill", "sweep"]);
    assert_eq!(cluster.states(), ["CANCELLED"; 8].join(" "));
}

#[test]
fn ddp_trains_on_two_nodes_through_torchrun_and_torch_env() {
    let cluster = require_slurm!(World::new().with_programs(&require_torch!()));
    let world = &cluster.world;
    let results =
        train_ddp(world, &[&["--launcher", "torchrun"], &SLURM[..]].concat(), &["login"; 2]);
    assert_eq!(results[1]["argv"][1], "$local_rank $$ 'x'");

    world.configure(
        "[jobs.ranks]\ncommand = 'echo $RANK $LOCAL_RANK $MASTER_ADDR $SLURMD_NODENAME'\nnodes = 2\n\
         gpus = 2\nlauncher = ['torch-env', { plugin = 'slurm', settings = { poll = '200ms' } }]",
    );
    world.ok(&["run"]);
    let log = |rank| world.ok(&["logs", "ranks", "--rank", rank]);
    assert_eq!(["0", "1", "3"].map(log), ["0 0 n1 n1\n", "1 1 n1 n1\n", "3 1 n1 n2\n"]);
}
