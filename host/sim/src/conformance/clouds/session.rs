//! Makes calls to the adapter, live or from a recording, and keeps a record of them.

use std::{
    sync::{Arc, atomic::Ordering},
    thread,
    time::{Duration, Instant},
};

use schedhost_core::{CloudCall, CloudReply, Fault, Instance, LABEL_PREFIX, Timestamp};
use schedhost_sandbox::{CallParams, Cloud, Problem};

use super::{
    Live, Provider, Recording,
    recorded_io::{ExchangeLog, Injection, RecordedIo},
    recording::{Call, Exchange, Reply},
};
use crate::conformance::{ANSWERS, Failure, Report, Rule, Subject, report::Violation};

/// This key is well formed, but its bytes spell a sentence, so nobody has its private half.
const PUBLIC_KEY: &str = "ssh-ed25519 \
    AAAAC3NzaC1lZDI1NTE5AAAAIHNjaGVkaG9zdCBjb25mb3JtYW5jZTogbm8gb3duZXIu conformance";
const MIN_PAUSE: Duration = Duration::from_millis(300);
const MAX_PAUSE: Duration = Duration::from_secs(10);

/// Orders expire after this long, so that their machines end even if the test itself is killed.
const LIFETIME: Duration = Duration::from_mins(45);
/// The step that marks, in a recording, where the user interrupted it.
const INTERRUPTED: &str = "interrupted";

pub struct Session<'a> {
    subject: &'a Subject,
    pub report: Report,
    live: Option<Live>,
    /// Calls are added to the recording if the provider is live, and consumed from it otherwise.
    pub recording: Recording,
    ignores_interruptions: bool,
    /// Every call of the lifecycle test so far.
    pub history: Vec<CallRecord>,
}

/// One call to the adapter, with the exchanges that it caused and the adapter's answer.
#[derive(Clone)]
pub struct CallRecord {
    pub step: String,
    pub call: CloudCall,
    pub exchanges: Vec<Exchange>,
    pub answer: Result<CloudReply, Fault>,
}

/// Why the lifecycle test cannot continue.
pub enum Abort {
    /// The adapter broke this rule, and the report already has the failure.
    Broken(Rule),
    /// The provider or the recording failed, which is not the adapter's fault.
    Blocked(String),
    Interrupted,
}

impl<'a> Session<'a> {
    pub fn new(subject: &'a Subject, provider: Provider, report: Report) -> Self {
        let (live, recording) = match provider {
            Provider::Live(live) => {
                let mut fresh =
                    Recording::new(subject.settings.clone(), live.tag.clone(), live.now);
                fresh.account = live.cloud_io.account().unwrap_or_default();
                (Some(live), fresh)
            }
            Provider::Recorded(recording) => (None, *recording),
            Provider::Nobody => (None, Recording::default()),
        };
        Self { subject, report, live, recording, ignores_interruptions: false, history: Vec::new() }
    }

    pub fn end(self) -> (Report, Option<Recording>) {
        (self.report, self.live.map(|_| self.recording))
    }

    pub fn is_live(&self) -> bool {
        self.live.is_some()
    }

    pub fn now(&self) -> Timestamp {
        self.recording.now
    }

    /// Returns the prefix of this test's labels.
    pub fn prefix(&self) -> String {
        match &self.recording.rental {
            Some(rental) => rental.prefix.clone(),
            None => format!("{LABEL_PREFIX}test-{}-", self.recording.tag),
        }
    }

    /// Returns the time from an order to its machine's expiry.
    pub fn life(&self) -> Duration {
        self.recording.rental.as_ref().map_or(LIFETIME, |rental| rental.life)
    }

    /// Returns the step of the next recorded call, during a replay.
    pub fn next_step(&self) -> Option<&str> {
        self.recording.calls.first().map(|call| call.step.as_str())
    }

    pub fn is_interrupted(&self) -> bool {
        match &self.live {
            _ if self.ignores_interruptions => false,
            Some(live) => live.interrupted.load(Ordering::Relaxed),
            None => self.next_step() == Some(INTERRUPTED),
        }
    }

    /// Ignores interruptions from now on, because they must not cut the clean-up short.
    pub fn ignore_interruptions(&mut self) {
        self.ignores_interruptions = true;
    }

    /// Sets how long a step is repeated, and returns the former limit.
    pub fn replace_timeout(&mut self, timeout: Duration) -> Duration {
        match &mut self.live {
            Some(live) => std::mem::replace(&mut live.timeout, timeout),
            None => timeout,
        }
    }

    pub fn call(&mut self, step: &str, call: CloudCall) -> Result<CallRecord, Abort> {
        if self.is_interrupted() {
            if self.is_live() {
                self.recording.calls.push(Call { step: INTERRUPTED.into(), exchanges: Vec::new() });
            }
            return Err(Abort::Interrupted);
        }
        let cloud_io = match &self.live {
            Some(live) => RecordedIo::live(live.cloud_io.clone()),
            None => {
                self.next_recorded(step).ok_or_else(|| recording_mismatch(step, "is not in it"))?
            }
        };
        self.call_through(cloud_io, step, call)
    }

    /// Lists machines with an invalid key. Returns `None` if the live provider has no such key, or
    /// if the recording has no such call.
    pub fn list_with_wrong_key(&mut self) -> Result<Option<CallRecord>, Abort> {
        const STEP: &str = "list with a wrong key";
        let cloud_io = match &self.live {
            Some(live) => live.wrong_key_io.clone().map(RecordedIo::live),
            None => self.next_recorded(STEP),
        };
        match cloud_io {
            Some(cloud_io) => self.call_through(cloud_io, STEP, CloudCall::List).map(Some),
            None => Ok(None),
        }
    }

    /// Repeats a call until `is_awaited` accepts the reply, the fault is permanent, or the time
    /// runs out. A repeated poll uses the latest handle.
    pub fn repeat(
        &mut self,
        step: &str,
        mut call: CloudCall,
        is_awaited: impl Fn(&CloudReply) -> bool,
    ) -> Result<CallRecord, Abort> {
        let began = Instant::now();
        loop {
            let record = self.call(step, call.clone())?;
            let is_final = match &record.answer {
                Ok(reply) => is_awaited(reply),
                // A provider that has never answered is not worth waiting for.
                Err(Fault::Busy(_)) => self.history.len() == 1 && record.had_no_reply(),
                Err(Fault::Unknown(_)) => {
                    matches!(call, CloudCall::Create(_)) || !record.had_provider_failure()
                }
                Err(_) => true,
            };
            if is_final || !self.wait_to_repeat(step, began) {
                return Ok(record);
            }
            if let (CloudCall::Poll { handle }, Some(latest)) = (&mut call, record.instance()) {
                handle.clone_from(&latest.handle);
            }
        }
    }

    /// Pauses before a retry of the step that started at `began`, and returns whether the retry is
    /// allowed. A replay does not pause.
    pub fn wait_to_repeat(&self, step: &str, began: Instant) -> bool {
        let Some(live) = &self.live else {
            return self.is_interrupted()
                || self.recording.calls.iter().any(|call| call.step == step);
        };
        let may_repeat = began.elapsed() < live.timeout;
        if may_repeat {
            thread::sleep((began.elapsed() / 2).clamp(MIN_PAUSE, MAX_PAUSE));
        }
        may_repeat
    }

    /// Replays a successful call with a fault in place of some of its replies. Returns `None` if
    /// the call never reached those replies, or if the adapter crashed.
    pub fn replay_with_fault(
        &mut self,
        success: &CallRecord,
        injection: Injection,
    ) -> Option<CallRecord> {
        let first = injection.1.start;
        let account = self.recording.account.clone();
        let cloud_io = RecordedIo::recorded(success.exchanges.clone(), account, Some(injection));
        let (answer, ExchangeLog { exchanges, .. }) = self.call_adapter(cloud_io, &success.call);
        let record =
            self.record_answer(&success.step, success.call.clone(), exchanges, answer).ok()?;
        (record.exchanges.len() > first).then_some(record)
    }

    /// Adds a violation to the report, with the call that shows it.
    pub fn fail(&mut self, rule: Rule, record: &CallRecord, what: impl Into<String>) -> Abort {
        let case = describe(&record.step, &record.exchanges);
        self.report.fail(rule, || Failure { what: what.into(), case });
        Abort::Broken(rule)
    }

    /// Returns the call's reply. A fault breaks `rule`, unless the provider caused the fault.
    pub fn expect(&mut self, rule: Rule, record: &CallRecord) -> Result<CloudReply, Abort> {
        record.answer.clone().map_err(|fault| {
            let is_not_adapters_fault = matches!(fault, Fault::Denied(_) | Fault::Busy(_));
            if is_not_adapters_fault || record.had_provider_failure() {
                Abort::Blocked(format!("the provider failed at `{}`: {fault}", record.step))
            } else {
                self.fail(rule, record, format!("it answered {}", record.describe_answer()))
            }
        })
    }

    fn next_recorded(&mut self, step: &str) -> Option<RecordedIo> {
        let position = self.recording.calls.iter().position(|call| call.step == step)?;
        let Call { exchanges, .. } = self.recording.calls.remove(position);
        Some(RecordedIo::recorded(exchanges, self.recording.account.clone(), None))
    }

    fn call_through(
        &mut self,
        cloud_io: RecordedIo,
        step: &str,
        call: CloudCall,
    ) -> Result<CallRecord, Abort> {
        let (answer, ExchangeLog { exchanges, unused, unrecorded }) =
            self.call_adapter(cloud_io, &call);
        if self.is_live() {
            self.recording.calls.push(Call { step: step.into(), exchanges: exchanges.clone() });
        }
        if let Some(ask) = unrecorded {
            return Err(recording_mismatch(step, &format!("has no reply to {ask}")));
        }
        let record = self.record_answer(step, call, exchanges, answer)?;
        // The rest of the recording depends on every request that changed something, so the
        // adapter must send each of them.
        if let Some(Exchange { ask, .. }) = unused.iter().find(|it| !it.ask.is_read_only()) {
            return Err(recording_mismatch(
                step,
                &format!("has {ask}, which the adapter did not send"),
            ));
        }
        self.history.push(record.clone());
        Ok(record)
    }

    fn call_adapter(&self, cloud_io: RecordedIo, call: &CloudCall) -> (Answer, ExchangeLog) {
        let public_key = self.recording.rental.as_ref().map_or(PUBLIC_KEY, |it| &it.public_key);
        let mut params =
            CallParams { now: self.now(), public_key: public_key.into(), ..Default::default() };
        if let CloudCall::Create(order) = call {
            let watchdog =
                self.live.as_ref().map(|it| (it.watchdog)(order.expiry, order.unattended));
            params.watchdog = watchdog.unwrap_or(":".into());
            params.request_id = request_id(&order.label);
        }
        let cloud_io = Arc::new(cloud_io);
        let answer = Cloud::start(&self.subject.plugin, &self.subject.settings).and_then(|cloud| {
            cloud.call(cloud_io.clone(), call, &params).map_err(|failure| failure.error)
        });
        (answer.map_err(|error| error.problem), cloud_io.take_log())
    }

    fn record_answer(
        &mut self,
        step: &str,
        call: CloudCall,
        exchanges: Vec<Exchange>,
        answer: Answer,
    ) -> Result<CallRecord, Abort> {
        match answer {
            Ok(answer) => {
                self.report.pass(ANSWERS);
                Ok(CallRecord { step: step.into(), call, exchanges, answer })
            }
            Err(problem) => {
                let what = Violation::from(&problem).what;
                let case = describe(step, &exchanges);
                self.report.fail(ANSWERS, || Failure { what, case });
                Err(Abort::Broken(ANSWERS))
            }
        }
    }
}

/// The adapter's answer, or the sandbox's problem if the adapter crashed or hit a limit.
type Answer = Result<Result<CloudReply, Fault>, Problem>;

impl CallRecord {
    pub fn instance(&self) -> Option<&Instance> {
        match &self.answer {
            Ok(CloudReply::Instance(instance)) => Some(instance),
            _ => None,
        }
    }

    pub fn had_provider_failure(&self) -> bool {
        self.exchanges.iter().any(|exchange| exchange.reply.is_provider_failure())
    }

    fn had_no_reply(&self) -> bool {
        self.exchanges.iter().all(|exchange| matches!(exchange.reply, Reply::Fault(_)))
    }

    /// Describes the adapter's answer in the terms of `wit/cloud.wit`.
    pub fn describe_answer(&self) -> String {
        match &self.answer {
            Ok(CloudReply::Offers(offers)) => format!("with {} offers", offers.len()),
            Ok(CloudReply::Listing(all)) => format!("with a list of {}", all.instances.len()),
            Ok(CloudReply::Instance(it)) => format!("that it is {:?}", it.status).to_lowercase(),
            Ok(CloudReply::Done) => "that it was done".into(),
            Err(Fault::Unavailable(why)) => format!("`unavailable` ({why})"),
            Err(Fault::Busy(why)) => format!("`busy` ({why})"),
            Err(Fault::Denied(why)) => format!("`denied` ({why})"),
            Err(Fault::Invalid(why)) => format!("`invalid` ({why})"),
            Err(Fault::Unknown(why)) => format!("`unknown` ({why})"),
        }
    }
}

fn describe(step: &str, exchanges: &[Exchange]) -> Vec<String> {
    const SHOWN: usize = 8;
    let latest = &exchanges[exchanges.len().saturating_sub(SHOWN)..];
    [format!("the call: {step}")]
        .into_iter()
        .chain(latest.iter().map(Exchange::to_string))
        .collect()
}

fn recording_mismatch(step: &str, why: &str) -> Abort {
    Abort::Blocked(format!(
        "the recording does not fit this adapter and its settings: the step `{step}` {why}; \
         make a new one with --endpoint and --record"
    ))
}

/// Derives a UUID from the label, so that a replay computes the same request id.
fn request_id(label: &str) -> String {
    let mut bytes = [0; 16];
    blake3::Hasher::new().update(label.as_bytes()).finalize_xof().fill(&mut bytes);
    uuid::Builder::from_random_bytes(bytes).into_uuid().to_string()
}
