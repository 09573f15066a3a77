//! Tests of the streams of commands and tunnels.

use std::{fs, sync::Arc};

use futures::future::join_all;
use schedhost_test_support::{relay::Relay, sshd::Sshd};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, split},
    net::TcpListener,
};

use crate::user::{User, assert_mentions, login_count, run, until};

/// Sends `bytes` and end of file while reading all that comes back.
async fn round_trip(stream: schedhost_ssh::Stream, bytes: &[u8]) -> Vec<u8> {
    let (mut from, mut to) = split(stream);
    let mut back = Vec::new();
    let send = async { to.write_all(bytes).await.and(to.shutdown().await) };
    tokio::try_join!(send, from.read_to_end(&mut back)).unwrap();
    back
}

fn random_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

#[tokio::test]
async fn bytes_pass_both_ways_beyond_the_window_and_across_rekeying() {
    require_openssh!();
    let sshd = Sshd::with_config(&["RekeyLimit 8M"]);
    let connection = User::of(&sshd).lab().await.unwrap();
    let bytes = random_bytes(40 << 20);
    assert!(round_trip(connection.exec("cat").await.unwrap(), &bytes).await == bytes);
}

#[tokio::test]
async fn a_restrictive_server_finds_common_algorithms() {
    require_openssh!();
    for lines in [
        ["KexAlgorithms ecdh-sha2-nistp256", "Ciphers aes256-ctr"],
        ["KexAlgorithms diffie-hellman-group14-sha256", "Ciphers chacha20-poly1305@openssh.com"],
    ] {
        let sshd = Sshd::with_config(&lines);
        User::of(&sshd).assert_logs_in().await;
    }
    let sshd = Sshd::with_config(&["Ciphers 3des-cbc"]);
    User::of(&sshd).assert_refused(&["offers only 3des-cbc"]).await;
}

#[tokio::test]
async fn a_flood_on_stderr_stalls_nothing() {
    require_openssh!();
    let sshd = Sshd::start();
    let connection = User::of(&sshd).lab().await.unwrap();
    let mut stream = connection.exec("head -c 40000000 /dev/zero >&2; wc -c").await.unwrap();
    stream.write_all(&vec![0; 5_000_000]).await.unwrap();
    assert_eq!(round_trip(stream, b"").await.trim_ascii(), b"5000000");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unread_stream_blocks_no_other() {
    require_openssh!();
    let sshd = Sshd::start();
    let connection = User::of(&sshd).lab().await.unwrap();
    let unread = connection.exec("head -c 30000000 /dev/zero; touch ~/sent").await.unwrap();
    until("all is sent", || sshd.home().join("sent").exists());

    assert_eq!(run(&connection, "echo other").await, "other\n");
    assert_eq!(round_trip(unread, b"").await.len(), 30_000_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn dropping_a_stream_delivers_what_was_written_and_closes_it() {
    require_openssh!();
    let sshd = Sshd::start();
    let connection = User::of(&sshd).lab().await.unwrap();
    let mut stream = connection.exec("cat > ~/got; yes; touch ~/closed").await.unwrap();
    stream.write_all(&random_bytes(1 << 20)).await.unwrap();
    drop(stream);

    until("the command has lost stdin and stdout", || sshd.home().join("closed").exists());
    assert!(fs::read(sshd.home().join("got")).unwrap() == random_bytes(1 << 20));
}

#[tokio::test]
async fn writing_to_a_command_that_ended_fails() {
    require_openssh!();
    let sshd = Sshd::start();
    let connection = User::of(&sshd).lab().await.unwrap();
    let mut stream = connection.exec("true").await.unwrap();
    assert!(copy(&mut tokio::io::repeat(0), &mut stream).await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn dropping_the_connection_ends_its_streams() {
    require_openssh!();
    let sshd = Sshd::start();
    let user = User::of(&sshd);
    let relay = Relay::to(sshd.port());
    user.configure(&sshd, &format!("Port {}", relay.port()));
    let connection = user.lab().await.unwrap();
    let mut stream = connection.exec("sleep 600").await.unwrap();
    assert!(relay.bytes_up() > 0 && relay.bytes_down() > 0);

    drop(connection);
    assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
    until("the socket is closed", || relay.connections() == 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn commands_spill_over_into_as_few_connections_as_hold_them() {
    require_openssh!();
    for (limit, commands, connections) in [("MaxSessions 10", 32, 4), ("MaxSessions 1", 12, 12)] {
        let sshd = Sshd::with_config(&[limit]);
        let user = User::of(&sshd);
        let connection = Arc::new(user.lab().await.unwrap());
        let starts = (0..commands).map(|_| {
            let connection = Arc::clone(&connection);
            tokio::spawn(async move { connection.exec("cat").await.unwrap() })
        });
        for stream in join_all(starts).await {
            assert_eq!(round_trip(stream.unwrap(), b"hello").await, b"hello");
        }
        assert_eq!(run(&connection, "echo room again").await, "room again\n");
        assert_eq!(login_count(&sshd), connections);
    }
}

#[tokio::test]
async fn a_server_that_allows_no_session_says_so() {
    require_openssh!();
    let sshd = Sshd::with_config(&["MaxSessions 0"]);
    let error = User::of(&sshd).lab().await.unwrap().exec("true").await.unwrap_err();
    assert_mentions(&error, &["lab (", "MaxSessions"]);
    assert!(!error.is_transient());
}

#[tokio::test]
async fn a_tunnel_reaches_a_port_or_says_why_not() {
    require_openssh!();
    let open = Sshd::start();
    let no_forwarding = Sshd::with_config(&["AllowTcpForwarding no"]);
    let user = User::of(&open);
    let blocked_user = User::of(&no_forwarding);
    let connection = user.lab().await.unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        let (mut from, mut to) = listener.accept().await.unwrap().0.into_split();
        copy(&mut from, &mut to).await.unwrap();
    });
    let bytes = random_bytes(1 << 20);
    assert!(round_trip(connection.tunnel(port).await.unwrap(), &bytes).await == bytes);

    let forbidden = blocked_user.lab().await.unwrap().tunnel(open.port()).await.unwrap_err();
    assert_mentions(&forbidden, &["forbids forwarding", "AllowTcpForwarding"]);
    no_forwarding.stop();
    assert_mentions(
        &connection.tunnel(no_forwarding.port()).await.unwrap_err(),
        &["nothing listens on port"],
    );
}
