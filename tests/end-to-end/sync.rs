//! Tests which files are uploaded to a machine, and which stay there afterwards.

use std::{
    ffi::OsStr,
    fs,
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, PermissionsExt, symlink},
    },
    process::Command,
};

use schedhost_test_support::{suite, wait};

use crate::{
    recovery::add_relayed,
    world::{GATE, World, assert_contains, files, has_root, output, require_ssh},
};

pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

#[test]
fn a_tree_goes_there_and_back_intact() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "");
    let tree = world.project().join("tree");
    let long = format!("{}\nline", "long ".repeat(30));
    let odd_names: [&[u8]; 7] = [
        b"a b",
        b"new\nline",
        b"-rf",
        b"'\"$(x)*",
        b"\xff\xfe",
        "日本".as_bytes(),
        long.as_bytes(),
    ];
    world.write("tree/run.sh", "#!/bin/sh\necho ran");
    fs::set_permissions(tree.join("run.sh"), fs::Permissions::from_mode(0o4711)).unwrap();
    for name in odd_names {
        fs::write(tree.join(OsStr::from_bytes(name)), name).unwrap();
    }
    fs::write(tree.join("big"), noise(30 << 20)).unwrap();
    fs::create_dir(tree.join("empty")).unwrap();
    symlink("run.sh", tree.join("link")).unwrap();

    let job = world
        .sh(&["--output", "copy", "--json"], "tree/link && test ! -u tree/run.sh && mv tree copy")
        .exits(0)
        .job();
    let mut diff = Command::new("diff");
    assert!(
        diff.args(["-r", "--no-dereference"])
            .arg(&tree)
            .arg(output(&job, "copy"))
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(
        fs::metadata(output(&job, "copy/run.sh")).unwrap().permissions().mode() & 0o7100,
        0o100
    );
}

#[test]
fn only_changes_are_sent_and_a_file_may_change_its_type() {
    require_ssh!();
    let world = World::new();
    let (_server, relay) = add_relayed(&world, "lab", "");
    fs::write(world.project().join("big"), noise(8 << 20)).unwrap();
    world.write("gone", "");
    world.write("edited", "old");
    symlink(world.out(""), world.project().join("data")).unwrap();
    world.sh(&[], "test -L data").exits(0).says(&["warning", "data", "outside"]);

    let before = relay.bytes_up();
    fs::remove_file(world.project().join("gone")).unwrap();
    fs::remove_file(world.project().join("data")).unwrap();
    world.write("data/file", " and more");
    world.write("edited", "new");
    assert_eq!(
        world
            .sh(&[], "test ! -e gone -a ! -L data -a -s big && cat edited data/file")
            .exits(0)
            .stdout,
        "new and more"
    );
    assert!(relay.bytes_up() - before < 1 << 20);
    assert!(!world.out("file").exists(), "nothing was written through the old link");
}

#[test]
fn ignore_rules_match_git_and_a_dry_run_names_them() {
    require_ssh!();
    let world = World::new();
    let (_server, relay) = add_relayed(&world, "lab", "");
    world.write(".gitignore", "/data\n*.log\n");
    world.write(".schedhostignore", "!keep.log\nnotes/\n");
    for file in ["data/x", "src/data/loader.py", "run.log", "keep.log", "notes/n", ".git/config"] {
        world.write(file, "");
    }
    let dry_run = world.ok(&[
        "run",
        "--dry-run",
        "--nodes",
        "2",
        "--launcher",
        "torchrun",
        "--",
        "python",
        "t.py",
        "a b",
    ]);
    assert_contains(
        &dry_run,
        &["  src/data/loader.py", "  data (.gitignore:1: /data)", "  notes (.schedhostignore:2"],
    );
    assert_contains(&dry_run, &["rank 1 on lab: python -m torch.distributed.run", "-- t.py 'a b'"]);
    assert_eq!((relay.connections(), world.jobs().len()), (0, 0));

    let sent = world.sh(&[], "find . -type f | LC_ALL=C sort").exits(0).stdout;
    assert_eq!(
        sent,
        "./.gitignore\n./.schedhostignore\n./keep.log\n./schedhost.toml\n./src/data/loader.py\n"
    );
}

#[test]
fn a_file_that_git_tracks_is_sent_although_an_ignore_file_matches_it() {
    schedhost_test_support::require!("git's index", "git");
    let world = World::new();
    world.write(".gitignore", "data/\n*.yaml\n");
    world.write(".schedhostignore", "unwanted.yaml\n");
    let tracked = ["src/data/deep/loader.py", "override.yaml", "unwanted.yaml"];
    for file in tracked.into_iter().chain(["src/data/dump", "src/data/deep/dump", "local.yaml"]) {
        world.write(file, "");
    }
    assert!(world.program("git").args(["init", "-q"]).status().unwrap().success());
    assert!(world.program("git").args(["add", "-f"]).args(tracked).status().unwrap().success());
    let sent = world.sh(&[], "find * -type f | LC_ALL=C sort").exits(0).stdout;
    assert_eq!(sent, "override.yaml\nsrc/data/deep/loader.py\n");
}

#[test]
fn editing_the_project_changes_no_job_that_is_submitted() {
    let world = World::new();
    world.add_local("cpus = 2");
    let mut ids = Vec::new();
    for version in ["one", "two", "three"] {
        world.write("version", version);
        ids.push(world.detach(&[], &format!("{GATE}; cat version; echo scribble >version")));
    }
    world.write("version", "four");
    world.open_gate();
    world.ok(&["wait", "1", "2", "3"]);
    assert_eq!(
        ids.iter().map(|id| world.ok(&["logs", id])).collect::<Vec<_>>(),
        ["one", "two", "three"]
    );
}

#[test]
fn what_stays_on_a_machine_is_bounded_and_only_ours_is_cleaned() {
    require_ssh!();
    let world = World::new();
    let server = world.add_machine("lab", "keep = 2");
    let workdir = server.home().join(".schedhost");
    world.write(server.home().join("shared/precious"), "");
    for stale in ["cache/gone/env-0/used", "theirs/old/used"] {
        world.write(workdir.join(stale), "");
        fs::File::open(workdir.join(stale)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    world.configure(
        "[jobs.a]\ncommand = 'mkdir locked; touch locked/litter{n}; chmod 500 locked'\noutputs = []\nmax_parallel = 1\n\
         matrix = { n = [1, 2, 3, 4, 5] }\ndata = { d = { on_machine = '~/shared' } }",
    );
    let _serve = world.serve();
    world.ok(&["run"]);

    let litter =
        || files(&workdir).iter().filter(|path| path.to_string_lossy().contains("litter")).count();
    wait::until("two folders are left", || litter() == 2);
    assert!(!workdir.join("cache/gone/env-0").exists());
    assert!(
        workdir.join("theirs/old/used").exists() && server.home().join("shared/precious").exists()
    );
}

#[test]
fn a_full_disk_is_named_and_jobs_can_still_be_killed() {
    require_ssh!();
    let world = World::new();
    if !has_root("a full disk") {
        return;
    }
    struct Mount(std::path::PathBuf);
    impl Drop for Mount {
        fn drop(&mut self) {
            Command::new("umount").arg("-l").arg(&self.0).status().ok();
        }
    }
    let disk = Mount(world.out("disk"));
    fs::create_dir(&disk.0).unwrap();
    if !Command::new("mount")
        .args(["-t", "tmpfs", "-o", "size=4m", "tmpfs"])
        .arg(&disk.0)
        .status()
        .unwrap()
        .success()
    {
        return suite::skip("a full disk", "the right to mount");
    }
    let _server = world.add_machine("lab", "workdir = '@OUT@/disk'\ncpus = 4");
    world.detach(&[], "touch @OUT@/begun; sleep 600");
    world.await_file("begun");
    world.detach(&[], &format!("cat /dev/zero >fill; touch @OUT@/full; {GATE}; exit 28"));
    world.await_file("full");

    fs::write(world.project().join("more"), noise(1 << 20)).unwrap();
    world.sh(&[], "true").exits(1).says(&["on lab", "disk is full", "/disk"]);
    assert_eq!(world.run(&["kill", "1", "--json"]).exits(0).job()["state"], "cancelled");
    world.open_gate();
    world.run(&["wait", "2"]).exits(28);
}

#[test]
fn a_copy_of_a_project_and_its_state_runs_jobs_of_its_own() {
    let world = World::new();
    world.sh(&[], "true").exits(0);
    assert!(
        Command::new("cp")
            .arg("-R")
            .arg(world.project())
            .arg(world.out("copy"))
            .status()
            .unwrap()
            .success()
    );
    let original = world.detach(&[], &format!("touch @OUT@/begun; {GATE}"));
    world.await_file("begun");
    assert_eq!(world.ok(&["-C", "@OUT@/copy", "run", "--", "echo", "mine"]), "mine\n");
    assert_eq!(world.job(&original)["state"], "running");
}

#[test]
fn a_home_folder_is_sent_without_its_dotfiles() {
    let world = World::new();
    for file in [".ssh/id_ed25519", "train.py"] {
        world.write(world.home().join(file), "");
    }
    assert_eq!(
        world.ok(&["-C", world.home().to_str().unwrap(), "run", "--", "ls", "-A"]),
        "train.py\n"
    );
}

#[test]
fn a_second_run_of_an_unchanged_project_sends_not_even_its_names() {
    require_ssh!();
    let world = World::new();
    let (_server, relay) = add_relayed(&world, "lab", "");
    for number in 0..1000 {
        world.write(format!("{number:0200}"), "");
    }
    world.sh(&[], "true").exits(0);

    let before = relay.bytes_up();
    assert_eq!(world.sh(&[], "ls | wc -l").exits(0).stdout.trim(), "1001");
    // Nearly all of these bytes are the library that each new shell is sent.
    let sent = relay.bytes_up() - before;
    assert!(sent < 128 << 10, "{sent} bytes");
}

#[test]
fn a_project_of_many_files_is_copied_ahead_and_no_job_gets_a_stale_or_used_copy() {
    let world = World::new();
    for number in 0..500 {
        world.write(number.to_string(), "");
    }
    let await_prepared_copy = |version: &str| {
        wait::for_value("a copy is made ahead", || {
            let is_prepared =
                |path: &&std::path::PathBuf| path.to_string_lossy().contains("/spare-");
            let all = files(&world.home().join(".schedhost"));
            let file = all.iter().filter(is_prepared).find(|path| path.ends_with("version"))?;
            let inode = fs::metadata(file).ok()?.ino();
            (fs::read_to_string(file).ok()? == version).then_some(inode)
        })
    };
    let run = || world.sh(&[], "cat version; stat -c ' %i' version; echo >version").exits(0).stdout;
    let _serve = world.serve();
    for version in ["one", "two"] {
        world.write("version", version);
        assert!(run().starts_with(version));
        for _ in 0..2 {
            let inode = await_prepared_copy(version);
            assert_eq!(run(), format!("{version} {inode}\n"));
        }
        await_prepared_copy(version);
    }
}
