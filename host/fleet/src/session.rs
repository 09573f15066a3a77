//! Manages one connection to a machine, and the shells that are kept open on it.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use tokio::{
    io::AsyncRead,
    sync::{Mutex, Semaphore, watch},
};

use crate::{
    error::TryError,
    shell::{Shell, Sink},
    transport::{Duplex, Transport},
};

/// The most that a command may print, unless it is a download.
const MAX_OUTPUT: u64 = 32 << 20;
/// The smallest transfer whose rate says something about the connection.
const MIN_MEASURED_BYTES: u64 = 1 << 20;

/// A kind of work. Each lane has its own share of shells, so that no transfer delays a poll or a
/// kill. With the shells of the wake FIFO and the lease, they total sshd's default of ten sessions.
#[derive(Clone, Copy)]
pub(crate) enum Lane {
    Quick,
    Transfer,
    /// Commands that may work for long without any output, such as copying a project.
    Slow,
}

impl Lane {
    const SHELLS: [usize; 3] = [2, 4, 2];

    pub fn stall_timeout(self) -> Duration {
        Duration::from_secs(match self {
            Self::Quick => 60,
            Self::Transfer => 120,
            Self::Slow => 3600,
        })
    }
}

pub(crate) struct Session {
    transport: Transport,
    idle: Mutex<Vec<Shell>>,
    lanes: [Semaphore; 3],
    /// The reason why the session became unusable, once it has.
    broken: watch::Sender<Option<String>>,
    /// The fastest recent transfer, in bytes a second.
    best_rate: AtomicU64,
}

impl Session {
    pub fn new(transport: Transport) -> Self {
        Self {
            transport,
            idle: Mutex::default(),
            lanes: Lane::SHELLS.map(Semaphore::new),
            broken: watch::Sender::new(None),
            best_rate: AtomicU64::new(0),
        }
    }

    pub async fn new_shell(&self) -> Result<Shell, TryError> {
        Shell::start(self.transport.sh().await?, Lane::Quick.stall_timeout()).await
    }

    /// Connects to a port on the machine's loopback interface.
    pub async fn tunnel(&self, port: u16) -> Result<Box<dyn Duplex>, String> {
        self.transport.tunnel(port).await
    }

    pub async fn run(&self, lane: Lane, script: &str) -> Result<Vec<u8>, TryError> {
        let mut output = Vec::new();
        self.copy(lane, script, Sink { writer: &mut output, limit: MAX_OUTPUT }).await?;
        Ok(output)
    }

    pub async fn copy(&self, lane: Lane, script: &str, sink: Sink<'_>) -> Result<(), TryError> {
        self.run_in_lane(lane, async {
            let mut shell = self.take_shell().await?;
            let began = Instant::now();
            let before = shell.received();
            let result = shell.run(script, sink, lane.stall_timeout()).await?;
            self.measure(shell.received() - before, began);
            self.idle.lock().await.push(shell);
            Ok(result?)
        })
        .await
    }

    pub async fn feed(
        &self,
        script: &str,
        payload: impl AsyncRead + Unpin,
        length: u64,
    ) -> Result<(), TryError> {
        self.run_in_lane(Lane::Transfer, async {
            let mut shell = self.take_shell().await?;
            let began = Instant::now();
            shell.feed(script, payload, length, Lane::Transfer.stall_timeout()).await?;
            self.measure(length, began);
            self.idle.lock().await.push(shell);
            Ok(())
        })
        .await
    }

    /// Returns the best rate of a large transfer since the last call, in megabits a second.
    pub fn take_best_rate(&self) -> Option<f64> {
        let rate = self.best_rate.swap(0, Ordering::Relaxed);
        (rate > 0).then_some(rate as f64 * 8e-6)
    }

    fn measure(&self, bytes: u64, began: Instant) {
        if bytes >= MIN_MEASURED_BYTES {
            let rate = bytes as f64 / began.elapsed().as_secs_f64();
            self.best_rate.fetch_max(rate as u64, Ordering::Relaxed);
        }
    }

    pub fn is_broken(&self) -> bool {
        self.broken.borrow().is_some()
    }

    /// Waits until the session is unusable, and returns the reason.
    pub async fn broken(&self) -> String {
        let mut broken = self.broken.subscribe();
        broken.wait_for(Option::is_some).await.ok().and_then(|why| why.clone()).unwrap_or_default()
    }

    pub fn mark_broken(&self, why: &str) {
        self.broken.send_modify(|known| *known = known.take().or_else(|| Some(why.to_owned())));
    }

    async fn take_shell(&self) -> Result<Shell, TryError> {
        let idle = self.idle.lock().await.pop();
        match idle {
            Some(shell) => Ok(shell),
            None => self.new_shell().await,
        }
    }

    /// Runs `work` in its lane. One lost shell ends the session and all other work on it.
    async fn run_in_lane(
        &self,
        lane: Lane,
        work: impl Future<Output = Result<(), TryError>>,
    ) -> Result<(), TryError> {
        let in_lane = async {
            let _permit = self.lanes[lane as usize].acquire().await;
            work.await
        };
        let outcome = tokio::select! {
            biased;
            why = self.broken() => Err(TryError::Link(why)),
            outcome = in_lane => outcome,
        };
        if let Err(TryError::Link(why)) = &outcome {
            self.mark_broken(why);
        }
        outcome
    }
}
