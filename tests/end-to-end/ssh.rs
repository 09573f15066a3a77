//! Tests whole jobs on SSH machines as people set them up. `host/ssh` tests the ways of logging in.

use std::os::unix::fs::symlink;

use schedhost_test_support::{require, sshd, suite, wait};
use serde_json::json;

use crate::{
    recovery::add_relayed,
    world::{Running, World, each, output, require_ssh},
};

/// Runs and checks a job that uses uploads, a process, both logs, an exit code and a download.
#[track_caller]
fn assert_works(world: &World) {
    world.write("input", "it's $here");
    let run =
        world.sh(&["--json", "--output", "copy"], "cp input copy; cat input; exit 3").exits(3);
    assert_eq!(std::fs::read_to_string(output(&run.job(), "copy")).unwrap(), "it's $here");
    assert_eq!(world.run(&["logs"]).stdout, "it's $here");
}

#[test]
fn an_alias_behind_a_jump_host_works_as_it_does_for_ssh() {
    require_ssh!();
    let world = World::new();
    let gate = world.server(&[]);
    let lab = world.server(&[]);
    world.write(
        world.home().join(".ssh/config"),
        &format!("{}{} ProxyJump gate\n", gate.host_block("gate"), lab.host_block("lab")),
    );
    world.configure("[machines.far]\nssh = 'lab'");

    assert_works(&world);
    assert_eq!(world.ok(&["ssh", "far", "--", "echo", "a  b", "$HOME"]), "a  b $HOME\n");
    crate::jobs::assert_forwards(&world);
    gate.stop();
    world.sh(&[], "true").exits(1).says(&["gate"]);
}

#[test]
fn any_login_shell_and_server_settings_will_do() {
    require_ssh!();
    require!("other login shells", "tcsh", "fish", "zsh");
    for shell in ["tcsh", "fish", "zsh"] {
        let world = World::new();
        let forced = format!(
            "ForceCommand echo Welcome; echo noise >&2; exec {shell} -c \"$SSH_ORIGINAL_COMMAND\""
        );
        let server =
            world.server(&[&forced, "MaxSessions 1", "AllowTcpForwarding no", "PermitTTY no"]);
        world.add_machine_at("lab", &server, server.port(), "workdir = \"~/it's a $folder\"");
        assert_works(&world);
    }
}

#[test]
fn a_machine_needs_only_busybox_or_only_bash_as_its_sh() {
    require_ssh!();
    require!("BusyBox machines", "busybox", "bash");
    for shell in ["busybox", "bash"] {
        let world = World::new();
        let bin = world.out("bin");
        std::fs::create_dir(&bin).unwrap();
        symlink(suite::program(shell).unwrap(), bin.join("sh")).unwrap();
        let applets = Running::start(world.program("busybox").arg("--list")).finish().stdout;
        for applet in applets.lines() {
            // The link for `sh` exists already and must stay, so errors are ignored.
            symlink(suite::program("busybox").unwrap(), bin.join(applet)).ok();
        }
        let server = world.server(&[&format!("ForceCommand PATH={} exec sh", bin.display())]);
        world.add_machine_at("lab", &server, server.port(), "");

        assert_works(&world);
        world.detach(
            &[],
            "trap 'echo caught; exit' INT; setsid sleep 600 & touch @OUT@/begun; wait",
        );
        world.await_file("begun");
        world.ok(&["kill", "2", "--signal", "INT"]);
        assert_eq!(world.ok(&["logs", "2"]), "caught\n");
        world.assert_nothing_left();
    }
}

#[test]
fn an_unknown_or_changed_host_key_is_refused() {
    require_ssh!();
    let world = World::new();
    let impostor = sshd::Sshd::start();
    let server = world.add_machine("lab", "");
    std::fs::copy(impostor.known_hosts(), server.known_hosts()).unwrap();
    world.sh(&[], "touch @OUT@/ran").exits(1).says(&["host key", "has changed", "ssh-keygen"]);
    std::fs::write(server.known_hosts(), "").unwrap();
    world.sh(&[], "touch @OUT@/ran").exits(1).says(&["SHA256:", "connect once with `ssh`"]);
    assert!(!world.out("ran").exists());
}

#[test]
fn a_password_comes_from_the_environment() {
    require_ssh!();
    let Some(server) = sshd::Sshd::with_password("open sesame", &["PubkeyAuthentication no"])
    else {
        return suite::skip("passwords", "root");
    };
    let world = World::new();
    world.add_machine_at("lab", &server, server.port(), "password_env = 'LAB_PASSWORD'");
    world.sh(&[], "true").exits(1).says(&["password"]);
    Running::start(world.command(&["run", "--", "true"]).env("LAB_PASSWORD", "open sesame"))
        .finish()
        .exits(0);
}

#[test]
fn a_machine_that_stalls_in_an_upload_delays_nothing_else() {
    require_ssh!();
    let world = World::new();
    let (_slow, relay) = add_relayed(&world, "slow", "");
    let _quick = world.add_machine("quick", "");
    std::fs::write(world.out("corpus"), vec![1; 200 << 20]).unwrap();
    world.configure(
        "[jobs.stuck]\ncommand = 'true'\non = 'slow'\ndata = { d = { path = '@OUT@/corpus' } }",
    );
    let _serve = world.serve();
    world.ok(&["run", "--detach"]);
    wait::until("the upload is under way", || relay.bytes_up() > 1 << 20);
    relay.stall();

    world.sh(&["--on", "quick"], "true").exits(0);
    assert_eq!(each(&world.jobs(), "state"), json!(["running", "succeeded"]));
    // The cancellation completes when the keepalives give up on the stalled machine.
    world.run(&["kill", "stuck"]).exits(0).says(&[
        "slow is unreachable",
        "killed when its machine is reachable",
        "cancelled",
    ]);
}
