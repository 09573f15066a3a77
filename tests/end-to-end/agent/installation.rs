//! Tests how the agent is uploaded and started, and what the user is told when it cannot be.

use std::{
    fs::{self, File},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use itertools::Itertools;
use schedhost_test_support::{require, suite};

use crate::{
    recovery::add_relayed,
    world::{Running, World, checkout, files, is_alive, output, require_ssh},
};

/// Returns the one agent that has been uploaded beneath `folder`, and checks that no draft is left.
#[track_caller]
fn uploaded_agent(folder: &Path) -> PathBuf {
    let is_agent = |file: &PathBuf| file.ends_with("schedhost-agent");
    let agent = files(folder).into_iter().filter(is_agent).exactly_one().unwrap();
    let beside = files(agent.parent().unwrap()).into_iter().sorted().collect_vec();
    assert_eq!(beside, [agent.clone(), agent.with_file_name("used")]);
    agent
}

#[test]
fn the_agent_is_uploaded_once_and_again_if_it_has_been_truncated() {
    require_ssh!();
    let world = World::new();
    let (server, relay) = add_relayed(&world, "lab", "");
    let bytes_of_a_run = || {
        let before = relay.bytes_up();
        world.sh(&[], "true").exits(0);
        world.assert_nothing_left();
        relay.bytes_up() - before
    };
    let first = bytes_of_a_run();
    let agent = uploaded_agent(&server.home());
    let whole = fs::read(&agent).unwrap();
    let size = whole.len() as u64;
    let inode = agent.metadata().unwrap().ino();
    assert!(first > size);

    assert!(bytes_of_a_run() < size / 10);
    assert_eq!(agent.metadata().unwrap().ino(), inode);

    File::options().write(true).open(&agent).unwrap().set_len(size - 1).unwrap();
    bytes_of_a_run();
    assert!(fs::read(uploaded_agent(&server.home())).unwrap() == whole);
}

#[test]
fn machines_that_share_a_home_folder_work_at_once() {
    require_ssh!();
    let world = World::new();
    let keys = "workdir = '@OUT@/home'\ncpus = 1";
    let _servers = ["a", "b"].map(|name| world.add_machine(name, keys));
    world.write("input", "code\n");
    world.write(
        "job.sh",
        "touch @OUT@/$SCHEDHOST_MACHINE\n\
         until [ -e @OUT@/a ] && [ -e @OUT@/b ]; do sleep 0.05; done\n\
         cat input built; echo $1 >result",
    );
    world.configure(
        "[jobs.a]\ncommand = 'sh job.sh {n}'\nsetup = 'echo built >built'\nmatrix.n = [1, 2]",
    );
    let jobs = world.run(&["run", "--json"]).exits(0).jobs();
    for (job, n) in jobs.iter().zip_eq(["1", "2"]) {
        assert_eq!(fs::read_to_string(output(job, "result")).unwrap().trim(), n);
        assert_eq!(world.ok(&["logs", n]), "code\nbuilt\n");
    }
    uploaded_agent(&world.out("home"));
}

#[test]
fn a_noexec_workdir_gives_the_remedy() {
    let world = World::new();
    let can_mount = world.program("unshare").args(["-m", "true"]).output();
    if !can_mount.is_ok_and(|output| output.status.success()) {
        return suite::skip("a noexec disk", "the right to mount");
    }
    world.add_local("workdir = '@OUT@/disk'");
    fs::create_dir(world.out("disk")).unwrap();
    let mut run = world.program("unshare");
    run.args(["-m", "sh", "-c", r#"mount -t tmpfs -o noexec - "$0" && exec "$1" run -- true"#]);
    run.arg(world.out("disk")).arg(env!("CARGO_BIN_EXE_schedhost"));
    Running::start(&mut run).finish().exits(1).says(&["`noexec`", "set `workdir`"]);
}

#[test]
fn an_unknown_platform_gives_the_remedy_and_the_remedy_works() {
    let world = World::new();
    world.write(world.out("bin/uname"), "#!/bin/sh\necho Plan9 mips");
    let bin = world.out("bin");
    let world = world.with_programs(&bin);
    world.add_local("");
    let remedy = ["no agent for Plan9 mips", "build `schedhost-agent`", "`agent` key"];
    world.sh(&[], "true").exits(1).says(&remedy);

    world.configure(&format!("agent = {:?}", env!("CARGO_BIN_EXE_schedhost")));
    assert_eq!(world.sh(&[], "echo works").exits(0).stdout, "works\n");
}

#[test]
fn a_missing_agent_or_one_of_another_version_gives_the_remedy() {
    let world = World::new();
    world.add_local("agent = '@OUT@/agent'");
    let remedy = ["out/agent does not run", "correct the machine's `agent` key"];
    world.sh(&[], "true").exits(1).says(&remedy);

    world.write(world.out("agent"), "#!/bin/sh\necho schedhost-agent 00000000");
    world.sh(&[], "true").exits(1).says(&["another version of schedhost", "build it again"]);
}

#[test]
fn the_arm_agent_runs_and_stops_jobs() {
    require!("the Arm agent", "qemu-aarch64-static");
    let world = World::new();
    fs::copy(checkout().join("host/fleet/agents/linux-aarch64"), world.out("arm")).unwrap();
    fs::set_permissions(world.out("arm"), fs::Permissions::from_mode(0o755)).unwrap();
    // With `-0`, the agent starts its supervisors through this script too.
    let wrapper = "#!/bin/sh\necho $2 >>@OUT@/modes\n\
        exec qemu-aarch64-static -0 \"$0\" @OUT@/arm \"$@\"";
    world.write(world.out("agent"), wrapper);
    world.add_local("agent = '@OUT@/agent'");
    world.write("input", "code\n");
    world.write(world.out("set/text"), "data\n");
    world.configure(
        "[jobs.a]\ncommand = 'cat input set/text built | tee result; echo warning >&2; exit 3'\n\
         setup = 'echo built >built'\ndata.set = { path = '@OUT@/set' }",
    );
    let job = world.run(&["run", "--json"]).exits(3).job();
    let logs = world.run(&["logs"]);
    assert_eq!([logs.stdout, logs.stderr], ["code\ndata\nbuilt\n", "warning\n"]);
    assert_eq!(fs::read_to_string(output(&job, "result")).unwrap(), "code\ndata\nbuilt\n");
    assert!(world.read("modes").contains("supervise"));

    let line = "trap 'echo saved; exit' TERM; env -i setsid sleep 600 & echo $! >@OUT@/pid; wait";
    let id = world.detach(&[], line);
    world.await_file("pid");
    world.ok(&["kill", &id]);
    assert_eq!(world.ok(&["logs", &id]), "saved\n");
    assert!(!is_alive(&world.read("pid")));
    world.assert_nothing_left();
}
