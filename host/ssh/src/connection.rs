//! Pools the SSH connections to one machine, and opens more as the server's limits require.

use std::{fmt, sync::Arc};

use parking_lot::Mutex;
use russh::ChannelOpenFailure;
use tokio::time::Instant;

use crate::{
    Answers, Environment, Error, Rented, Stream, Target, hop::Hop, link::Link, rented::no_route,
};

/// A pool of SSH connections to one machine. Dropping it closes them and ends their streams.
///
/// It logs in again, with the settings and answers that it was opened with, when the server
/// allows no more sessions or the connection was lost.
pub struct Connection {
    jumps: Vec<Hop>,
    machine: Hop,
    password: Option<String>,
    answers: Answers,
    commands: Pool,
    /// Tunnels have their own pool, so that a browser that stops reading cannot block commands.
    tunnels: Pool,
    /// The most recent login failure. The lock is held during a login, so that a burst of callers
    /// adds only the links that it needs. Callers that were queued during a failed login share its
    /// error, instead of each waiting for a timeout in turn.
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
        Self::open_through(jumps, machine, password, answers).await
    }

    /// Logs in by the first route that works. It never asks a question.
    pub async fn open_rented(rented: &Rented) -> Result<Self, Error> {
        rented.pin_provider_keys()?;
        let mut failures = Vec::new();
        for route in &rented.routes {
            let open = async {
                Self::open_through(Vec::new(), rented.hop(route)?, None, &Answers::default()).await
            };
            match open.await {
                Ok(connection) => return Ok(connection),
                Err(error) if error.is_transient() => failures.push(error.at("SSH is not open")),
                Err(error) => failures.push(error),
            }
        }
        // A server's refusal is more informative than another route's timeout, so it is preferred.
        Err(failures.into_iter().min_by_key(Error::is_transient).unwrap_or_else(no_route))
    }

    async fn open_through(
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

    /// Runs `command` in the login shell. The stream is its stdin and stdout, and stderr is logged.
    pub async fn exec(&self, command: &str) -> Result<Stream, Error> {
        let requested_at = Instant::now();
        let at_machine = |error: Error| error.at(&self.machine);
        let mut full_links = Vec::new();
        let mut login_guard = None;
        loop {
            // Only the server knows whether a link has a free session, because a session outlasts
            // its channel.
            while let Some(link) = self.commands.newest_except(&full_links) {
                match link.exec(command).await.map_err(at_machine)? {
                    Ok(stream) => return Ok(stream),
                    Err(_) => full_links.push(link),
                }
            }
            let Some(last_failure) = login_guard.as_deref_mut() else {
                login_guard = Some(self.last_failure.lock().await);
                continue;
            };
            let link = self.redial(requested_at, last_failure).await?;
            let stream = link.exec(command).await.map_err(at_machine)?.map_err(|_| {
                at_machine(Error::permanent("the server allows no session; raise its MaxSessions"))
            })?;
            self.commands.add(link);
            return Ok(stream);
        }
    }

    /// Returns whether every connection for commands has ended, so that the next needs a login.
    pub fn is_lost(&self) -> bool {
        self.commands.newest_except(&[]).is_none()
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
        let requested_at = Instant::now();
        let mut last_failure = self.last_failure.lock().await;
        match self.tunnels.newest_except(&[]) {
            Some(link) => Ok(link),
            None => {
                let link = self.redial(requested_at, &mut last_failure).await?;
                Ok(self.tunnels.add(link))
            }
        }
    }

    async fn redial(
        &self,
        requested_at: Instant,
        last_failure: &mut Option<(Instant, Error)>,
    ) -> Result<Link, Error> {
        match last_failure {
            Some((failed, error)) if *failed > requested_at => Err(error.clone()),
            _ => {
                let result = self.dial().await;
                if let Err(error) = &result {
                    *last_failure = Some((Instant::now(), error.clone()));
                }
                result
            }
        }
    }

    /// Logs in through each jump host and then to the machine. A login's future is boxed because it
    /// is large, and would otherwise be part of every command's future.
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
        self.0.lock().push(Arc::clone(&link));
        link
    }

    fn newest_except(&self, tried: &[Arc<Link>]) -> Option<Arc<Link>> {
        let mut links = self.0.lock();
        links.retain(|link| !link.is_closed());
        links.iter().rfind(|link| !tried.iter().any(|old| Arc::ptr_eq(old, link))).cloned()
    }
}
