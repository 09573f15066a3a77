//! Tests logging in to a rented machine, and checking its host key.

use std::{fs, os::unix::fs::PermissionsExt, process::Command, thread};

use itertools::Itertools;
use schedhost_core::Route;
use schedhost_fleet::Rented;
use schedhost_ssh::ensure_key;
use schedhost_test_support::sshd::Sshd;
use tempfile::TempDir;

use crate::host::{Host, rental, route, server};

fn openssh_can_log_in(rented: &Rented) -> bool {
    let mut ssh = Command::new("ssh");
    ssh.args(rented.ssh_args().unwrap()).arg("true").output().unwrap().status.success()
}

#[test]
fn concurrent_key_creation_yields_one_private_key() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("new/key");
    let lines = thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(|| ensure_key(&path).unwrap())).map(|t| t.join().unwrap())
    });
    assert!(lines[0].starts_with("ssh-ed25519 ") && lines.iter().all_equal());
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);

    fs::write(&path, "damaged").unwrap();
    assert!(ensure_key(&path).unwrap_err().to_string().contains("remove it"));
}

#[test]
fn a_closed_port_and_a_rejected_key_are_told_apart_and_both_are_tried_again() {
    require_openssh!();
    let folder = TempDir::new().unwrap();
    let banner = folder.path().join("banner");
    fs::write(&banner, "Welcome.\nHave fun!\n").unwrap();
    let sshd = Sshd::with_config(&[&format!("Banner {}", banner.display())]);
    fs::write(sshd.home().join(".bashrc"), "cd; echo noise; echo noise >&2").unwrap();
    let rented = rental(&folder, &sshd);

    sshd.stop();
    let host = Host::connect(&rented, None);
    host.await_down("SSH is not open");
    sshd.restart();
    host.await_down("rejects our key");
    assert!(!rented.known_hosts.exists(), "a server that refuses us may be somebody else's");
    sshd.authorize(&ensure_key(&rented.key).unwrap());
    host.await_up();
}

#[test]
fn the_host_key_follows_the_rental_and_not_its_address() {
    require_openssh!();
    let (folder, sshd, mut rented) = server();
    let other = Sshd::start();
    other.authorize(&ensure_key(&rented.key).unwrap());
    let host = Host::connect(&rented, None);
    host.await_up();
    assert!(openssh_can_log_in(&rented));

    rented.routes = vec![route(&other, other.port())];
    host.configure(&rented, None);
    host.await_down("not this rental's");
    assert!(!openssh_can_log_in(&rented));
    let next_rental = Rented { known_hosts: folder.path().join("2"), ..rented.clone() };
    assert!(openssh_can_log_in(&next_rental));
    Host::connect(&next_rental, None).await_up();

    other.stop();
    rented.routes.push(route(&sshd, sshd.port()));
    host.configure(&rented, None);
    host.await_up();
    assert!(openssh_can_log_in(&rented));
}

#[test]
fn host_keys_from_the_provider_disable_trust_on_first_use() {
    require_openssh!();
    let (_folder, sshd, mut rented) = server();
    rented.host_keys = vec![ensure_key(&rented.key).unwrap()];
    let host = Host::connect(&rented, None);
    host.await_down("not this rental's");
    assert!(!openssh_can_log_in(&rented));

    rented.host_keys.extend(["nonsense".into(), sshd.host_key()]);
    host.configure(&rented, None);
    host.await_up();

    rented.routes = vec![Route { user: "-oProxyCommand=x".into(), ..route(&sshd, 22) }];
    assert!(rented.ssh_args().unwrap_err().to_string().contains("invalid address"));
}
