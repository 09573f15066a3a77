//! Tests what other Unix users can read, on machines and on the host.

use std::{
    fs::{self, Permissions},
    os::unix::{
        fs::{MetadataExt, PermissionsExt, chown},
        process::CommandExt,
    },
    path::Path,
};

use crate::{
    containers::require_docker,
    world::{Outcome, Running, World, has_root},
};

const NOBODY: u32 = 65534;
const JOB: &str = "[jobs.train]\ncommand = 'cat data/x fetched/y; umask'\nenv = { NOTE = 'private' }\n\
                   data.data = { path = '@OUT@/set' }\n\
                   data.fetched = { fetch = 'echo fetched | tee fetched/y' }";

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o7777
}

/// Returns a world that other users can enter, with a copy of the binary that they can run.
fn open_world() -> World {
    let world = World::new();
    set_mode(world.project().parent().unwrap(), 0o755);
    let binary = env!("CARGO_BIN_EXE_schedhost");
    let copy = world.out("schedhost");
    if fs::hard_link(binary, &copy).is_err() {
        fs::copy(binary, &copy).unwrap();
    }
    world.write(world.out("set/x"), "uploaded\n");
    world
}

fn as_user(world: &World, uid: u32, line: &str) -> Outcome {
    let home = world.out(&format!("home-{uid}"));
    fs::create_dir_all(&home).unwrap();
    chown(&home, Some(uid), Some(uid)).unwrap();
    let mut command = world.program("sh");
    command.args(["-c", line]).uid(uid).gid(uid).env("HOME", home).env_remove("XDG_CACHE_HOME");
    command.env("PATH", format!("{}:/usr/bin:/bin", world.out("").display()));
    Running::start(&mut command).finish()
}

#[track_caller]
fn assert_private(world: &World, folder: &Path) {
    let search = format!("find {} -type f -readable ! -name theirs", folder.display());
    assert_eq!(as_user(world, NOBODY, &search).stdout, "");
}

#[test]
fn other_users_read_nothing_on_a_machine_even_in_folders_that_were_open() {
    if !has_root("other users") {
        return;
    }
    let world = open_world();
    let workdir = world.out("shared");
    world.write(workdir.join("cache/models/theirs"), "");
    set_mode(&workdir, 0o2775);
    world.add_local("workdir = '@OUT@/shared'");
    world.configure(JOB);
    let run = || as_user(&world, 0, "umask 002; schedhost run").exits(0).stdout;
    assert_eq!(run(), "uploaded\nfetched\n0002\n");
    assert_private(&world, &workdir);

    // Release 0.1.0 left these folders open, and a container may have had another host name then.
    world.write(workdir.join("cache/former-name/kit-0/used"), "");
    as_user(&world, 0, &format!("cd {}; chmod 755 work cache cache/* trash", workdir.display()));
    run();
    assert_private(&world, &workdir);
    assert_eq!(mode(&workdir.join("trash")) & 0o77, 0);
    assert_eq!((mode(&workdir), mode(&workdir.join("cache/models")) & 0o777), (0o2775, 0o755));
}

#[test]
fn two_users_share_one_workdir_and_read_nothing_of_each_other() {
    if !has_root("other users") {
        return;
    }
    let world = open_world();
    let workdir = world.out("shared");
    fs::create_dir(&workdir).unwrap();
    set_mode(&workdir, 0o1777);
    world.add_local("workdir = '@OUT@/shared'");
    world.configure(JOB);
    for uid in [4321, 4322, 4321, 4322] {
        let run = as_user(&world, uid, "umask 022; SCHEDHOST_STATE_DIR=~/state schedhost run");
        assert_eq!(run.exits(0).stdout, "uploaded\nfetched\n0022\n");
    }
    for uid in [4321, 4322] {
        let search = format!("find {} -type f -readable ! -uid {uid}", workdir.display());
        assert_eq!(as_user(&world, uid, &search).stdout, "");
    }
    assert_eq!(mode(&workdir), 0o1777);
}

#[test]
fn a_container_that_runs_as_another_user_still_reads_its_files() {
    let world = require_docker!();
    world.write(world.out("set/x"), "uploaded\n");
    let launcher = world.launcher(", user = '4321'");
    world.configure(&format!(
        "[jobs.train]\ncommand = 'cat data/x; ls $SCHEDHOST_PYTHONPATH'\nlauncher = {launcher}\n\
         data.data = {{ path = '@OUT@/set' }}"
    ));
    assert_eq!(world.ok(&["run"]), "uploaded\nschedhost\n");
    world.assert_empty();
}

#[test]
fn a_state_folder_that_somebody_else_made_is_closed_and_says_so() {
    if !has_root("other users") {
        return;
    }
    let world = open_world();
    let state = world.project().join(".schedhost");
    fs::create_dir(&state).unwrap();
    world.detach(&[], "echo private");
    world.ok(&["wait"]);
    assert_private(&world, &state);
    assert_private(&world, &world.home());
    for command in ["ps", "logs", "kill 1", "stop", "run -- true"] {
        let outcome = as_user(&world, NOBODY, &format!("schedhost {command}")).exits(2);
        outcome.says(&["cannot read the state folder", "another user (uid 0)"]);
    }

    // This state folder also holds other files, so its own mode must not change.
    let scratch = world.out("scratch");
    world.write(scratch.join("theirs"), "");
    let world = world.with_variable("SCHEDHOST_STATE_DIR", scratch.to_str().unwrap());
    let before = mode(&scratch);
    world.detach(&[], "echo private");
    world.ok(&["wait"]);
    world.ok(&["stop"]);
    let search = format!("find {} -type f -readable -size +0", scratch.display());
    assert_eq!(as_user(&world, NOBODY, &search).stdout, "");
    assert_eq!(mode(&scratch), before);
}
