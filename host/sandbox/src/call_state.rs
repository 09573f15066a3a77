//! Performs the I/O of one call to a cloud adapter, within the limits on that call.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use schedhost_core::{
    Fault,
    access::{CloudIo, Output, Pairs, Request, Response},
};

const MAX_REQUESTS: usize = 500;

/// The cloud I/O, the timers and the request count of one call to a cloud adapter.
pub struct CallState {
    cloud_io: Arc<dyn CloudIo>,
    started: Instant,
    /// The limit on the time that the adapter spends computing.
    compute_timeout: Duration,
    /// The limit on the whole call, including the time spent waiting for I/O.
    call_timeout: Duration,
    waited: Duration,
    requests: usize,
    has_sent: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("timed out after {0:?}")]
pub struct TimedOut(pub Duration);

impl CallState {
    pub fn new(
        cloud_io: Arc<dyn CloudIo>,
        compute_timeout: Duration,
        call_timeout: Duration,
    ) -> Self {
        Self {
            cloud_io,
            started: Instant::now(),
            compute_timeout,
            call_timeout,
            waited: Duration::ZERO,
            requests: 0,
            has_sent: false,
        }
    }

    pub fn send(&mut self, request: Request) -> Result<Response, Fault> {
        self.timed_io_with_effects(|cloud_io, timeout| cloud_io.send(request, timeout))
    }

    pub fn account(&mut self) -> Result<Pairs, Fault> {
        self.timed_io(|cloud_io, _| cloud_io.account())
    }

    pub fn run(&mut self, command: &str, values: Pairs) -> Result<Output, Fault> {
        self.timed_io_with_effects(|cloud_io, timeout| cloud_io.run(command, values, timeout))
    }

    /// Returns whether a request may have reached the provider, or a program may have run.
    pub fn has_sent(&self) -> bool {
        self.has_sent
    }

    /// Returns the time until the whole call times out, or the timeout that has passed.
    pub fn time_left(&self) -> Result<Duration, TimedOut> {
        let elapsed = self.started.elapsed();
        if elapsed.saturating_sub(self.waited) > self.compute_timeout {
            return Err(TimedOut(self.compute_timeout));
        }
        self.call_timeout.checked_sub(elapsed).ok_or(TimedOut(self.call_timeout))
    }

    fn timed_io<T>(
        &mut self,
        operation: impl FnOnce(&dyn CloudIo, Duration) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.requests += 1;
        let refusal = if self.has_sent { Fault::Unknown } else { Fault::Busy };
        if self.requests > MAX_REQUESTS {
            return Err(refusal(format!(
                "the adapter made over {MAX_REQUESTS} requests in a call"
            )));
        }
        let timeout = self.time_left().map_err(|timed_out| refusal(timed_out.to_string()))?;
        let started = Instant::now();
        let result = operation(&*self.cloud_io, timeout);
        self.waited += started.elapsed();
        result
    }

    /// Performs I/O that can have side effects, and records whether it may have had any.
    fn timed_io_with_effects<T>(
        &mut self,
        operation: impl FnOnce(&dyn CloudIo, Duration) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let result = self.timed_io(operation);
        self.has_sent |= matches!(result, Ok(_) | Err(Fault::Unknown(_)));
        result
    }
}
