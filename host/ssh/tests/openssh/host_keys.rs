//! Tests of known_hosts and StrictHostKeyChecking.

use std::{fs, process::Command};

use schedhost_ssh::Question;
use schedhost_test_support::sshd::Sshd;

use crate::user::{User, login_count, run_successfully, text};

fn name(sshd: &Sshd) -> String {
    format!("[127.0.0.1]:{}", sshd.port())
}

/// Creates a user who refuses unknown hosts.
fn strict(sshd: &Sshd) -> User {
    let user = User::of(sshd);
    user.configure(sshd, "StrictHostKeyChecking yes");
    user
}

/// Returns what `ssh-keygen` finds for `sshd` in the user's known_hosts.
fn look_up(user: &User, sshd: &Sshd) -> String {
    let file = user.path("known_hosts");
    run_successfully(Command::new("ssh-keygen").args(["-l", "-F", &name(sshd), "-f"]).arg(file))
}

#[tokio::test]
async fn every_form_of_line_is_understood() {
    require_openssh!();
    let sshd = Sshd::start();
    let user = strict(&sshd);
    let name = name(&sshd);
    let key = sshd.host_key();
    let other = user.key("other", &[]);

    for accepted in [
        format!("{name} {key}"),
        format!("a,{name},b\t{key} a comment\r\n"),
        format!("[127.0.0.?]:*,![127.0.0.2]:* {key}\n"),
        format!("127.0.0.1 {key}\n"),
        format!("{name} {other}\n{name} {key}\n"),
        format!("# note\n\njunk\n{name} ssh-ed25519 !!\n@odd {name} {other}\n|1|x\n  {name} {key}"),
    ] {
        user.write("known_hosts", [b"\xff\xfe\n", accepted.as_bytes()].concat());
        assert!(user.lab().await.is_ok(), "{accepted}");
    }
    for unknown in [
        format!("*,!{name},!127.0.0.1 {key}\n"),
        format!("[127.0.0.1]:1 {key}\n"),
        format!("#x,{name} {key}\n"),
        format!("127.0.0.1 {other}\n"),
    ] {
        user.write("known_hosts", unknown);
        user.assert_refused(&["is not known", "StrictHostKeyChecking"]).await;
    }

    user.write("known_hosts", format!("{name} {key}\n"));
    run_successfully(Command::new("ssh-keygen").args(["-H", "-f"]).arg(user.path("known_hosts")));
    user.assert_logs_in().await;
}

#[tokio::test]
async fn an_alias_and_a_global_file_are_honoured() {
    require_openssh!();
    let sshd = Sshd::start();
    let user = User::of(&sshd);
    user.write("known_hosts", "");
    user.write("global", format!("box {}\n", sshd.host_key()));
    let global = user.path("global");
    user.configure(&sshd, &format!("HostKeyAlias Box\nGlobalKnownHostsFile {}", text(&global)));
    user.assert_logs_in().await;
}

#[tokio::test]
async fn a_server_with_several_keys_shows_the_known_one() {
    require_openssh!();
    let keys = User::new();
    let kinds = ["ed25519", "ecdsa", "rsa"];
    let public = kinds.map(|kind| keys.key(kind, &["-t", kind]));
    let lines = kinds.map(|kind| format!("HostKey {}", text(&keys.path(kind))));
    let sshd = Sshd::with_config(&lines.each_ref().map(String::as_str));
    let user = strict(&sshd);
    for key in public {
        user.write("known_hosts", format!("{} {key}\n", name(&sshd)));
        user.assert_logs_in().await;
    }
}

#[tokio::test]
async fn a_new_host_is_recorded_once_trusted() {
    require_openssh!();
    let sshd = Sshd::start();
    let mut user = User::of(&sshd);
    user.write("known_hosts", "# no newline");

    let question = user.answer_question(&["is not known", "accept-new"], "").await;
    assert_eq!(fs::read_to_string(user.path("known_hosts")).unwrap(), "# no newline");
    user.assert_logs_in().await;

    let Question::TrustHost { host, fingerprint } = question else { panic!("{question}") };
    assert_eq!(host, name(&sshd));
    assert!(look_up(&user, &sshd).contains(&fingerprint));
}

#[tokio::test]
async fn a_lenient_user_records_without_being_asked() {
    require_openssh!();
    let sshd = Sshd::start();
    let user = User::of(&sshd);
    for (checking, hashing) in [("accept-new", "no"), ("no", "yes")] {
        fs::remove_file(user.path("known_hosts")).unwrap();
        user.configure(
            &sshd,
            &format!("StrictHostKeyChecking {checking}\nHashKnownHosts {hashing}"),
        );
        user.assert_logs_in().await;
        user.assert_logs_in().await;

        let recorded = fs::read_to_string(user.path("known_hosts")).unwrap();
        assert_eq!((recorded.lines().count(), recorded.starts_with("|1|")), (1, hashing == "yes"));
        assert!(look_up(&user, &sshd).contains("ED25519"));
    }
}

#[tokio::test]
async fn a_changed_or_revoked_key_is_always_refused() {
    require_openssh!();
    let sshd = Sshd::start();
    let user = User::of(&sshd);
    let name = name(&sshd);
    let key = sshd.host_key();
    user.configure(&sshd, "StrictHostKeyChecking no");
    let place = format!("{} line 2", text(&user.path("known_hosts")));

    for kind in ["ed25519", "ecdsa"] {
        let old = user.key(kind, &["-t", kind]);
        user.write("known_hosts", format!("127.0.0.1 {key}\n{name} {old}\n"));
        user.assert_refused(&["has changed", &place, "ssh-keygen", &format!("-R '{name}'")]).await;
    }
    user.write("known_hosts", format!("{name} {key}\n@revoked * {key}\n"));
    user.assert_refused(&["revoked", &place]).await;
    assert_eq!(login_count(&sshd), 0);
}

#[tokio::test]
async fn only_valid_certificates_of_an_authority_are_trusted() {
    require_openssh!();
    let keys = User::new();
    let [authority, _, _] = ["authority", "stranger", "host"].map(|name| keys.key(name, &[]));
    keys.certify("authority", "host", &["-h", "-n", "127.0.0.1"]);
    let host = keys.path("host");
    let sshd = Sshd::with_config(&[
        &format!("HostKey {}", text(&host)),
        &format!("HostCertificate {}-cert.pub", text(&host)),
    ]);
    let user = strict(&sshd);
    let trust = format!("@cert-authority [127.0.0.*]:* {authority}\n");

    user.write("known_hosts", &trust);
    user.assert_logs_in().await;
    user.write("known_hosts", format!("{trust}@revoked * {authority}\n"));
    user.assert_refused(&["revoked"]).await;

    user.write("known_hosts", &trust);
    for (signer, options) in [
        ("stranger", ["-h", "-n", "127.0.0.1"]),
        ("authority", ["-h", "-n", "elsewhere"]),
        ("authority", ["-h", "-V", "-2d:-1d"]),
    ] {
        keys.certify(signer, "host", &options);
        sshd.restart();
        user.assert_refused(&["is not known"]).await;
    }
}
