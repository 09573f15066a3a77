//! A machine's connections, which grow in number as its server's limits require.

use std::{
    fmt,
    sync::{Arc, Mutex, PoisonError},
};

use russh::ChannelOpenFailure;
use tokio::time::Instant;

use crate::{
    Answers, Environment, Error, Rented, Stream, Target, hop::Hop, link::Link, rented::no_route,
};

/// A way into one machine. Dropping it closes it, and ends its streams.
///
/// It logs in again, with the settings and answers that it was opened with, when the server
/// allows no more sessions or the connection was lost.
pub struct Connection {
    jumps: Vec<Hop>,
    machine: Hop,
    password: Option<String>,
    answers: Answers,
    commands: Pool,
    /// Apart from commands, which a browser that stops reading must not hold up.
    tunnels: Pool,
    /// Held while logging in, so that a burst of callers adds only the links that it needs.
    /// Callers that queued behind a failure share it, instead of each waiting it out in turn.
    last_failure: tokio::sync::Mutex<Option<(Instant, Error)>>,
}

#[derive(Default)]
struct Pool(Mutex<Vec<Arc<Link>>>);

impl Connection {
    /// Connects and logs in. `password` is for the machine itself, never for a jump host.
    pub async fn open(
        target: &Target,
        password: Option<&str>,
        answers: &Answers,
    ) -> Result<Self, Error> {
        Self::open_in(&Environment::current(), target, password, answers).await
    }

    #[doc(hidden)]
    pub async fn open_in(
        env: &Environment,
        target: &Target,
        password: Option<&str>,
        answers: &Answers,
    ) -> Result<Self, Error> {
        let (jumps, machine) = target.route(env).await?;
        Self::by_way_of(jumps, machine, password, answers).await
    }

    /// Logs in by the first route that works. It never asks a question.
    pub async fn open_rented(rented: &Rented) -> Result<Self, Error> {
        rented.pin_given_keys()?;
        let mut failures = Vec::new();
        for route in &rented.routes {
            let open = async {
                Self::by_way_of(Vec::new(), rented.hop(route)?, None, &Answers::default()).await
            };
            match open.await {
                Ok(connection) => return Ok(connection),
                Err(error) if error.is_transient() => failures.push(error.at("SSH is not open")),
                Err(error) => failures.push(error),
            }
        }
        // A server's refusal says more than another route's silence.
        Err(failures.into_iter().min_by_key(Error::is_transient).unwrap_or_else(no_route))
    }

    async fn by_way_of(
        jumps: Vec<Hop>,
        machine: Hop,
        password: Option<&str>,
        answers: &Answers,
    ) -> Result<Self, Error> {
        let connection = Self {
            jumps,
            machine,
            password: password.map(str::to_owned),
            answers: answers.clone(),
            commands: Pool::default(),
            tunnels: Pool::default(),
            last_failure: tokio::sync::Mutex::default(),
        };
        connection.commands.add(connection.dial().await?);
        Ok(connection)
    }

    /// Has the login shell run `command`. The stream is its stdin and stdout; stderr is logged.
    pub async fn exec(&self, command: &str) -> Result<Stream, Error> {
        let asked = Instant::now();
        let here = |error: Error| error.at(&self.machine);
        let mut full = Vec::new();
        let mut turn = None;
        loop {
            // Only the server knows whether a link has room: a session outlasts its channel.
            while let Some(link) = self.commands.newest_except(&full) {
                match link.exec(command).await.map_err(here)? {
                    Ok(stream) => return Ok(stream),
                    Err(_) => full.push(link),
                }
            }
            let Some(last_failure) = turn.as_deref_mut() else {
                turn = Some(self.last_failure.lock().await);
                continue;
            };
            let link = self.dial_again(asked, last_failure).await?;
            let stream = link.exec(command).await.map_err(here)?.map_err(|_| {
                here(Error::permanent("the server allows no session; raise its MaxSessions"))
            })?;
            self.commands.add(link);
            return Ok(stream);
        }
    }

    /// Connects to `port` on the machine's loopback.
    pub async fn tunnel(&self, port: u16) -> Result<Stream, Error> {
        let opened = self.tunnel_link().await?.forward("localhost", port).await;
        let explain = |refusal| match refusal {
            ChannelOpenFailure::AdministrativelyProhibited => Error::permanent(format!(
                "the server forbids forwarding to port {port}; \
                 see AllowTcpForwarding and PermitOpen in its sshd_config"
            )),
            _ => Error::permanent(format!(
                "nothing listens on port {port} there; start the program that serves it"
            )),
        };
        opened.and_then(|opened| opened.map_err(explain)).map_err(|error| error.at(&self.machine))
    }

    async fn tunnel_link(&self) -> Result<Arc<Link>, Error> {
        let asked = Instant::now();
        let mut last_failure = self.last_failure.lock().await;
        match self.tunnels.newest_except(&[]) {
            Some(link) => Ok(link),
            None => Ok(self.tunnels.add(self.dial_again(asked, &mut last_failure).await?)),
        }
    }

    async fn dial_again(
        &self,
        asked: Instant,
        last_failure: &mut Option<(Instant, Error)>,
    ) -> Result<Link, Error> {
        match last_failure {
            Some((failed, error)) if *failed > asked => Err(error.clone()),
            _ => {
                self.dial().await.inspect_err(|e| *last_failure = Some((Instant::now(), e.clone())))
            }
        }
    }

    /// A login's future is large, and unboxed it would be part of every command's.
    async fn dial(&self) -> Result<Link, Error> {
        let mut link = None;
        for jump in &self.jumps {
            let opened = Box::pin(Link::open(jump, link, None, &self.answers)).await;
            let place = format!("jump host {jump} on the way to {}", self.machine.alias);
            link = Some(opened.map_err(|error| error.at(place))?);
        }
        let password = self.password.as_deref();
        let opened = Box::pin(Link::open(&self.machine, link, password, &self.answers)).await;
        opened.map_err(|error| match self.jumps.last() {
            Some(jump) => error.at(format!("{} behind {}", self.machine, jump.alias)),
            None => error.at(&self.machine),
        })
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection to {}", self.machine)
    }
}

impl Pool {
    fn add(&self, link: Link) -> Arc<Link> {
        let link = Arc::new(link);
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::clone(&link));
        link
    }

    fn newest_except(&self, tried: &[Arc<Link>]) -> Option<Arc<Link>> {
        let mut links = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        links.retain(|link| !link.is_closed());
        links.iter().rfind(|link| !tried.iter().any(|old| Arc::ptr_eq(old, link))).cloned()
    }
}
