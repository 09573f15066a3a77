//! Implements the `http` and `exec` imports, and enforces the timeouts of a call that uses them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use schedhost_core::{
    Fault,
    access::{CloudIo, Output, Pairs, Request, Response},
};
use wasmtime::{
    Store, UpdateDeadline,
    component::{HasSelf, Linker},
};

use crate::{
    bindings::cloud::schedhost::plugin::{exec, faults, http},
    guest::Context,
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
    pub has_sent: bool,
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

    pub fn link(linker: &mut Linker<Context>) -> wasmtime::Result<()> {
        http::add_to_linker::<_, HasSelf<_>>(linker, |context| context)?;
        exec::add_to_linker::<_, HasSelf<_>>(linker, |context| context)
    }

    /// Installs this state in the store. From then on, its timeouts are checked on every tick and
    /// decide when the adapter is stopped.
    pub fn begin(self, store: &mut Store<Context>) {
        store.data_mut().call_state = Some(self);
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(|store| {
            if let Some(state) = &store.data().call_state {
                state.time_left()?;
            }
            Ok(UpdateDeadline::Continue(1))
        });
    }

    fn time_left(&self) -> Result<Duration, TimedOut> {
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

impl Context {
    fn call_state(&mut self) -> Result<&mut CallState, Fault> {
        let why = "an adapter may not use http or exec in configure or get-terms";
        self.call_state.as_mut().ok_or_else(|| Fault::Invalid(why.to_owned()))
    }
}

impl http::Host for Context {
    fn send(&mut self, request: http::Request) -> Result<http::Response, faults::Fault> {
        let http::Request { method, url, headers, body } = request;
        let request = Request { method, url, headers, body };
        let Response { status, headers, body } = self
            .call_state()?
            .timed_io_with_effects(|cloud_io, timeout| cloud_io.send(request, timeout))?;
        Ok(http::Response { status, headers, body })
    }

    fn account(&mut self) -> Result<Pairs, faults::Fault> {
        Ok(self.call_state()?.timed_io(|cloud_io, _| cloud_io.account())?)
    }
}

impl exec::Host for Context {
    fn run(&mut self, command: String, values: Pairs) -> Result<exec::Output, faults::Fault> {
        let Output { code, stdout, stderr } = self
            .call_state()?
            .timed_io_with_effects(|cloud_io, timeout| cloud_io.run(&command, values, timeout))?;
        Ok(exec::Output { code, stdout, stderr })
    }
}

impl From<Fault> for faults::Fault {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Unavailable(why) => Self::Unavailable(why),
            Fault::Busy(why) => Self::Busy(why),
            Fault::Denied(why) => Self::Denied(why),
            Fault::Invalid(why) => Self::Invalid(why),
            Fault::Unknown(why) => Self::Unknown(why),
        }
    }
}
