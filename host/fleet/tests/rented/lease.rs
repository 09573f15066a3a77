//! Tests renewing a lease over SSH, and what the renewals report.

use std::{fs, time::Duration};

use schedhost_core::{MemberId, Timestamp};
use schedhost_fleet::{MachineEvent, Workspace};
use schedhost_test_support::wait;

use crate::{
    host::{Host, now, server},
    watchdog::Watchdog,
};

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn the_lease_keeps_a_machine_running_and_a_stop_is_reported_once_before_it_is_up() {
    require_openssh!();
    let (_folder, sshd, rented) = server();
    let host = Host::connect(&rented, None);
    host.await_up();
    let watchdog = Watchdog::start(&["sh"], &sshd.home(), None, "");
    watchdog.await_ticks(20);
    assert_eq!(watchdog.calls(), "");

    drop(host);
    let left = now();
    watchdog.await_calls("stop");
    drop(watchdog);

    let host = Host::connect(&rented, None);
    let stopped = host.contact().stopped_at.unwrap();
    assert!(left <= stopped && stopped <= now());
    host.await_up();
    assert_eq!(host.contact().stopped_at, None);
}

#[test]
fn a_new_expiry_replaces_the_built_in_one_over_the_same_connection() {
    require_openssh!();
    let (_folder, sshd, rented) = server();
    let host = Host::connect(&rented, Some(now() + HOUR));
    host.await_up();
    let watchdog = Watchdog::start(&["sh"], &sshd.home(), Some(Timestamp(1000)), "");
    watchdog.await_ticks(4);
    assert_eq!(watchdog.calls(), "");

    let expiry = now() + Duration::from_secs(1);
    host.configure(&rented, Some(expiry));
    watchdog.await_calls("destroy");
    assert!(now() >= expiry);
    assert_eq!(sshd.log().matches("Accepted publickey").count(), 1);
}

#[test]
fn a_large_transfer_measures_the_bandwidth() {
    require_openssh!();
    let (folder, _sshd, rented) = server();
    let host = Host::connect(&rented, None);
    let first = host.contact();
    assert!(first.latency > Duration::ZERO);
    assert_eq!((first.received, first.sent, first.bandwidth), (0, 0, None));

    let member = MemberId { job: schedhost_core::JobId(1), index: 0 };
    let workspace = host.runtime.block_on(Workspace::open(host.machine.clone(), member, now()));
    let project = workspace.project_folder();
    let outputs = folder.path().join("outputs");
    fs::create_dir_all(&project).unwrap();
    fs::write(format!("{project}/big"), vec![0; 4 << 20]).unwrap();
    let spec = schedhost_core::JobSpec { outputs: vec!["big".into()], ..Default::default() };
    host.runtime.block_on(workspace.fetch_outputs(&spec, &outputs)).unwrap();
    wait::until(
        "it is told",
        || matches!(host.next(), MachineEvent::Contact(contact) if contact.bandwidth.is_some()),
    );
}
