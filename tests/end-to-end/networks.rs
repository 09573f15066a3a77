//! Tests gangs on machines with networks of their own, and host names that nobody can resolve.
//! Each server moves its sessions into a network namespace, and a veth pair joins the two.

use std::process::Command;

use schedhost_test_support::{require, sshd::Sshd, wait};

use crate::{
    launchers::{reduce, train_ddp},
    world::{World, has_root, is_alive, require_ssh, require_torch},
};

struct Network {
    namespaces: [String; 2],
    servers: Vec<Sshd>,
}

impl Network {
    /// Creates the two namespaces, and adds the machines `a` and `b` in them.
    fn create(world: &World) -> Self {
        let namespaces = ["a", "b"].map(|name| format!("schedhost-{name}{:x}", fastrand::u32(..)));
        let mut network = Self { namespaces: namespaces.clone(), servers: Vec::new() };
        for namespace in &namespaces {
            ip(&format!("netns add {namespace}"));
        }
        let [a, b] = &namespaces;
        ip(&format!("link add wire netns {a} type veth peer name wire netns {b}"));
        for (name, namespace, address) in [("a", a, "10.77.0.1"), ("b", b, "10.77.0.2")] {
            for change in [
                &format!("address add {address}/24 dev wire"),
                "link set wire up",
                "link set lo up",
            ] {
                ip(&format!("-n {namespace} {change}"));
            }
            let enter = format!("nsenter --net=/run/netns/{namespace} unshare --uts");
            let session = format!("hostname only-{name}; eval \"$SSH_ORIGINAL_COMMAND\"");
            let server = world.server(&[&format!("ForceCommand exec {enter} sh -c '{session}'")]);
            world.add_machine_at(name, &server, server.port(), &format!("address = '{address}'"));
            network.servers.push(server);
        }
        network
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for namespace in &self.namespaces {
            Command::new("ip").args(["netns", "delete", namespace]).status().ok();
        }
    }
}

#[track_caller]
fn ip(arguments: &str) {
    assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success());
}

#[test]
fn ddp_finds_its_peers_without_their_host_names() {
    require_ssh!();
    require!("separate networks", "ip", "nsenter", "unshare");
    if !has_root("separate networks") {
        return;
    }
    for launcher in ["torch-env", "torchrun"] {
        let world = World::new().with_programs(&require_torch!());
        let _network = Network::create(&world);
        train_ddp(&world, &["--launcher", launcher], &["a", "b"]);
    }
}

#[test]
fn mpirun_starts_ranks_over_ssh_and_they_end_with_their_job() {
    require_ssh!();
    require!("MPI on separate networks", "ip", "nsenter", "unshare", "mpicc", "mpirun");
    if !has_root("separate networks") {
        return;
    }
    let world = World::new();
    let network = Network::create(&world);
    // The servers listen in the test's own namespace, so `a` must enter that one to log in to `b`.
    let b = &network.servers[1];
    let agent = world.out("ssh-to-b");
    let pid = std::process::id();
    let port = b.port();
    let key = b.key();
    let known = b.known_hosts();
    let ssh = format!("ssh -F none -p {port} -i {key:?} -o UserKnownHostsFile={known:?} 127.0.0.1");
    world.write(
        &agent,
        &format!("#!/bin/sh\nshift; exec nsenter --net=/proc/{pid}/ns/net {ssh} \"$@\""),
    );
    let options = ["--mca", "plm_rsh_agent", agent.to_str().unwrap(), "--mca", "btl", "self,tcp"];
    reduce(&world, &options);

    let stubborn = "setsid sh -c 'trap \"\" TERM HUP; echo $$ >>@OUT@/pids; exec sleep 600' & wait";
    world.detach(
        &[
            "--nodes",
            "2",
            "--grace",
            "200ms",
            "--launcher",
            "mpi",
            "--set",
            &format!("args={options:?}"),
        ],
        stubborn,
    );
    wait::until("both ranks run", || world.read("pids").lines().count() == 2);
    world.ok(&["kill", "2"]);
    assert_eq!(world.read("pids").lines().find(|pid| is_alive(pid)), None);
}
