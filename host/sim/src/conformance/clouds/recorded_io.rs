//! The cloud I/O for one adapter call. It records live requests, or replays recorded ones, and can
//! inject faults into a replay.

use std::{sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use schedhost_core::{
    Fault,
    access::{CloudIo, Output, Pairs, Request, Response},
};
use serde_json::json;

use super::recording::{Exchange, RecordedRequest, Reply};

/// A fault that is injected in place of a successful reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InjectedFault {
    NoReply,
    /// A 502 with an HTML page. For a command, the program fails instead.
    BadGateway,
    /// A 500 with JSON that has none of the expected fields.
    ServerError,
    /// A proxy's page, with the status of a success.
    CaptivePortal,
    Unauthorized,
    /// The host finds no key to send.
    NoKey,
}

/// A fault, and the indexes of the requests whose replies it replaces.
pub type Injection = (InjectedFault, std::ops::Range<usize>);

pub struct RecordedIo {
    /// The real cloud I/O. If there is none, replies come from `ExchangeLog::unused`.
    live: Option<Arc<dyn CloudIo>>,
    account: Pairs,
    injection: Option<Injection>,
    log: Mutex<ExchangeLog>,
}

#[derive(Default)]
pub struct ExchangeLog {
    pub exchanges: Vec<Exchange>,
    /// The recorded exchanges that have not been asked for.
    pub unused: Vec<Exchange>,
    /// The first request that no reply is recorded for.
    pub unrecorded: Option<RecordedRequest>,
}

impl RecordedIo {
    pub fn live(cloud_io: Arc<dyn CloudIo>) -> Self {
        Self { live: Some(cloud_io), account: Vec::new(), injection: None, log: Mutex::default() }
    }

    pub fn recorded(unused: Vec<Exchange>, account: Pairs, injection: Option<Injection>) -> Self {
        Self {
            live: None,
            account,
            injection,
            log: Mutex::new(ExchangeLog { unused, ..ExchangeLog::default() }),
        }
    }

    pub fn take_log(&self) -> ExchangeLog {
        std::mem::take(&mut self.log())
    }

    fn log(&self) -> MutexGuard<'_, ExchangeLog> {
        self.log.lock()
    }

    fn record_exchange<T>(
        &self,
        ask: RecordedRequest,
        outcome: &Result<T, Fault>,
        to_reply: impl FnOnce(&T) -> Reply,
    ) {
        let reply = outcome.as_ref().map_or_else(|fault| Reply::Fault(fault.clone()), to_reply);
        self.log().exchanges.push(Exchange { ask, reply });
    }

    fn replay(&self, ask: RecordedRequest) -> Reply {
        let mut log = self.log();
        let matching = log.unused.extract_if(.., |exchange| exchange.ask == ask).next();
        let recorded = matching.map(|exchange| exchange.reply);
        let injected =
            self.injection.as_ref().filter(|(_, span)| span.contains(&log.exchanges.len()));
        let reply = match (injected, recorded) {
            (Some((fault, _)), _) => fault.reply_to(&ask),
            (None, Some(reply)) => reply,
            (None, None) => {
                log.unrecorded.get_or_insert_with(|| ask.clone());
                InjectedFault::NoReply.reply_to(&ask)
            }
        };
        log.exchanges.push(Exchange { ask, reply: reply.clone() });
        reply
    }
}

impl CloudIo for RecordedIo {
    fn send(&self, request: Request, timeout: Duration) -> Result<Response, Fault> {
        let ask = RecordedRequest::of(&request);
        let Some(live) = &self.live else { return self.replay(ask).into_response() };
        let outcome = live.send(request, timeout);
        self.record_exchange(ask, &outcome, Reply::of);
        outcome
    }

    fn account(&self) -> Result<Pairs, Fault> {
        self.live.as_ref().map_or_else(|| Ok(self.account.clone()), |live| live.account())
    }

    fn run(&self, command: &str, values: Pairs, timeout: Duration) -> Result<Output, Fault> {
        let ask =
            RecordedRequest::Run { run: command.into(), values: values.iter().cloned().collect() };
        let Some(live) = &self.live else { return self.replay(ask).into_output() };
        let outcome = live.run(command, values, timeout);
        self.record_exchange(ask, &outcome, |output| Reply::Run(output.clone()));
        outcome
    }
}

impl InjectedFault {
    fn reply_to(self, ask: &RecordedRequest) -> Reply {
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
            (Self::NoReply, _) => Reply::Fault(Fault::Unknown("no reply came".into())),
            (Self::NoKey, _) => Reply::Fault(Fault::Denied("no key was found".into())),
            (_, RecordedRequest::Run { .. }) => {
                Reply::Run(Output { code: 1, stdout: String::new(), stderr: "it failed".into() })
            }
            (Self::BadGateway, _) => page(502, "Bad Gateway"),
            (Self::CaptivePortal, _) => page(200, "Sign in to this network"),
            (Self::ServerError, _) => error(500, "Internal error"),
            (Self::Unauthorized, _) => error(401, "Invalid credentials"),
        }
    }
}
