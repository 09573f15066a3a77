//! Tests falling back to an earlier copy when an attempt fails at once on a suspect checkpoint.

use super::*;

/// Shell text that, like a real program, writes its settings and a log before it loads a save.
const LOAD: &str = r#"mkdir -p ckpt; echo $$ >ckpt/settings.json; echo $$ >>ckpt/train.log
    if [ $# != 0 ]; then
        echo "$SCHEDHOST_RANK:$(cat ckpt/state)" >>@OUT@/loaded
        [ ! -e @OUT@/hold ] || pause load
        [ "$(cat ckpt/state)" != torn ] && [ ! -e @OUT@/broken ]; exit
    fi"#;
const KEYS: &str = "resume_args = '--resume'";

fn await_state(world: &World, text: &str) {
    let state = || fs::read_to_string(host_copy(world).join("state")).unwrap_or_default();
    wait::until(&format!("the host has state {text}"), || state().trim() == text);
}

#[test]
fn a_torn_save_costs_neither_the_good_one_nor_a_retry_even_if_the_host_is_killed() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "");
    let script = format!("{LOAD}\npublish 1; pause tear; echo torn >ckpt/state; kill -9 $$");
    add_job(&world, &format!("checkpoint_every = 1\nretries = 1\n{KEYS}"), &script);
    unpause(&world, "hold");
    let host = world.start(&["run"]);
    await_state(&world, "1");
    unpause(&world, "tear");
    world.await_file("at-load");
    host.kill();
    unpause(&world, "load");

    let host = world.start(&["wait"]);
    wait::until("it has gone back", || world.read("loaded").lines().count() == 2);
    host.kill();
    assert_eq!(world.run(&["wait", "a", "--json"]).exits(0).job()["attempts"], 3);
    assert_eq!(world.read("loaded"), "0:torn\n0:1\n");
    assert_contains(&world.ok(&["show", "a"]), &["with no retry used"]);
    await_state(&world, "1");
}

#[test]
fn resume_starts_afresh_after_failing_on_a_torn_first_save() {
    require_ssh!();
    let script = format!(
        "{LOAD}\n[ $SCHEDHOST_ATTEMPT = 1 ] || {{ echo fresh: $(ls ckpt); exit; }}
        echo torn >ckpt/state; exit 1"
    );
    let (world, _server) = start_job(&format!("checkpoint_every = '1h'\n{KEYS}"), &script);
    world.run(&["wait"]).exits(1);
    world.ok(&["resume", "a"]);
    assert_eq!(world.ok(&["logs"]), "fresh: settings.json train.log\n");
    assert_eq!(world.read("loaded"), "0:torn\n0:torn\n");
    let shown = world.ok(&["show", "a"]);
    let (_, rest) = shown.split_once("which is kept in ").unwrap();
    let kept = PathBuf::from(rest.lines().next().unwrap());
    assert_eq!(fs::read_to_string(kept.join("state")).unwrap(), "torn\n");
}

#[test]
fn a_save_is_tried_again_if_the_job_fails_without_it_too() {
    require_ssh!();
    let script = format!("{LOAD}\npublish 1; pause next; publish 2; exit 1");
    let (world, _server) = start_job(&format!("retries = 1\n{KEYS}"), &script);
    await_state(&world, "1");
    unpause(&world, "broken");
    world.ok(&["stop"]);
    unpause(&world, "next");
    wait::until("it has ended", || !has_script_running(&world));
    world.run(&["wait"]).exits(1);
    assert_eq!(world.read("loaded"), "0:2\n0:2\n0:1\n");

    fs::remove_file(world.out("broken")).unwrap();
    world.ok(&["resume", "a"]);
    assert_eq!(world.read("loaded"), "0:2\n0:2\n0:1\n0:2\n");
}

fn has_script_running(world: &World) -> bool {
    let command = |pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    world.processes().iter().any(|pid| command(pid.as_raw_nonzero()).contains("train.sh"))
}

#[test]
fn a_job_that_saves_and_then_fails_uses_its_retries() {
    require_ssh!();
    let script = "publish $(($(cat ckpt/state 2>/dev/null || echo 0) + 1)); exit 1";
    let (world, _server) = start_job("retries = 2", script);
    assert_eq!(world.run(&["wait", "a", "--json"]).exits(1).job()["attempts"], 3);
    assert_eq!(saved_texts(&world), "3");
}

#[test]
fn the_save_before_a_torn_one_is_the_fallback_even_if_it_was_never_copied() {
    require_ssh!();
    let script = r#"if [ $# != 0 ]; then
            last=$(ls ckpt | tail -n 1); echo $last; grep -qv torn ckpt/$last/state; exit
        fi
        step 1; step 2; echo torn >ckpt/checkpoint-2/state; kill -9 $$"#;
    let (world, _server) =
        start_job(&format!("checkpoint_every = '1h'\nretries = 1\n{KEYS}"), script);
    assert_eq!(world.run(&["wait", "a", "--json"]).exits(0).job()["attempts"], 3);
    assert_eq!(world.ok(&["logs"]), "checkpoint-1\n");
}

#[test]
fn a_gang_goes_back_together_to_the_save_of_rank_0() {
    require_ssh!();
    let script = format!(
        r#"if [ $SCHEDHOST_RANK = 1 ]; then
            [ $# != 0 ] || {{ mkdir ckpt; echo started >ckpt/rank1.log; pause never; }}
            cp ckpt/state @OUT@/rank-1; exit
        fi
        {LOAD}
        publish 1; pause tear; echo torn >ckpt/state; kill -9 $$"#
    );
    let (world, _server) = start_job(
        &format!("checkpoint_every = 1\nnodes = 2\ncpus = 0\nretries = 1\n{KEYS}"),
        &script,
    );
    await_state(&world, "1");
    world.await_file("at-never");
    unpause(&world, "tear");
    world.ok(&["wait"]);
    assert_eq!([world.read("loaded"), world.read("rank-1")], ["0:torn\n0:1\n", "1\n"]);
}

#[test]
fn the_only_save_is_tried_once_more_before_the_job_starts_from_nothing() {
    require_ssh!();
    let script = r#"[ $SCHEDHOST_ATTEMPT != 2 ] || exit 1
        [ $# = 0 ] || { cat ckpt/a; exit; }
        trap 'save 1000; exit 143' TERM; pause never"#;
    let (world, _server) = start_job(&format!("checkpoint_every = '10s'\n{KEYS}"), script);
    world.await_file("at-never");
    world.ok(&["kill", "a"]);
    world.await_shown("a", "cancelled");
    world.ok(&["resume", "a"]);
    assert_eq!(world.ok(&["logs"]), "1000\n");
    assert_contains(&world.ok(&["show", "a"]), &["the same checkpoint once more, with no retry"]);
}

#[test]
fn a_save_that_was_renamed_or_long_unchanged_survives_unrelated_failures() {
    require_ssh!();
    // The old times stand for a write that took a while, and for a long pause before the exit.
    for save in [
        "echo 1000 >next; touch -d '2 seconds ago' next; mv next ckpt/last.pt",
        "echo 1000 >ckpt/last.pt; touch -d '1 hour ago' ckpt/last.pt; touch -d '2 hours ago' ckpt",
    ] {
        let script = format!(
            "case $SCHEDHOST_ATTEMPT in 1) mkdir ckpt; {save}; exit 1;; 2|3) exit 1;; esac
            echo $* $(cat ckpt/last.pt)"
        );
        let keys = format!("checkpoint_every = '1h'\nretries = 3\n{KEYS}");
        let (world, _server) = start_job(&keys, &script);
        world.ok(&["wait"]);
        assert_eq!(world.ok(&["logs"]), "--resume 1000\n", "{save}");
        assert!(!world.ok(&["show", "a"]).contains("in doubt"), "{save}");
    }
}

#[test]
fn a_torn_save_that_looks_whole_costs_neither_the_good_one_nor_a_retry() {
    require_ssh!();
    let script = format!("{LOAD}\npublish 1; pause tear; publish torn; exit 1");
    let (world, _server) =
        start_job(&format!("checkpoint_every = 1\nretries = 1\n{KEYS}"), &script);
    await_state(&world, "1");
    unpause(&world, "tear");
    world.ok(&["wait"]);
    assert_eq!(world.read("loaded"), "0:torn\n0:torn\n0:1\n");
}
