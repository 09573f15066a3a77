//! A full disk, on the host and on a machine, and a damaged database.

use std::{
    env,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    process::Command,
};

use schedhost_test_support::{suite, wait};

use crate::world::{GATE, World, assert_contains, each, files, output, require_ssh};

const INSIDE: &str = "SCHEDHOST_TEST_OWN_MOUNTS";

/// A file system of 64 MiB.
struct Disk(PathBuf);

impl Disk {
    /// Outside a mount namespace of its own, it runs `test` again within one, and gives none.
    fn for_test(test: &str, world: &World) -> Option<Self> {
        let folder = world.out("disk");
        if env::var_os(INSIDE).is_some() {
            fs::create_dir(&folder).unwrap();
            let mut mount = Command::new("mount");
            assert!(
                mount.args(["-ttmpfs", "-osize=64m", "-"]).arg(&folder).status().unwrap().success()
            );
            return Some(Self(folder));
        }
        if !Command::new("unshare")
            .args(["-m", "true"])
            .output()
            .is_ok_and(|it| it.status.success())
        {
            suite::skip("a full disk", "the right to mount");
            return None;
        }
        let mut again = Command::new("unshare");
        again
            .arg("-m")
            .arg(env::current_exe().unwrap())
            .args(["--exact", &format!("limits::disks::{test}")]);
        let said = String::from_utf8(again.env(INSIDE, "1").output().unwrap().stdout).unwrap();
        assert!(said.contains("1 passed"), "{said}");
        None
    }

    /// Takes all that is free but `spared` bytes.
    fn fill(&self, spared: u64) {
        let path = self.0.join("filler");
        let mut filler = File::options().create(true).append(true).open(path).unwrap();
        let full = io::copy(&mut io::repeat(0).take(1 << 30), &mut filler).unwrap_err();
        assert_eq!(full.kind(), io::ErrorKind::StorageFull);
        filler.set_len(filler.metadata().unwrap().len() - spared).unwrap();
    }

    fn make_room(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        Command::new("umount").arg("-l").arg(&self.0).status().ok();
    }
}

fn with_state_on_disk() -> World {
    let world = World::new();
    let state = world.out("disk/state");
    world.add_local("cpus = 2");
    world.with_variable("SCHEDHOST_STATE_DIR", state.to_str().unwrap())
}

#[test]
fn what_the_host_has_no_room_for_waits_on_the_machine() {
    let world = with_state_on_disk();
    let Some(disk) = Disk::for_test("what_the_host_has_no_room_for_waits_on_the_machine", &world)
    else {
        return;
    };
    let big = "head -c 9000000 /dev/zero";
    world.detach(&["--output", "out"], &format!("{GATE}; mkdir out; {big} >out/big"));
    world.detach(&[], &format!("{GATE}; {big}"));
    world.detach(&["--cpus", "0", "--checkpoint", "big"], &format!("{GATE}; {big} >big"));
    disk.fill(6 << 20);
    world.open_gate();
    world.await_shown("1", "the host's disk is full");
    world.await_shown("2", "make room there");
    world.await_shown("3", "make room there");
    assert!(files(&disk.0.join("state/jobs/1")).is_empty());

    disk.make_room();
    let jobs = world.run(&["wait", "1", "2", "3", "--json"]).exits(0).jobs();
    assert_eq!(output(&jobs[0], "out/big").metadata().unwrap().len(), 9_000_000);
    assert_eq!(disk.0.join("state/jobs/3/checkpoints/0/big").metadata().unwrap().len(), 9_000_000);
    assert_eq!(world.run(&["logs", "2"]).bytes.len(), 9_000_000);

    // A job that waits for room can be cancelled, and what it left stays on its machine.
    disk.fill(6 << 20);
    let id = world.detach(&["--output", "big"], &format!("{big} >big"));
    world.await_shown(&id, "the host's disk is full");
    let job = world.run(&["kill", &id, "--json"]).exits(0).job();
    assert!(Path::new(job["members"][0]["folder"].as_str().unwrap()).join("big").exists());
}

#[test]
fn a_scheduler_outlasts_a_full_disk_and_loses_no_job() {
    let world = with_state_on_disk();
    let Some(disk) = Disk::for_test("a_scheduler_outlasts_a_full_disk_and_loses_no_job", &world)
    else {
        return;
    };
    let serve = world.serve();
    let line = format!("echo $SCHEDHOST_JOB_ID >>@OUT@/started; {GATE}");
    let ids = [(); 4].map(|()| world.detach(&[], &line));
    wait::until("two jobs run", || world.read("started").lines().count() == 2);

    // What was set aside is enough to look and to cancel.
    disk.fill(0);
    assert_eq!(world.run(&["kill", &ids[3], "--json"]).exits(0).job()["state"], "cancelled");
    assert_eq!(world.jobs().len(), 4);

    // With that gone too, it can only say so.
    disk.fill(0);
    world.write("new", "a file that has to be stored");
    world.sh(&["--detach"], "true").exits(2).says(&["disk is full", "make room"]);
    world.open_gate();
    serve.await_stderr("is full; make room there");
    world.run(&["ps"]).exits(2).says(&["is full; make room there"]);

    disk.make_room();
    wait::until("the queue moves on by itself", || world.read("started").lines().count() == 3);
    world.run(&["wait", "1", "2", "3"]).exits(0);
    let states = each(&world.jobs(), "state");
    assert_eq!(states, serde_json::json!(["succeeded", "succeeded", "succeeded", "cancelled"]));
    assert_eq!(world.read("started").lines().count(), 3);
}

#[test]
fn a_checkpoint_that_a_machine_had_no_room_for_is_not_taken_for_whole() {
    require_ssh!();
    let world = World::new();
    let name = "a_checkpoint_that_a_machine_had_no_room_for_is_not_taken_for_whole";
    let Some(disk) = Disk::for_test(name, &world) else { return };
    let _server = world.add_machine("lab", "workdir = '@OUT@/disk'");
    world.configure(&format!(
        "[jobs.a]\ncheckpoint = 'ckpt'\ncheckpoint_every = '100ms'\ncommand = '''\n\
         [ -e ckpt ] || echo whole >ckpt; head -n 1 ckpt; {GATE}; head -c 9000000 /dev/zero >ckpt'''"
    ));
    world.ok(&["run", "--detach"]);
    let home = world.project().join(".schedhost/jobs/1/checkpoints/0/ckpt");
    wait::until("a checkpoint is home", || home.exists());
    disk.fill(1 << 20);
    world.open_gate();
    world.run(&["wait"]).exits(1);
    assert_eq!(fs::read_to_string(&home).unwrap(), "whole\n");

    disk.fill(0);
    world.run(&["resume", "1"]).exits(1).says(&["on lab", "the machine's disk is full; make room"]);
    disk.make_room();
    assert_contains(&world.ok(&["resume", "1"]), &["whole\n"]);
}

#[test]
fn each_kind_of_damage_is_reported_and_kept() {
    type Harm = fn(&mut Vec<u8>);
    let harms: [(&str, Harm); 5] = [
        ("db", Vec::clear),
        ("db", |log| log.truncate(last_record(log))),
        ("db", |log| {
            let at = last_record(log);
            log[at] ^= 1;
        }),
        ("conf", |conf| conf.fill(0x5a)),
        ("snap.", |snapshot| snapshot.fill(0x5a)),
    ];
    let world = World::new();
    let (state, database) =
        (world.project().join(".schedhost"), world.project().join(".schedhost/db"));
    for (number, (name, harm)) in (1..).zip(harms) {
        // Nothing of an earlier database's jobs passes for a new job's.
        for _ in 0..2 {
            assert_eq!(
                world.sh(&[], &format!("echo {number}")).exits(0).stdout,
                format!("{number}\n")
            );
        }
        assert_eq!(world.jobs()[1]["id"], 2 * number);
        let is_meant =
            |file: &PathBuf| file.file_name().unwrap().to_str().unwrap().starts_with(name);
        let file = files(&database).into_iter().find(is_meant).unwrap();
        let mut bytes = fs::read(&file).unwrap();
        harm(&mut bytes);
        fs::write(&file, &bytes).unwrap();

        world.run(&["ps", "--all"]).exits(2).says(&["damaged", "down --all", "moving it aside"]);
        world.sh(&["--detach"], "true").exits(2).says(&["damaged"]);
        let kept = if number == 1 { "db.damaged".into() } else { format!("db.damaged-{number}") };
        assert!(fs::read(state.join(kept).join(file.file_name().unwrap())).unwrap() == bytes);
        fs::remove_dir_all(&database).unwrap();
        world
            .run(&["ps", "--all"])
            .exits(0)
            .says(&["is new", &format!("up to job {}", 2 * number)]);
    }
}

fn last_record(log: &[u8]) -> usize {
    log.windows(6).rposition(|bytes| bytes == br#"{"id":"#).unwrap()
}
