//! Tests of ~/.ssh/config, jump hosts and proxy commands.

use std::{fs, process::Command};

use schedhost_ssh::Target;
use schedhost_test_support::{relay::Relay, sshd::Sshd};

use crate::user::{User, assert_mentions, login_count, run, run_successfully, target, text, until};

/// Returns a `Host` block that reaches `sshd` with its own key and known_hosts.
fn host(alias: &str, sshd: &Sshd, settings: &str) -> String {
    let port = sshd.port();
    let key = sshd.key();
    let known_hosts = sshd.known_hosts();
    let key = text(&key);
    let known_hosts = text(&known_hosts);
    format!(
        "Host {alias}\n{settings}\nHostName 127.0.0.1\nPort {port}\n\
         IdentityFile {key}\nUserKnownHostsFile {known_hosts}\n"
    )
}

#[tokio::test]
async fn includes_matches_wildcards_and_tokens_are_resolved_in_home() {
    require_openssh!();
    let sshd = Sshd::start();
    let user = User::new();
    user.write("config", "Include lab.conf\n");
    let settings = format!(
        "Host l?b !other\nHostName 127.0.0.1\n\
         Match host 127.0.0.1\nPort {}\nIdentityFile \"%d/.ssh/%n %r at %h\"\n\
         UserKnownHostsFile ~/.ssh/none \"~/.ssh/hosts of %n\"\n",
        sshd.port()
    );
    user.write("lab.conf", settings);
    fs::copy(sshd.key(), user.path(&format!("lab {} at 127.0.0.1", sshd.user()))).unwrap();
    fs::copy(sshd.known_hosts(), user.path("hosts of lab")).unwrap();

    let home = text(&sshd.home()).to_owned();
    assert_eq!(run(&user.lab().await.unwrap(), "echo $HOME").await.trim(), home);
}

#[tokio::test]
async fn the_destination_wins_over_the_config() {
    require_openssh!();
    let sshd = Sshd::start();
    let user = User::of(&sshd);
    user.configure(&sshd, "User nobody-at-all");
    user.assert_refused(&["lab (nobody-at-all@127.0.0.1 port", "id_ed25519 was refused"]).await;

    user.configure(&sshd, "User nobody-at-all\nPort 1");
    user.open(&target(&format!("{}@lab:{}", sshd.user(), sshd.port()))).await.unwrap();
}

#[tokio::test]
async fn the_defaults_apply_when_ssh_is_not_installed() {
    require_openssh!();
    let sshd = Sshd::start();
    let mut user = User::of(&sshd);
    user.env.ssh = user.path("no-such-program");
    user.open(&target(&format!("127.0.0.1:{}", sshd.port()))).await.unwrap();
}

#[tokio::test]
async fn bad_settings_are_named() {
    require_openssh!();
    let user = User::new();
    assert_mentions(
        &user.open(&target("-oProxyCommand=x")).await.unwrap_err(),
        &["not an ssh destination"],
    );
    assert!(target("-V").ssh_args_in(&user.env).is_err());

    let keyless = Target { key: Some("~/gone".into()), ..target("127.0.0.1") };
    assert_mentions(
        &user.open(&keyless).await.unwrap_err(),
        &[text(&user.env.home.join("gone")), "`key`"],
    );

    user.write("config", "Host lab\nPortt 22\n");
    user.assert_refused(&["line 2", "portt"]).await;
}

#[tokio::test]
async fn ssh_itself_reaches_the_same_host() {
    require_openssh!();
    let sshd = Sshd::start();
    let other = User::new();
    let key = other.path(r#"a "100%" key"#);
    let known_hosts = other.path(r"known %h\ hosts");
    fs::copy(sshd.key(), &key).unwrap();
    fs::copy(sshd.known_hosts(), &known_hosts).unwrap();
    let spelled_out =
        Target { destination: sshd.destination(), key: Some(key), known_hosts: Some(known_hosts) };

    for (user, target) in [(User::of(&sshd), target("lab")), (other, spelled_out)] {
        user.open(&target).await.unwrap();
        let mut ssh = Command::new("ssh");
        ssh.env_remove("SSH_AUTH_SOCK").arg("-oBatchMode=yes");
        ssh.args(target.ssh_args_in(&user.env).unwrap()).arg("echo $HOME");
        assert_eq!(run_successfully(&mut ssh).trim(), text(&sshd.home()));
    }
}

#[tokio::test]
async fn jump_hosts_chain_by_list_and_by_their_own_config() {
    require_openssh!();
    let [outer, inner, lab] = [(); 3].map(|()| Sshd::start());
    let user = User::new();
    // In a list, a later host's own ProxyJump does not count.
    let listed =
        host("lab", &lab, "ProxyJump outer,inner") + &host("inner", &inner, "ProxyJump lab");
    let nested = host("lab", &lab, "ProxyJump inner") + &host("inner", &inner, "ProxyJump outer");

    for (round, config) in (1..).zip([listed, nested]) {
        user.write("config", config + &host("outer", &outer, ""));
        assert_eq!(run(&user.lab().await.unwrap(), "echo $HOME").await.trim(), text(&lab.home()));
        assert_eq!([&outer, &inner, &lab].map(login_count), [round; 3]);
    }
}

#[tokio::test]
async fn errors_name_the_hop_that_failed() {
    require_openssh!();
    let gate = Sshd::start();
    let lab = Sshd::start();
    let user = User::new();
    let no_forwarding = Sshd::with_config(&["AllowTcpForwarding no"]);
    let through = |gate: String| user.write("config", gate + &host("lab", &lab, "ProxyJump gate"));

    through(host("gate", &gate, "User nobody-at-all"));
    user.assert_refused(&["jump host gate (nobody-at-all@", "on the way to lab", "refused"]).await;

    through(host("gate", &no_forwarding, ""));
    user.assert_refused(&["behind gate", "forbids forwarding"]).await;

    through(host("gate", &gate, "ProxyJump lab"));
    user.assert_refused(&["loop"]).await;

    through(host("gate", &gate, ""));
    lab.stop();
    let error = user.lab().await.unwrap_err();
    assert_mentions(&error, &["lab (", "behind gate", "cannot connect"]);
    assert!(error.is_transient());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_proxy_command_carries_the_connection_and_ends_with_it() {
    require_openssh!();
    let gate = Sshd::start();
    let lab = Sshd::start();
    let user = User::new();
    let relay = Relay::to(gate.port());
    let proxy = format!("ProxyCommand ssh -F {} -W %h:%p gate", text(&user.path("config")));
    let gate_config = host("gate", &gate, &format!("Port {}", relay.port()));
    user.write("config", host("lab", &lab, &proxy) + &gate_config);

    let connection = user.lab().await.unwrap();
    assert_eq!(run(&connection, "echo $HOME").await.trim(), text(&lab.home()));
    assert_eq!(relay.connections(), 1);
    drop(connection);
    until("the proxy command has ended", || relay.connections() == 0);

    user.write("config", host("lab", &lab, "ProxyCommand sh -c 'echo no route to %n >&2'"));
    assert_mentions(&user.lab().await.unwrap_err(), &["ProxyCommand", "no route to lab"]);
}
