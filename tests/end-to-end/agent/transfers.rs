//! Tests that transfers send no more than they must, and hold up nothing else.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
};

use schedhost_test_support::{relay::Relay, wait};

use crate::{
    recovery::add_relayed,
    sync::noise,
    world::{GATE, World, files, output, require_ssh},
};

const SIZE: u64 = 16 << 20;
/// At this rate a transfer lasts a second, which leaves a test the time to interrupt it.
const RATE: u32 = 16 << 20;
/// A run that uploads no large file stays below this many bytes.
const FEW_BYTES: u64 = 200 << 10;

fn bytes_up_during(relay: &Relay, work: impl FnOnce()) -> u64 {
    let before = relay.bytes_up();
    work();
    relay.bytes_up() - before
}

#[test]
fn only_the_changed_files_of_a_data_set_are_sent() {
    require_ssh!();
    let world = World::new();
    let (_server, relay) = add_relayed(&world, "lab", "");
    for name in ["edited", "deleted", "old/deleted", "kept/small"] {
        world.write(world.out("set").join(name), "one");
    }
    fs::write(world.out("set/kept/large"), noise(2 << 20)).unwrap();
    world.configure(
        "[jobs.a]\ncommand = 'diff -r set/ @OUT@/set && echo spoilt >set/kept/small'\n\
         data.set = { path = '@OUT@/set' }",
    );
    world.ok(&["run"]);

    world.write(world.out("set/edited"), "two");
    world.write(world.out("set/new/added"), "three");
    fs::remove_file(world.out("set/deleted")).unwrap();
    fs::remove_dir_all(world.out("set/old")).unwrap();
    let sent = bytes_up_during(&relay, || _ = world.ok(&["run"]));
    assert!(sent < FEW_BYTES, "{sent} bytes");
}

#[test]
fn a_shared_file_that_a_job_modified_is_sent_again_with_the_changed_ones() {
    require_ssh!();
    let world = World::new();
    let (_server, relay) = add_relayed(&world, "lab", "");
    world.write(world.out("set/modified"), "original\n");
    world.write(world.out("set/edited"), "one\n");
    // Jobs share the files of a data set only if it is this large.
    File::create(world.out("set/large")).unwrap().set_len(257 << 20).unwrap();
    world.write("job.sh", "cat set/modified set/edited; wc -c <set/large; eval \"$ALSO\"");
    world.configure("[jobs.a]\ncommand = 'sh job.sh'\ndata.set = { path = '@OUT@/set' }");
    let modify = "ALSO=chmod u+w set/modified; echo replaced >set/modified";
    world.run(&["run", "--env", modify]).exits(1).says(&["set/modified was changed"]);

    world.write(world.out("set/edited"), "two\n");
    let expected = format!("original\ntwo\n{}\n", 257 << 20);
    let sent = bytes_up_during(&relay, || assert_eq!(world.ok(&["run"]), expected));
    assert!(sent < FEW_BYTES, "{sent} bytes");
}

/// Interrupts the upload of the file `source` twice, in different ways. The job has it as `big`.
fn assert_upload_goes_on(source: &str, keys: &str) {
    let world = World::new();
    let (_server, relay) = add_relayed(&world, "lab", "");
    world.sh(&[], "true").exits(0);
    let source = world.project().join(source);
    fs::write(&source, noise(SIZE as usize)).unwrap();
    world.configure(&format!("[jobs.a]\ncommand = ['cmp', 'big', {source:?}]\n{keys}"));
    relay.limit_rate(RATE);

    let sent = bytes_up_during(&relay, || {
        let before = relay.bytes_up();
        let run = world.start(&["run"]);
        wait::until("half has been sent", || relay.bytes_up() - before > SIZE / 2);
        relay.cut();
        wait::until("most has been sent", || relay.bytes_up() - before > SIZE * 4 / 5);
        run.kill();
        world.ok(&["wait", "a"]);
    });
    // Starting afresh after the cut would waste half, and after the kill even more.
    assert!(sent < SIZE * 7 / 5, "{sent} bytes were sent for {SIZE}");
}

#[test]
fn a_project_upload_goes_on_after_a_cut_connection_and_a_killed_scheduler() {
    require_ssh!();
    assert_upload_goes_on("big", "");
}

#[test]
fn a_data_upload_goes_on_after_a_cut_connection_and_a_killed_scheduler() {
    require_ssh!();
    assert_upload_goes_on("../out/big", "data.big = { path = '@OUT@/big' }");
}

#[test]
fn a_download_of_outputs_goes_on_after_a_cut_connection() {
    require_ssh!();
    let world = World::new();
    let (_server, relay) = add_relayed(&world, "lab", "");
    let bytes = noise(SIZE as usize);
    fs::write(world.out("big"), &bytes).unwrap();
    relay.limit_rate(RATE);
    let run = world.start(&["run", "--json", "--", "cp @OUT@/big big; echo small >small"]);
    wait::until("most has arrived", || relay.bytes_down() > SIZE * 2 / 3);
    relay.cut();

    let job = run.finish().exits(0).job();
    assert!(fs::read(output(&job, "big")).unwrap() == bytes);
    assert_eq!(fs::read_to_string(output(&job, "small")).unwrap(), "small\n");
    assert!(relay.bytes_down() < SIZE * 7 / 5, "{} bytes arrived", relay.bytes_down());
}

/// Kills the scheduler late in a download of outputs, and calls `meanwhile` with the file that holds
/// what has arrived. Returns the bytes that came down in all.
fn download_across_restart(meanwhile: impl FnOnce(&Path)) -> u64 {
    let world = World::new();
    let (_server, relay) = add_relayed(&world, "lab", "");
    let bytes = noise(SIZE as usize);
    fs::write(world.out("big"), &bytes).unwrap();
    relay.limit_rate(RATE / 2);
    let run = world.start(&["run", "--", "cp @OUT@/big big; echo small >a; echo small >z"]);
    let job_folder = world.project().join(".schedhost/jobs/1");
    let spool = job_folder.join("incoming-0.tar");
    wait::until("most has arrived", || spool.metadata().is_ok_and(|it| it.len() > SIZE * 2 / 3));
    run.kill();
    meanwhile(&spool);

    world.ok(&["wait", "1"]);
    let job = world.job("1");
    assert!(fs::read(output(&job, "big")).unwrap() == bytes);
    assert_eq!(files(&job_folder.join("outputs")).len(), 3);
    assert!(!spool.exists());
    relay.bytes_down()
}

#[test]
fn a_download_of_outputs_goes_on_after_a_killed_scheduler() {
    require_ssh!();
    let received = download_across_restart(|_| {});
    assert!(received < SIZE * 7 / 5, "{received} bytes arrived");
}

#[test]
fn a_download_of_outputs_starts_again_if_a_power_cut_has_damaged_what_had_arrived() {
    require_ssh!();
    let received = download_across_restart(|spool| {
        File::options().write(true).open(spool).unwrap().write_all(&[0; 4096]).unwrap();
    });
    assert!(received > SIZE * 8 / 5, "{received} bytes arrived");
}

#[test]
fn a_log_line_and_a_kill_overtake_large_transfers_on_a_slow_link() {
    require_ssh!();
    let world = World::new();
    let (_server, relay) = add_relayed(&world, "lab", "cpus = 3");
    fs::write(world.out("big"), noise(SIZE as usize)).unwrap();
    let _serve = world.serve();
    world.detach(&[], &format!("touch @OUT@/begun; {GATE}; echo line; exec sleep 600"));
    world.await_file("begun");

    relay.limit_rate(200 << 10);
    let counts = || [relay.bytes_up(), relay.bytes_down()];
    let moved_since = |[up, down]: [u64; 2]| [relay.bytes_up() - up, relay.bytes_down() - down];
    let before = counts();
    world.detach(&[], "cp @OUT@/big big");
    world.configure("[jobs.upload]\ncommand = 'true'\ndata.big = { path = '@OUT@/big' }");
    world.ok(&["run", "--detach"]);
    wait::until("both transfers are under way", || {
        moved_since(before).iter().all(|&bytes| bytes > 200 << 10)
    });

    // Without flow control, each message would wait behind the 2 MiB that SSH lets through.
    let assert_little_moved_since = |before| {
        let moved = moved_since(before);
        assert!(moved.iter().all(|&bytes| bytes < 1 << 20), "it waited for {moved:?} bytes");
    };
    let before = counts();
    world.open_gate();
    wait::until("the line arrives", || world.run(&["logs", "1"]).stdout == "line\n");
    assert_little_moved_since(before);
    let before = counts();
    assert_eq!(world.run(&["kill", "1", "--json"]).exits(0).job()["state"], "cancelled");
    assert_little_moved_since(before);
}

#[test]
fn a_sparse_file_that_setup_made_keeps_its_holes_in_each_copy() {
    let world = World::new();
    world.configure(
        "[jobs.a]\nsetup = 'printf start >db; truncate -s 1G db; printf end >>db; truncate -s 2G db'\n\
         command = 'stat -c %s db; du -m db; head -c 5 db; tail -c +1073741825 db | head -c 3'",
    );
    assert_eq!(world.ok(&["run"]), "2147483648\n1\tdb\nstartend");
}
