//! Tests with servers and links that are down, silent or busy.

use std::path::Path;

use futures::future::join_all;
use schedhost_test_support::{relay::Relay, sshd::Sshd};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, copy, repeat};

use crate::user::{User, assert_mentions, run, until};

fn behind_relay(sshd: &Sshd, settings: &str) -> (User, Relay) {
    let user = User::of(sshd);
    let relay = Relay::to(sshd.port());
    user.configure(sshd, &format!("Port {}\n{settings}", relay.port()));
    (user, relay)
}

#[tokio::test]
async fn a_server_that_is_down_is_a_transient_error() {
    require_openssh!();
    let sshd = Sshd::start();
    let user = User::of(&sshd);
    let connection = user.lab().await.unwrap();
    let mut stream = connection.exec("cat").await.unwrap();

    sshd.stop();
    assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
    for error in [connection.exec("true").await.unwrap_err(), user.lab().await.unwrap_err()] {
        assert!(error.is_transient());
        assert_mentions(&error, &["lab (", "connection refused"]);
    }

    sshd.restart();
    assert_eq!(run(&connection, "echo back").await, "back\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_is_silent_or_disconnects_is_a_transient_error() {
    require_openssh!();
    let sshd = Sshd::start();
    let (user, relay) = behind_relay(&sshd, "ConnectTimeout 1");

    relay.stall();
    let error = user.lab().await.unwrap_err();
    assert!(error.is_transient());
    assert_mentions(&error, &["no answer within 1 s"]);
    relay.restore();
    until("the attempt has let go of its socket", || relay.connections() == 0);

    relay.refuse();
    assert!(user.lab().await.unwrap_err().is_transient());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cut_link_ends_a_blocked_write() {
    require_openssh!();
    let sshd = Sshd::start();
    let (user, relay) = behind_relay(&sshd, "");
    let connection = user.lab().await.unwrap();
    let mut stream = connection.exec("sleep 600").await.unwrap();
    let writer = tokio::spawn(async move { copy(&mut repeat(0), &mut stream).await });

    until("the window is full", || relay.bytes_up() > 2_000_000);
    relay.cut();
    assert!(writer.await.unwrap().is_err());
}

#[tokio::test]
async fn keepalives_notice_a_dead_link() {
    require_openssh!();
    let sshd = Sshd::start();
    let (user, relay) = behind_relay(&sshd, "ServerAliveInterval 1");
    let connection = user.lab().await.unwrap();
    let mut stream = connection.exec("cat").await.unwrap();

    relay.stall();
    assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn a_link_that_dies_during_an_upload_is_noticed() {
    require_openssh!();
    let sshd = Sshd::start();
    let (user, relay) = behind_relay(&sshd, "ServerAliveInterval 1");
    let connection = user.lab().await.unwrap();
    let mut stream = connection.exec("cat > /dev/null").await.unwrap();

    relay.stall();
    assert!(copy(&mut repeat(0), &mut stream).await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_burst_of_logins_stays_under_max_startups() {
    require_openssh!();
    // Unlike the default, 10:30:100, this drops every login past the tenth.
    let sshd = Sshd::with_config(&["MaxStartups 10"]);
    let user = User::of(&sshd);
    for connection in join_all((0..24).map(|_| user.lab())).await {
        connection.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_detached_process_outlives_the_server_but_not_the_test() {
    require_openssh!();
    let sshd = Sshd::start();
    let connection = User::of(&sshd).lab().await.unwrap();
    let stream = connection.exec("sleep 600 & echo $!; wait").await.unwrap();
    let pid = BufReader::new(stream).lines().next_line().await.unwrap().unwrap();
    let runs = || Path::new("/proc").join(&pid).join("exe").exists();

    sshd.stop();
    assert!(runs());
    drop(sshd);
    until("it has ended", || !runs());
}

/// This test uses russh's server, because OpenSSH never opens a channel that was not requested.
#[tokio::test]
async fn a_server_that_opens_an_unrequested_channel_is_disconnected() {
    use russh::server::{Auth, Config, Handler, Session, run_stream};
    struct ChannelOpener(Option<tokio::sync::oneshot::Sender<bool>>);
    impl Handler for ChannelOpener {
        type Error = russh::Error;

        async fn auth_none(&mut self, _: &str) -> Result<Auth, Self::Error> {
            Ok(Auth::Accept)
        }

        async fn auth_succeeded(&mut self, session: &mut Session) -> Result<(), Self::Error> {
            let session = session.handle();
            let result_sender = self.0.take().unwrap();
            tokio::spawn(async move {
                result_sender.send(session.channel_open_session().await.is_ok())
            });
            Ok(())
        }
    }
    require_openssh!();
    let user = User::new();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    user.write("known_hosts", format!("[127.0.0.1]:* {}\n", user.key("host", &[])));
    user.write("config", format!("Host lab\nHostName 127.0.0.1\nPort {port}\n"));
    let keys = vec![russh::keys::load_secret_key(user.path("host"), None).unwrap()];
    let (result_sender, was_accepted) = tokio::sync::oneshot::channel();
    tokio::spawn(async move {
        let config = Config { keys, ..Config::default() };
        let (stream, _) = listener.accept().await?;
        run_stream(config.into(), stream, ChannelOpener(Some(result_sender))).await?.await
    });
    let _connection = user.lab().await;
    assert!(!was_accepted.await.unwrap());
}
