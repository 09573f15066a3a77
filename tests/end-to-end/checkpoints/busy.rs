//! Tests that a checkpoint which never stops changing is copied while its program runs.

use super::*;

/// Returns the numbers of the complete saves that `step` wrote and the host has copied.
fn whole_saves(world: &World) -> Vec<u32> {
    let Ok(version) = host_copy(world).canonicalize() else { return Vec::new() };
    let entries = fs::read_dir(&version).into_iter().flatten().flatten();
    let number = |entry: fs::DirEntry| {
        let number = entry.file_name().to_str()?.strip_prefix("checkpoint-")?.parse().ok()?;
        let holds =
            |name| fs::read_to_string(entry.path().join(name)).ok() == Some(format!("{number}\n"));
        (holds("model") && holds("state")).then_some(number)
    };
    entries.filter_map(number).collect()
}

#[test]
fn a_log_that_is_held_open_and_grows_does_not_hold_back_a_save() {
    require_ssh!();
    for log in ["runs/events.out.tfevents.1.lab.2.0", "progress"] {
        let script = format!(
            "mkdir -p ckpt/runs; while :; do echo event; sleep 0.02; done >ckpt/{log} &
            step 500; pause next; step 1000; pause never"
        );
        let (world, _server) = start_job("", &script);
        wait::until("the first save is downloaded", || whole_saves(&world) == [500]);
        unpause(&world, "next");
        wait::until("the second is", || whole_saves(&world).contains(&1000));
        wait::until("the log came along", || host_copy(&world).join(log).exists());
    }
}

#[test]
fn frequent_saves_with_rotation_survive_the_loss_of_their_machine() {
    require_ssh!();
    let world = World::new();
    let machines =
        ["0", "1"].map(|name| add_relayed(&world, &format!("m{name}"), "lost_after = 1"));
    let script = r#"[ $# = 0 ] || { cat ckpt/latest/model ckpt/latest/state; exit; }
        echo ${SCHEDHOST_MACHINE#m} >@OUT@/first; mkdir ckpt; n=0
        while n=$((n + 1)); do
            mkdir ckpt/tmp-save; echo $n | tee ckpt/tmp-save/model >ckpt/tmp-save/state
            mv ckpt/tmp-save ckpt/checkpoint-$n
            ln -s "$PWD/ckpt/checkpoint-$n" next; mv -T next ckpt/latest
            rm -rf ckpt/checkpoint-$((n - 2)); sleep 0.3
        done"#;
    add_job(&world, "retries = 1\nresume_args = '--resume'\ncheckpoint_every = 1", script);
    let run = world.start(&["run"]);
    let newest = || whole_saves(&world).into_iter().max();
    let first = wait::for_value("a save is downloaded", newest);
    let later = wait::for_value("a later one is", || newest().filter(|&step| step > first + 1));
    let (_, relay) = &machines[world.read("first").trim().parse::<usize>().unwrap()];
    relay.refuse();
    relay.cut();

    wait::until("the retry has loaded it", || world.ok(&["logs"]).lines().count() == 2);
    let loaded: Vec<u32> = world.ok(&["logs"]).lines().map(|line| line.parse().unwrap()).collect();
    assert!(loaded[0] == loaded[1] && loaded[0] + 1 >= later, "{loaded:?} after {later}");
    relay.restore();
    run.finish().exits(0);
}

#[test]
fn a_file_that_is_replaced_or_rewritten_faster_than_it_downloads_is_copied_whole() {
    require_ssh!();
    for save in [">next; mv next ckpt/last.pt", ">ckpt/last.pt"] {
        let world = World::new();
        let (_server, relay) = add_relayed(&world, "lab", "");
        world.ok(&["machines"]);
        // Every download takes longer than the time between two saves.
        relay.limit_rate(200 << 10);
        let script = format!(
            "mkdir ckpt; n=0; while n=$((n + 1)); do printf '%s%200000s\n' $n $n {save}; sleep 0.5; done"
        );
        add_job(&world, "", &script);
        world.ok(&["run", "--detach"]);
        let copy = wait::for_value("a copy is downloaded", || {
            Some(saved_texts(&world)).filter(|text| !text.is_empty())
        });
        assert!(copy.split_once(' ').is_some_and(|(one, other)| one == other), "{copy}");
    }
}

#[test]
fn a_pause_between_the_files_of_one_save_is_waited_out() {
    require_ssh!();
    let script = "save 1; pause next; echo 2 >ckpt/a; sleep 4; echo 2 >ckpt/b; pause never";
    let (world, _server) = start_job("checkpoint_every = 1", script);
    await_saved(&world, "1 1");
    unpause(&world, "next");
    wait::until("the next is downloaded", || {
        let copy = saved_texts(&world);
        assert_ne!(copy, "2 1");
        copy == "2 2"
    });
}
