//! Tests the host against an untrusted machine: a real sshd whose programs and jobs lie.

use std::path::Path;

use schedhost_test_support::sshd::Sshd;

use crate::world::{World, assert_contains, files, output, require_ssh};

/// Text, in `printf`'s notation, that would clear the screen, set the title, reverse the line and
/// run a script if it were shown unescaped.
const HOSTILE_TEXT: &str = r"\033[2J\033]0;x\007\302\233\342\200\256<script>alert(1)</script>";
const READY: &str = r#"{"type":"ready","protocol":1,"frozen":{},"frozen_bytes":0,"buffers":[]}"#;

/// Creates a world whose only machine has these scripts in place of the named programs.
fn hostile_machine(programs: &[(&str, &str)]) -> (World, Sshd) {
    let world = World::new();
    let bin = world.out("bin");
    for (name, script) in programs {
        world.write(bin.join(name), &format!("#!/bin/sh\n{script}"));
    }
    let world = world.with_programs(&bin);
    let server = world.add_machine("lab", "");
    (world, server)
}

fn add_job(world: &World, keys: &str, script: &str) {
    world
        .write("job.sh", &format!("cd \"$SCHEDHOST_EXCHANGE\"; X=$PWD; cd - >/dev/null\n{script}"));
    world.configure(&format!("[jobs.a]\ncommand = ['sh', 'job.sh']\n{keys}"));
}

fn bytes_in(folder: &Path) -> u64 {
    files(folder).iter().map(|file| file.symlink_metadata().unwrap().len()).sum()
}

/// Asserts that every command's output about job 1, and its report, is short and has nothing that
/// a terminal or a browser would act on. Returns the commands' output.
#[track_caller]
fn assert_all_inert(world: &World) -> String {
    world.ok(&["report", "1", "--output", "@OUT@/report.html"]);
    let report = world.read("report.html");
    assert!(!report.contains("<script"));
    let commands: [&[&str]; 5] =
        [&["show", "1"], &["show", "1", "--json"], &["ps", "--all"], &["machines"], &["wait", "1"]];
    let printed =
        commands.map(|command| world.run(command)).map(|run| run.stdout + &run.stderr).concat();
    for text in [&printed, &report] {
        assert!(text.len() < 200_000, "{} bytes", text.len());
        let is_unsafe = |c: char| (c.is_control() && c != '\n') || c == '\u{202e}';
        assert!(!text.contains(is_unsafe), "{text:?}");
    }
    printed
}

#[test]
fn an_endless_log_is_cut_and_keeps_its_end() {
    require_ssh!();
    let (world, _server) = hostile_machine(&[]);
    let script = "echo first >&2; until [ -s $X/../stderr ]; do sleep 0.05; done
        truncate -s 1T $X/../stderr $X/throughput; printf '\\nError: the last words\\n' >&2; exit 3";
    add_job(&world, "max_log = '1 MiB'", script);
    world.ok(&["run", "--detach"]);
    world.run(&["wait"]).exits(3).says(&["exited with code 3: Error: the last words"]);
    let log = world.run(&["logs", "1"]).stderr;
    assert!(log.starts_with("first\n") && log.ends_with("Error: the last words\n"));
    assert_contains(&log[1 << 20..], &["`max_log`; its machine keeps the entire log"]);
    assert!(bytes_in(&world.project().join(".schedhost/jobs")) < 2 << 20);
}

#[test]
fn outputs_and_checkpoints_past_the_limit_are_refused_before_the_download() {
    require_ssh!();
    for (keys, size, limit) in [("", "2T", "1.0 TiB"), ("max_download = '1 MiB'", "2M", "1.0 MiB")]
    {
        let (world, _server) = hostile_machine(&[]);
        let script = format!("mkdir out ckpt; truncate -s {size} out/big ckpt/big");
        add_job(&world, &format!("outputs = 'out'\ncheckpoint = 'ckpt'\n{keys}"), &script);
        let refusal = format!("more than the job's `max_download` of {limit}");
        let run = world.run(&["run"]).exits(1).says(&["checkpoint", "downloading outputs"]);
        assert_eq!(run.stderr.matches(&refusal).count(), 2, "{}", run.stderr);
        assert!(bytes_in(&world.project().join(".schedhost/jobs")) < 1 << 20);
    }
}

#[test]
fn links_and_special_files_among_the_results_reach_nothing_outside() {
    require_ssh!();
    let (world, _server) = hostile_machine(&[]);
    world.write(world.out("victim"), "intact");
    let script = format!(
        r#"mkdir out ckpt; cd out; echo 1 | tee fine ../ckpt/a "$(printf '{}')" >/dev/null
        ln -s @OUT@ door; ln -s ../../../../../../out/victim up; mkfifo pipe"#,
        HOSTILE_TEXT.replace('/', "")
    );
    add_job(&world, "outputs = 'out'\ncheckpoint = 'ckpt'", &script);
    let job = world.run(&["run", "--json"]).exits(0).says(&["may lead outside"]).job();

    assert_eq!(world.read("victim"), "intact");
    assert!(output(&job, "out/fine").exists());
    for name in ["out/door", "out/up", "out/pipe"] {
        assert!(output(&job, name).symlink_metadata().is_err(), "{name}");
    }
    assert_all_inert(&world);
}

#[test]
fn a_machine_that_describes_itself_wildly_stays_a_short_and_inert_table() {
    require_ssh!();
    let gpus = format!(
        r#"case $1 in --query-gpu*) seq 0 99999 | while read -r n; do
            printf '%s, GPU-%s, 18446744073709551615, {HOSTILE_TEXT}\n' "$n" "$n"; done; esac"#
    );
    let (world, _server) = hostile_machine(&[("nvidia-smi", &gpus)]);
    let script = format!("printf 'Error: {HOSTILE_TEXT}\\n' >&2; exit 1");
    add_job(&world, "gpus = 1", &script);
    world.run(&["run"]).exits(1);
    assert_contains(&assert_all_inert(&world), &["255: ", "alert(1)"]);
}

#[test]
fn a_flood_of_messages_is_not_stored() {
    require_ssh!();
    let (world, _server) = hostile_machine(&[]);
    let script = format!(
        r#"yes '{READY}' | head -n 20000 >>$X/messages
        seq 20000 | sed 's/.*/{{"type":"report","metrics":{{"m&":1,"\\u001b[2J&":1,"\\u202e":1}}}}/' >>$X/messages
        echo '{{"type":"report","metrics":{{"m1":2}}}}' >>$X/messages"#
    );
    add_job(&world, "", &script);
    let job = world.run(&["run", "--json"]).exits(0).job();
    assert!(job["metrics"].as_object().unwrap().len() <= 1000 && job["metrics"]["m1"] == 2.0);
    assert!(bytes_in(&world.project().join(".schedhost/db")) < 2 << 20);
    assert_all_inert(&world);
}

#[test]
fn messages_and_weights_that_make_no_sense_fail_the_job_in_few_words() {
    require_ssh!();
    let long = "head -c 1000000 /dev/zero | tr '\\0' x";
    let weights = |make: &str| {
        format!(
            r#"echo '{READY}' >>$X/messages; until [ -s $X/orders ]; do sleep 0.05; done
            {make}; echo '{{"type":"shared"}}' >>$X/messages; sleep 600"#
        )
    };
    let header = r#"{"w":{"dtype":"\\u001b[2J\\u009b<script>","shape":[],"data_offsets":[0,0]}}"#;
    for (script, expected) in [
        (
            format!(r#"printf '{{"type":"\\u001b%s"}}\n' "$({long})" >>$X/messages"#),
            "an invalid message",
        ),
        ("truncate -s 1T $X/messages; sleep 600".into(), "over 16 MiB"),
        (weights("ln -s /dev/zero $X/result.safetensors"), "more than the 4194304 bytes"),
        (
            weights(&format!(
                r"printf '\200\0\0\0\0\0\0\0%-128s' $(printf '{header}') >$X/result.safetensors"
            )),
            "header is invalid",
        ),
    ] {
        let (world, _server) = hostile_machine(&[]);
        add_job(&world, "rounds = 1\nmax_download = '4 MiB'", &script);
        world.run(&["run"]).exits(1).says(&[expected]);
        assert_all_inert(&world);
        assert!(bytes_in(&world.project().join(".schedhost/jobs")) < 1 << 20);
    }
}
