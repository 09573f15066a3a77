//! One authenticated SSH connection to one hop.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use russh::{
    Channel, ChannelOpenFailure, Preferred, cipher,
    client::{self, Config, Msg},
    kex,
};
use tokio::{
    sync::Semaphore,
    task::spawn_blocking,
    time::{Instant, timeout, timeout_at},
};

use crate::{
    Answers, Error, Stream, auth,
    hop::Hop,
    known_hosts::KnownHosts,
    session::{Client, Session},
    transport::{ByteStream, Transport},
};

/// This timeout leaves time to decrypt a key, or for the user to confirm its use to an agent.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
/// The maximum number of logins in progress at one server. By default, sshd starts to drop logins
/// at ten (`MaxStartups`).
const MAX_CONCURRENT_LOGINS: usize = 6;

/// A stream, or the server's reason for refusing its channel.
pub type Opened = Result<Stream, ChannelOpenFailure>;

/// An authenticated connection to one hop. Dropping it closes the connection and ends its streams.
pub struct Link {
    session: Arc<Session>,
    reply_timeout: Duration,
    _route: Route,
}

/// What carries a link's bytes. The link owns its route, so that both are closed together.
enum Route {
    Direct(Transport),
    Jump { _link: Box<Link> },
}

impl Route {
    /// Reaches the SSH port of `hop`, through `jump` if there is one.
    async fn open(hop: &Hop, jump: Option<Link>) -> Result<(Self, Box<dyn ByteStream>), Error> {
        let Some(jump) = jump else {
            let (transport, bytes) = Transport::open(hop).await?;
            return Ok((Self::Direct(transport), bytes));
        };
        match jump.forward(&hop.host, hop.port).await? {
            Ok(stream) => Ok((Self::Jump { _link: Box::new(jump) }, Box::new(stream))),
            Err(ChannelOpenFailure::AdministrativelyProhibited) => Err(Error::permanent(
                "the jump host forbids forwarding there; \
                 see AllowTcpForwarding and PermitOpen in its sshd_config",
            )),
            Err(_) => Err(Error::network("the jump host cannot connect to it")),
        }
    }

    /// Adds to a handshake's error what the route knows about its cause.
    async fn explain(self, error: Error) -> Error {
        match self {
            Self::Direct(mut transport) => transport.add_proxy_error(error).await,
            Self::Jump { .. } => error,
        }
    }
}

impl Link {
    /// Connects and logs in, through `jump` if there is one.
    pub async fn open(
        hop: &Hop,
        jump: Option<Self>,
        password: Option<&str>,
        answers: &Answers,
    ) -> Result<Self, Error> {
        let limit = hop.connect_timeout;
        let semaphore = login_semaphore(hop);
        let _permit = timeout(limit + LOGIN_TIMEOUT, semaphore.acquire())
            .await
            .map_err(|_| timeout_error(limit))?;

        let files = hop.clone();
        let known_hosts =
            spawn_blocking(|| Arc::new(KnownHosts::load(files))).await.map_err(Error::network)?;
        let config = Arc::new(config(hop, known_hosts.preferences()));
        let client = Client { known_hosts: known_hosts.clone(), answers: answers.clone() };

        let deadline = Instant::now() + limit;
        let opened = timeout_at(deadline, Route::open(hop, jump)).await;
        let (route, bytes) = opened.map_err(|_| timeout_error(limit))??;
        let handshake = timeout_at(deadline, client::connect_stream(config, bytes, client)).await;
        let mut session = match handshake.unwrap_or_else(|_| Err(timeout_error(limit))) {
            Ok(session) => session,
            Err(error) => return Err(route.explain(error).await),
        };

        let reply_timeout = limit.max(LOGIN_TIMEOUT);
        let login = auth::log_in(&mut session, hop, password, answers);
        timeout(reply_timeout, login).await.map_err(|_| timeout_error(reply_timeout))??;
        known_hosts.pin()?;
        Ok(Self { session: Arc::new(session), reply_timeout, _route: route })
    }

    pub fn is_closed(&self) -> bool {
        self.session.is_closed()
    }

    /// Runs `command` in a new session.
    pub async fn exec(&self, command: &str) -> Result<Opened, Error> {
        let session = Arc::clone(&self.session);
        let command = command.to_owned();
        let opening = async move {
            let channel = session.channel_open_session().await?;
            channel.exec(true, command).await?;
            Ok(channel)
        };
        let mut opened = self.open_channel(opening).await?;
        if let Ok(stream) = &mut opened {
            timeout(self.reply_timeout, stream.accepted())
                .await
                .map_err(|_| timeout_error(self.reply_timeout))??;
        }
        Ok(opened)
    }

    /// Asks the server to connect to `host` and `port`.
    pub async fn forward(&self, host: &str, port: u16) -> Result<Opened, Error> {
        let session = Arc::clone(&self.session);
        let host = host.to_owned();
        self.open_channel(async move {
            session.channel_open_direct_tcpip(host, port.into(), "127.0.0.1", 0).await
        })
        .await
    }

    async fn open_channel(
        &self,
        opening: impl Future<Output = Result<Channel<Msg>, russh::Error>> + Send + 'static,
    ) -> Result<Opened, Error> {
        // A separate task opens the channel, so that the channel is still closed if it opens after
        // the caller has given up.
        let task = tokio::spawn(async { opening.await.map(Stream::new) });
        let outcome = timeout(self.reply_timeout, task)
            .await
            .map_err(|_| timeout_error(self.reply_timeout))?;
        match outcome.map_err(Error::network)? {
            Ok(stream) => Ok(Ok(stream)),
            Err(russh::Error::ChannelOpenFailure(reason)) => Ok(Err(reason)),
            Err(error) => Err(error.into()),
        }
    }
}

fn timeout_error(limit: Duration) -> Error {
    Error::network(format!("timed out: no answer within {} s", limit.as_secs()))
}

/// Returns the semaphore that limits this process's concurrent logins to one server.
fn login_semaphore(hop: &Hop) -> Arc<Semaphore> {
    static SEMAPHORES: Mutex<BTreeMap<String, Weak<Semaphore>>> = Mutex::new(BTreeMap::new());
    let mut semaphores = SEMAPHORES.lock();
    semaphores.retain(|_, semaphore| semaphore.strong_count() > 0);
    // Behind different proxies, one address means different servers.
    let server = format!("{} {:?} {:?}", hop.address(), hop.jumps, hop.proxy_command);
    let semaphore = semaphores.get(&server).and_then(Weak::upgrade);
    let semaphore = semaphore.unwrap_or_else(|| Arc::new(Semaphore::new(MAX_CONCURRENT_LOGINS)));
    semaphores.insert(server, Arc::downgrade(&semaphore));
    semaphore
}

fn config(hop: &Hop, host_keys: Preferred) -> Config {
    let ciphers = [cipher::AES_128_GCM, cipher::AES_256_GCM];
    // russh leaves these out, but a server in FIPS mode has no Curve25519.
    let nist = [kex::ECDH_SHA2_NISTP256, kex::ECDH_SHA2_NISTP384, kex::ECDH_SHA2_NISTP521];
    let curve25519 = [kex::CURVE25519, kex::CURVE25519_PRE_RFC_8731];
    let others = host_keys.kex.iter().filter(|kex| !curve25519.contains(kex)).copied();
    Config {
        preferred: Preferred {
            cipher: (ciphers.iter())
                .chain(host_keys.cipher.iter().filter(|cipher| !ciphers.contains(cipher)))
                .copied()
                .collect(),
            kex: curve25519.into_iter().chain(nist).chain(others).collect(),
            ..host_keys
        },
        window_size: 16 << 20,
        keepalive_interval: Some(hop.silence_timeout / 3),
        keepalive_max: 2,
        // This timeout is needed because keepalives stop while a write is blocked.
        inactivity_timeout: Some(hop.connect_timeout.max(LOGIN_TIMEOUT) + Duration::from_secs(1)),
        ..Config::default()
    }
}
