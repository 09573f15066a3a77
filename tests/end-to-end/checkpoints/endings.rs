//! Tests that the next attempt starts from the newest complete save, however the program ended.

use super::*;

/// Shell text that prints the restored save and exits, if the attempt was given a save.
const SHOW_RESUMED: &str =
    r#"[ $# = 0 ] || { echo resumed $(cat $(find ckpt -type f | sort)); exit; }"#;
const RESUME_KEYS: &str = "resume_args = '--resume'\ncheckpoint_every = '10s'";

#[test]
fn a_save_on_term_is_kept_whatever_the_exit() {
    require_ssh!();
    for exit in ["exit 143", "exit 1", "trap - TERM; kill -TERM $$", "kill -KILL $$"] {
        let script = format!("{SHOW_RESUMED}\ntrap 'publish 2; {exit}' TERM; pause never");
        let (world, _server) = start_job(RESUME_KEYS, &script);
        world.await_file("at-never");
        world.ok(&["kill", "a"]);
        world.await_shown("a", "cancelled");
        world.ok(&["resume", "a"]);
        assert_eq!(world.ok(&["logs"]), "resumed 2\n", "{exit}");
        world.assert_nothing_left();
    }
}

#[test]
fn a_save_just_before_an_exception_is_kept() {
    require_ssh!();
    let script = format!("{SHOW_RESUMED}\nsave 1; pause next; save 2; exit 1");
    let (world, _server) = start_job("retries = 1\nresume_args = '--resume'", &script);
    await_saved(&world, "1 1");
    unpause(&world, "next");
    world.ok(&["wait"]);
    assert_eq!(world.ok(&["logs"]), "resumed 2 2\n");
}

/// Runs `script` to its end while no scheduler runs, and returns what the retry prints.
fn after_unattended(script: &str) -> (World, String) {
    let script = format!("{SHOW_RESUMED}\necho $$ >@OUT@/pid; pause away\n{script}");
    let (world, _server) = start_job(&format!("retries = 1\n{RESUME_KEYS}"), &script);
    world.await_file("at-away");
    world.ok(&["stop"]);
    unpause(&world, "away");
    wait::until("it has ended", || !is_alive(&world.read("pid")));
    world.ok(&["wait"]);
    let log = world.ok(&["logs"]);
    (world, log)
}

#[test]
fn a_save_and_an_exception_while_no_scheduler_runs() {
    require_ssh!();
    assert_eq!(after_unattended("save 1; save 2; exit 1").1, "resumed 2 2\n");
}

#[test]
fn a_half_written_folder_is_left_out_and_the_whole_one_beside_it_is_kept() {
    require_ssh!();
    let (world, log) = after_unattended(
        "step 500; mkdir ckpt/checkpoint-1000; echo 1000 >ckpt/checkpoint-1000/model; kill -9 $$",
    );
    assert_eq!(log, "resumed 500 500\n");
    assert_eq!(world.job("a")["attempts"], 2);
    let shown = world.ok(&["show", "a"]);
    assert_contains(
        &shown,
        &["cut short: checkpoint-1000 has nothing to match checkpoint-500/state"],
    );
}

#[test]
fn a_file_that_a_kill_truncated_is_not_restored() {
    require_ssh!();
    let script = r#"[ $# = 0 ] || { wc -c <ckpt/a; exit; }
        mkdir ckpt; yes | head -c 9000 >a; mv a ckpt/a; pause die
        yes | head -c 5000 >ckpt/a; kill -9 $$"#;
    let (world, _server) = start_job("retries = 1\nresume_args = '--resume'", script);
    wait::until("a copy is downloaded", || host_copy(&world).join("a").exists());
    unpause(&world, "die");
    world.ok(&["wait"]);
    assert_eq!(world.ok(&["logs"]).trim(), "9000");
}

#[test]
fn logs_and_temporary_files_are_no_save_to_resume_from() {
    require_ssh!();
    let script = r#"[ $SCHEDHOST_ATTEMPT = 1 ] || { echo "arguments: $*"; exit; }
        mkdir ckpt; echo event >ckpt/events.out.tfevents.1; echo half >ckpt/last.pt.tmp; exit 1"#;
    let (world, _server) = start_job(&format!("retries = 1\n{RESUME_KEYS}"), script);
    world.ok(&["wait"]);
    assert_eq!(world.ok(&["logs"]), "arguments: \n");
}

#[test]
fn a_gang_restarts_from_the_last_step_that_all_of_its_members_saved() {
    require_ssh!();
    let script = r#"[ $# = 0 ] || { cat ckpt/state >@OUT@/resumed-$SCHEDHOST_RANK; exit; }
        touch @OUT@/up-$SCHEDHOST_RANK; pause first; publish 1
        if [ $SCHEDHOST_RANK = 1 ]; then pause crash; exit 1; fi
        pause second; publish 2; pause never"#;
    let keys = "nodes = 2\ncpus = 0\nretries = 1\nresume_args = '--resume'";
    let (world, _server) = start_job(keys, script);
    world.await_file("up-0");
    world.await_file("up-1");
    unpause(&world, "first");
    let began = Instant::now();
    await_saved(&world, "1");
    wait::until("rank 1's is downloaded", || {
        host_copy(&world).join("../../../1/ckpt/state").exists()
    });
    // Steps are told apart by their times, so the next must be much later than the first took.
    let next_step = Instant::now() + began.elapsed() * 4;
    wait::until("the next step is due", || Instant::now() > next_step);
    unpause(&world, "second");
    await_saved(&world, "2");
    unpause(&world, "crash");
    world.ok(&["wait"]);
    assert_eq!([world.read("resumed-0"), world.read("resumed-1")], ["1\n", "1\n"]);
}

/// Runs `second` once the host has the save that `first` makes, and returns what the retry prints.
fn after_second_save(first: &str, second: &str) -> String {
    let script = format!(
        "{SHOW_RESUMED}\nput() {{ echo $1 >next; mv next ckpt/$2; }}
        mkdir ckpt; {first}; pause next; {second}"
    );
    let keys = "retries = 1\nresume_args = '--resume'\ncheckpoint_every = 1";
    let (world, _server) = start_job(keys, &script);
    await_saved(&world, "1 1");
    unpause(&world, "next");
    world.ok(&["wait"]);
    world.ok(&["logs"])
}

#[test]
fn an_exception_between_two_renames_does_not_mix_two_saves() {
    require_ssh!();
    let log = after_second_save("put 1 model.pt; put 1 optim.pt", "put 2 model.pt; exit 1");
    assert_eq!(log, "resumed 1 1\n");
}

#[test]
fn a_save_is_kept_if_the_evaluation_after_it_crashes() {
    require_ssh!();
    for second in ["echo 2 >ckpt/last.pt; exit 1", "put 2 last.pt; kill -9 $$"] {
        let log = after_second_save("put 1 last.pt; put 1 eval.json", second);
        assert_eq!(log, "resumed 1 2\n", "{second}");
    }
}

#[test]
fn a_numbered_save_needs_its_weights_and_trainer_state_but_not_its_evaluation() {
    require_ssh!();
    for (missing, resumed) in [
        ("eval_results.json", "resumed 2 1 1\n"),
        ("trainer_state.json", "resumed 1 1\n"),
        ("optimizer.pt", "resumed 1 1\n"),
    ] {
        let first = format!("mkdir ckpt/step-9; put 1 step-9/model.pt; put 1 step-9/{missing}");
        let second = "mkdir ckpt/step-10; echo 2 >ckpt/step-10/model.pt; exit 1";
        assert_eq!(after_second_save(&first, second), resumed, "{missing}");
    }
}

#[test]
fn a_lone_file_counts_as_a_save_unless_it_is_certainly_a_log() {
    require_ssh!();
    for (name, is_save) in [("model.out", true), ("train_log.jsonl", true), ("train.log", false)] {
        let wait = if is_save { "pause copied" } else { "true" };
        let script = format!(
            "[ $SCHEDHOST_ATTEMPT = 1 ] || {{ echo $(cat ckpt/*) $*; exit; }}
            mkdir ckpt; echo 7 >ckpt/{name}; {wait}; echo 8 >ckpt/{name}; exit 1"
        );
        let (world, _server) = start_job("retries = 1\nresume_args = '--resume'", &script);
        if is_save {
            await_saved(&world, "7");
            unpause(&world, "copied");
        }
        world.ok(&["wait"]);
        assert_eq!(world.ok(&["logs"]), if is_save { "8 --resume\n" } else { "8\n" }, "{name}");
        assert_eq!(world.ok(&["show", "a"]).contains("without resume_args"), !is_save, "{name}");
    }
}
