//! The `http` and `exec` imports, and the clocks of a call that uses them.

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

/// One call's dealings with the outside.
pub struct CallState {
    cloud_io: Arc<dyn CloudIo>,
    began: Instant,
    /// The limit on the adapter's own computing.
    own_time: Duration,
    /// The limit on that and its waiting together.
    wall_time: Duration,
    waited: Duration,
    requests: usize,
    pub has_sent: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("the limit of {0:?} has passed")]
pub struct TimedOut(pub Duration);

impl CallState {
    pub fn new(cloud_io: Arc<dyn CloudIo>, own_time: Duration, wall_time: Duration) -> Self {
        let (began, waited) = (Instant::now(), Duration::ZERO);
        Self { cloud_io, began, own_time, wall_time, waited, requests: 0, has_sent: false }
    }

    pub fn link(linker: &mut Linker<Context>) -> wasmtime::Result<()> {
        http::add_to_linker::<_, HasSelf<_>>(linker, |context| context)?;
        exec::add_to_linker::<_, HasSelf<_>>(linker, |context| context)
    }

    /// From here on this visit's clocks, looked at every tick, decide when the adapter is stopped.
    pub fn begin(self, store: &mut Store<Context>) {
        store.data_mut().visit = Some(self);
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(|store| {
            store.data().visit.as_ref().map(Self::time_left).transpose()?;
            Ok(UpdateDeadline::Continue(1))
        });
    }

    fn time_left(&self) -> Result<Duration, TimedOut> {
        let elapsed = self.began.elapsed();
        if elapsed.saturating_sub(self.waited) > self.own_time {
            return Err(TimedOut(self.own_time));
        }
        self.wall_time.checked_sub(elapsed).ok_or(TimedOut(self.wall_time))
    }

    fn wait_for<T>(
        &mut self,
        errand: impl FnOnce(&dyn CloudIo, Duration) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.requests += 1;
        let refusal = if self.has_sent { Fault::Unknown } else { Fault::Busy };
        if self.requests > MAX_REQUESTS {
            return Err(refusal(format!(
                "the adapter made over {MAX_REQUESTS} requests in a call"
            )));
        }
        let patience = self.time_left().map_err(|overdue| refusal(overdue.to_string()))?;
        let began = Instant::now();
        let result = errand(&*self.cloud_io, patience);
        self.waited += began.elapsed();
        result
    }

    fn act<T>(
        &mut self,
        errand: impl FnOnce(&dyn CloudIo, Duration) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let result = self.wait_for(errand);
        self.has_sent |= matches!(result, Ok(_) | Err(Fault::Unknown(_)));
        result
    }
}

impl Context {
    fn visit(&mut self) -> Result<&mut CallState, Fault> {
        let why = "an adapter may not use http or exec in configure or get-terms";
        self.visit.as_mut().ok_or_else(|| Fault::Invalid(why.to_owned()))
    }
}

impl http::Host for Context {
    fn send(&mut self, request: http::Request) -> Result<http::Response, faults::Fault> {
        let http::Request { method, url, headers, body } = request;
        let request = Request { method, url, headers, body };
        let Response { status, headers, body } =
            self.visit()?.act(|cloud_io, patience| cloud_io.send(request, patience))?;
        Ok(http::Response { status, headers, body })
    }

    fn account(&mut self) -> Result<Pairs, faults::Fault> {
        Ok(self.visit()?.wait_for(|cloud_io, _| cloud_io.account())?)
    }
}

impl exec::Host for Context {
    fn run(&mut self, command: String, values: Pairs) -> Result<exec::Output, faults::Fault> {
        let Output { code, stdout, stderr } =
            self.visit()?.act(|cloud_io, patience| cloud_io.run(&command, values, patience))?;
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
