//! The outside as one call meets it: overheard, and perhaps spoilt.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use schedhost_core::{
    Fault,
    access::{CloudIo, Output, Pairs, Request, Response},
};
use serde_json::json;

use super::recording::{Ask, Exchange, Reply};

/// What stands in for a good reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    Silence,
    /// With a page of HTML. A program fails instead.
    BadGateway,
    /// With JSON that has none of the expected fields.
    ServerError,
    /// A proxy's page, with the status of a success.
    Portal,
    Unauthorized,
    /// The host finds no key to send.
    NoKey,
}

/// A mishap for the requests of these numbers.
pub type Spoiling = (Mishap, std::ops::Range<usize>);

pub struct Line {
    /// Without it, replies come from `Log::unspent`.
    live: Option<Arc<dyn CloudIo>>,
    account: Pairs,
    spoiling: Option<Spoiling>,
    log: Mutex<Log>,
}

#[derive(Default)]
pub struct Log {
    pub exchanges: Vec<Exchange>,
    /// The recorded exchanges that have not been asked for.
    pub unspent: Vec<Exchange>,
    /// The first request that no reply is recorded for.
    pub stray: Option<Ask>,
}

impl Line {
    pub fn live(cloud_io: Arc<dyn CloudIo>) -> Self {
        Self { live: Some(cloud_io), account: Vec::new(), spoiling: None, log: Mutex::default() }
    }

    pub fn recorded(unspent: Vec<Exchange>, account: Pairs, spoiling: Option<Spoiling>) -> Self {
        Self { live: None, account, spoiling, log: Mutex::new(Log { unspent, ..Log::default() }) }
    }

    pub fn take_log(&self) -> Log {
        std::mem::take(&mut self.log())
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn overhear<T>(&self, ask: Ask, outcome: &Result<T, Fault>, good: impl FnOnce(&T) -> Reply) {
        let reply = outcome.as_ref().map_or_else(|fault| Reply::Fault(fault.clone()), good);
        self.log().exchanges.push(Exchange { ask, reply });
    }

    fn replay(&self, ask: Ask) -> Reply {
        let mut log = self.log();
        let position = log.unspent.iter().position(|exchange| exchange.ask == ask);
        let recorded = position.map(|at| log.unspent.remove(at).reply);
        let due = self.spoiling.as_ref().filter(|(_, span)| span.contains(&log.exchanges.len()));
        let reply =
            due.map(|(mishap, _)| mishap.reply_to(&ask)).or(recorded).unwrap_or_else(|| {
                log.stray.get_or_insert_with(|| ask.clone());
                Mishap::Silence.reply_to(&ask)
            });
        log.exchanges.push(Exchange { ask, reply: reply.clone() });
        reply
    }
}

impl CloudIo for Line {
    fn send(&self, request: Request, patience: Duration) -> Result<Response, Fault> {
        let ask = Ask::of(&request);
        let Some(live) = &self.live else { return self.replay(ask).into_response() };
        let outcome = live.send(request, patience);
        self.overhear(ask, &outcome, Reply::of);
        outcome
    }

    fn account(&self) -> Result<Pairs, Fault> {
        self.live.as_ref().map_or_else(|| Ok(self.account.clone()), |live| live.account())
    }

    fn run(&self, command: &str, values: Pairs, patience: Duration) -> Result<Output, Fault> {
        let ask = Ask::Run { run: command.into(), values: values.iter().cloned().collect() };
        let Some(live) = &self.live else { return self.replay(ask).into_output() };
        let outcome = live.run(command, values, patience);
        self.overhear(ask, &outcome, |output| Reply::Run(output.clone()));
        outcome
    }
}

impl Mishap {
    fn reply_to(self, ask: &Ask) -> Reply {
        let page = |status, title| Reply::Http {
            status,
            headers: vec![("content-type".into(), "text/html".into())],
            body: format!("<html><h1>{title}</h1></html>").into(),
        };
        let error = |status, message| Reply::Http {
            status,
            headers: vec![("content-type".into(), "application/json".into())],
            body: json!({ "error": { "code": status, "message": message } }),
        };
        match (self, ask) {
            (Self::Silence, _) => Reply::Fault(Fault::Unknown("no reply came".into())),
            (Self::NoKey, _) => Reply::Fault(Fault::Denied("no key was found".into())),
            (_, Ask::Run { .. }) => {
                Reply::Run(Output { code: 1, stdout: String::new(), stderr: "it failed".into() })
            }
            (Self::BadGateway, _) => page(502, "Bad Gateway"),
            (Self::Portal, _) => page(200, "Sign in to this network"),
            (Self::ServerError, _) => error(500, "Internal error"),
            (Self::Unauthorized, _) => error(401, "Invalid credentials"),
        }
    }
}
