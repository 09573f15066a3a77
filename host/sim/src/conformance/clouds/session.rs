//! Calls to the adapter, and the record of them.

use std::{
    sync::{Arc, atomic::Ordering},
    thread,
    time::{Duration, Instant},
};

use schedhost_core::{CloudCall, CloudReply, Fault, Instance, LABEL_PREFIX, Timestamp};
use schedhost_sandbox::{CallParams, Cloud, Problem};

use super::{
    Live, Provider, Recording,
    line::{Line, Log, Spoiling},
    recording::{Call, Exchange, Reply},
};
use crate::conformance::{ANSWERS, Failure, Report, Rule, Subject, report::Breach};

/// Well formed, but its bytes are a sentence, so nobody has its private half.
const PUBLIC_KEY: &str = "ssh-ed25519 \
    AAAAC3NzaC1lZDI1NTE5AAAAIHNjaGVkaG9zdCBjb25mb3JtYW5jZTogbm8gb3duZXIu conformance";
const PAUSES: (Duration, Duration) = (Duration::from_millis(300), Duration::from_secs(10));

/// Should the test itself be killed, whatever enforces an order's expiry ends its machine.
const LIFE: Duration = Duration::from_mins(45);
/// The step that marks, in a recording, where the user interrupted it.
const INTERRUPTED: &str = "interrupted";

pub struct Session<'a> {
    subject: &'a Subject,
    pub report: Report,
    live: Option<Live>,
    /// It grows if the provider is live, and is used up if not.
    pub recording: Recording,
    ignores_interruptions: bool,
    /// Every call of the tour so far.
    pub history: Vec<Heard>,
}

/// One call, and all that came of it.
#[derive(Clone)]
pub struct Heard {
    pub step: String,
    pub call: CloudCall,
    pub exchanges: Vec<Exchange>,
    pub answer: Result<CloudReply, Fault>,
}

/// Why the tour cannot go on.
pub enum Halt {
    /// It is in the report.
    Broken(Rule),
    Trouble(String),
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

    /// How the labels of this tour begin.
    pub fn prefix(&self) -> String {
        match &self.recording.rental {
            Some(rental) => rental.prefix.clone(),
            None => format!("{LABEL_PREFIX}test-{}-", self.recording.tag),
        }
    }

    /// The time from an order to its machine's expiry.
    pub fn life(&self) -> Duration {
        self.recording.rental.as_ref().map_or(LIFE, |rental| rental.life)
    }

    /// In a replay, the step of the next call that was recorded.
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

    /// This is for the clean-up, which an interruption must not cut short.
    pub fn ignore_interruptions(&mut self) {
        self.ignores_interruptions = true;
    }

    /// Sets how long a step is repeated, and returns the former limit.
    pub fn replace_timeout(&mut self, timeout: Duration) -> Duration {
        self.live.as_mut().map_or(timeout, |live| std::mem::replace(&mut live.patience, timeout))
    }

    pub fn call(&mut self, step: &str, call: CloudCall) -> Result<Heard, Halt> {
        if self.is_interrupted() {
            if self.is_live() {
                self.recording.calls.push(Call { step: INTERRUPTED.into(), exchanges: Vec::new() });
            }
            return Err(Halt::Interrupted);
        }
        let line = match &self.live {
            Some(live) => Line::live(live.cloud_io.clone()),
            None => self.next_recorded(step).ok_or_else(|| misfit(step, "is not in it"))?,
        };
        self.call_on(line, step, call)
    }

    /// Lists with a key that is no good, if there is or was one.
    pub fn list_as_stranger(&mut self) -> Result<Option<Heard>, Halt> {
        const STEP: &str = "list with a wrong key";
        let line = match &self.live {
            Some(live) => live.stranger.clone().map(Line::live),
            None => self.next_recorded(STEP),
        };
        line.map(|line| self.call_on(line, STEP, CloudCall::List)).transpose()
    }

    /// Calls until the answer is one that `is_awaited`, or a fault that will not pass, or there is
    /// no more waiting. A poll goes on with the latest handle.
    pub fn repeat(
        &mut self,
        step: &str,
        mut call: CloudCall,
        is_awaited: impl Fn(&CloudReply) -> bool,
    ) -> Result<Heard, Halt> {
        let began = Instant::now();
        loop {
            let heard = self.call(step, call.clone())?;
            let is_final = match &heard.answer {
                Ok(reply) => is_awaited(reply),
                // A provider that has never answered is not worth waiting for.
                Err(Fault::Busy(_)) => self.history.len() == 1 && heard.had_no_reply(),
                Err(Fault::Unknown(_)) => {
                    matches!(call, CloudCall::Create(_)) || !heard.was_let_down()
                }
                Err(_) => true,
            };
            if is_final || !self.wait_to_repeat(step, began) {
                return Ok(heard);
            }
            if let (CloudCall::Poll { handle }, Some(latest)) = (&mut call, heard.instance()) {
                handle.clone_from(&latest.handle);
            }
        }
    }

    /// Says whether a step that began then may be taken once more, and pauses if so.
    pub fn wait_to_repeat(&self, step: &str, began: Instant) -> bool {
        let Some(live) = &self.live else {
            return self.is_interrupted()
                || self.recording.calls.iter().any(|call| call.step == step);
        };
        let may_repeat = began.elapsed() < live.patience;
        if may_repeat {
            thread::sleep((began.elapsed() / 2).clamp(PAUSES.0, PAUSES.1));
        }
        may_repeat
    }

    /// Plays a call of the tour again, with some of its replies spoilt. Gives nothing if the call
    /// never came to those, or if the adapter crashed.
    pub fn spoil(&mut self, good: &Heard, spoiling: Spoiling) -> Option<Heard> {
        let (first, account) = (spoiling.1.start, self.recording.account.clone());
        let line = Line::recorded(good.exchanges.clone(), account, Some(spoiling));
        let (answer, Log { exchanges, .. }) = self.ask(line, &good.call);
        let heard = self.hear(&good.step, good.call.clone(), exchanges, answer).ok()?;
        (heard.exchanges.len() > first).then_some(heard)
    }

    /// Puts a breach in the report, with the call that shows it.
    pub fn fail(&mut self, rule: Rule, heard: &Heard, what: impl Into<String>) -> Halt {
        let case = describe(&heard.step, &heard.exchanges);
        self.report.fail(rule, || Failure { what: what.into(), case });
        Halt::Broken(rule)
    }

    /// A fault breaks `rule`, unless it is the provider's doing.
    pub fn expect(&mut self, rule: Rule, heard: &Heard) -> Result<CloudReply, Halt> {
        heard.answer.clone().map_err(|fault| {
            let is_no_bug = matches!(fault, Fault::Denied(_) | Fault::Busy(_));
            if is_no_bug || heard.was_let_down() {
                Halt::Trouble(format!("the provider failed at `{}`: {fault}", heard.step))
            } else {
                self.fail(rule, heard, format!("it answered {}", heard.said()))
            }
        })
    }

    fn next_recorded(&mut self, step: &str) -> Option<Line> {
        let position = self.recording.calls.iter().position(|call| call.step == step)?;
        let Call { exchanges, .. } = self.recording.calls.remove(position);
        Some(Line::recorded(exchanges, self.recording.account.clone(), None))
    }

    fn call_on(&mut self, line: Line, step: &str, call: CloudCall) -> Result<Heard, Halt> {
        let (answer, Log { exchanges, unspent, stray }) = self.ask(line, &call);
        if self.is_live() {
            self.recording.calls.push(Call { step: step.into(), exchanges: exchanges.clone() });
        }
        if let Some(ask) = stray {
            return Err(misfit(step, &format!("has no reply to {ask}")));
        }
        let heard = self.hear(step, call, exchanges, answer)?;
        // What follows in the recording came of that request.
        if let Some(Exchange { ask, .. }) = unspent.iter().find(|it| !it.ask.only_reads()) {
            return Err(misfit(step, &format!("has {ask}, which the adapter did not send")));
        }
        self.history.push(heard.clone());
        Ok(heard)
    }

    fn ask(&self, line: Line, call: &CloudCall) -> (Answer, Log) {
        let public_key = self.recording.rental.as_ref().map_or(PUBLIC_KEY, |it| &it.public_key);
        let mut particulars =
            CallParams { now: self.now(), public_key: public_key.into(), ..Default::default() };
        if let CloudCall::Create(order) = call {
            let watchdog =
                self.live.as_ref().map(|it| (it.watchdog)(order.expiry, order.unattended));
            particulars.watchdog = watchdog.unwrap_or(":".into());
            particulars.request_id = request_id(&order.label);
        }
        let line = Arc::new(line);
        let answer = Cloud::start(&self.subject.plugin, &self.subject.settings).and_then(|cloud| {
            cloud.call(line.clone(), call, &particulars).map_err(|breakdown| breakdown.error)
        });
        (answer.map_err(|error| error.problem), line.take_log())
    }

    fn hear(
        &mut self,
        step: &str,
        call: CloudCall,
        exchanges: Vec<Exchange>,
        answer: Answer,
    ) -> Result<Heard, Halt> {
        match answer {
            Ok(answer) => {
                self.report.pass(ANSWERS);
                Ok(Heard { step: step.into(), call, exchanges, answer })
            }
            Err(problem) => {
                let (what, case) = (Breach::from(&problem).what, describe(step, &exchanges));
                self.report.fail(ANSWERS, || Failure { what, case });
                Err(Halt::Broken(ANSWERS))
            }
        }
    }
}

/// The adapter's own answer, unless it broke down.
type Answer = Result<Result<CloudReply, Fault>, Problem>;

impl Heard {
    pub fn instance(&self) -> Option<&Instance> {
        match &self.answer {
            Ok(CloudReply::Instance(instance)) => Some(instance),
            _ => None,
        }
    }

    pub fn was_let_down(&self) -> bool {
        self.exchanges.iter().any(|exchange| exchange.reply.is_a_letdown())
    }

    fn had_no_reply(&self) -> bool {
        self.exchanges.iter().all(|exchange| matches!(exchange.reply, Reply::Fault(_)))
    }

    /// Its answer, in the words of `wit/cloud.wit`.
    pub fn said(&self) -> String {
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

fn misfit(step: &str, why: &str) -> Halt {
    Halt::Trouble(format!(
        "the recording does not fit this adapter and its settings: the step `{step}` {why}; \
         make a new one with --endpoint and --record"
    ))
}

/// A UUID that a replay can work out again.
fn request_id(label: &str) -> String {
    let mut bytes = [0; 16];
    blake3::Hasher::new().update(label.as_bytes()).finalize_xof().fill(&mut bytes);
    uuid::Builder::from_random_bytes(bytes).into_uuid().to_string()
}
