//! Runs a policy on a thread of its own, so that a policy that compiles or loops blocks nothing else.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use schedhost_core::Scheduler;

use super::interface::{MAX_EXCHANGES, Policy, invalid_answer_error, too_many_exchanges_error};
use crate::tasks::catch_panic;

/// How long the engine waits for an answer before it goes on with other work. Most answers come much
/// sooner, and then share a flush with the changes that caused them.
const PROMPT_ANSWER_TIMEOUT: Duration = Duration::from_millis(20);
/// How long the other policy, and the replies to requests, are held back for an answer.
const OVERDUE_AFTER: Duration = Duration::from_millis(500);

pub(super) struct PolicyThread<P: Policy> {
    change_sender: mpsc::Sender<P::Changes>,
    replies: mpsc::Receiver<Result<Reply<P::Answer>>>,
    activity: Activity,
}

enum Reply<A> {
    Started,
    Answer(A),
}

#[derive(Clone, Copy, PartialEq)]
enum Activity {
    Starting,
    Idle,
    Answering { since: Instant },
}

/// The error for a late answer that no longer fits the scheduler's state. It is not the policy's
/// fault.
#[derive(Debug, thiserror::Error)]
#[error("it timed out")]
pub(super) struct StaleAnswer;

impl<P: Policy> PolicyThread<P> {
    /// Starts the thread, which calls `on_reply` whenever it has a reply ready. The thread ends once
    /// this value is dropped and any call in progress has returned or been interrupted.
    pub fn spawn(
        start: impl FnOnce() -> Result<P> + Send + 'static,
        on_reply: impl Fn() + Send + 'static,
    ) -> Result<Self> {
        let (change_sender, inbox) = mpsc::channel();
        let (outbox, replies) = mpsc::channel();
        let span = tracing::Span::current();
        let work = move || {
            let _span = span.entered();
            let send = |reply| {
                outbox.send(reply).ok();
                on_reply();
            };
            let serve = || {
                let mut policy = start()?;
                send(Ok(Reply::Started));
                for changes in &inbox {
                    send(Ok(Reply::Answer(policy.answer(changes)?)));
                }
                anyhow::Ok(())
            };
            if let Err(error) = catch_panic(serve).unwrap_or_else(|panic| Err(panic.into())) {
                send(Err(error));
            }
        };
        thread::Builder::new().name(P::KIND.into()).spawn(work)?;
        Ok(Self { change_sender, replies, activity: Activity::Starting })
    }

    pub fn is_busy(&self) -> bool {
        self.activity != Activity::Idle
    }

    /// Returns whether the policy is starting, or owes an answer that is not overdue.
    pub fn is_awaited(&self) -> bool {
        match self.activity {
            Activity::Starting => true,
            Activity::Idle => false,
            Activity::Answering { since } => since.elapsed() < OVERDUE_AFTER,
        }
    }

    /// Works like [`Policy::exchange_until_idle`], but returns early when an answer is late.
    /// Returns whether any answer was applied.
    pub fn exchange_until_idle(&mut self, name: &str, scheduler: &mut Scheduler) -> Result<bool> {
        let mut exchanges = 0;
        loop {
            let is_late = self.is_busy();
            if !is_late {
                let Some(changes) = P::take_changes(scheduler) else { break };
                self.change_sender.send(changes).ok();
                self.activity = Activity::Answering { since: Instant::now() };
            }
            let timeout = if is_late { Duration::ZERO } else { PROMPT_ANSWER_TIMEOUT };
            let reply = match self.replies.recv_timeout(timeout) {
                Err(RecvTimeoutError::Timeout) => break,
                reply => reply??,
            };
            self.activity = Activity::Idle;
            let Reply::Answer(answer) = reply else {
                P::resync(scheduler);
                continue;
            };
            exchanges += 1;
            ensure!(exchanges < MAX_EXCHANGES, too_many_exchanges_error(name));
            P::apply(answer, scheduler).map_err(|why| {
                let has_new_changes = is_late && P::take_changes(scheduler).is_some();
                if has_new_changes { anyhow!(StaleAnswer) } else { invalid_answer_error(name, why) }
            })?;
        }
        Ok(exchanges > 0)
    }
}

#[cfg(test)]
mod tests {
    use schedhost_core::{Decision, JobId, PluginRef, Timestamp};
    use schedhost_sandbox::{PlacementPlugin, Plugin};

    use super::*;

    /// A placement policy whose answers, and their timing, are controlled by the test.
    struct ScriptedPolicy(mpsc::Receiver<Vec<Decision>>);

    impl Policy for ScriptedPolicy {
        type Changes = <PlacementPlugin as Policy>::Changes;
        type Answer = Vec<Decision>;

        const KIND: &str = PlacementPlugin::KIND;
        const SETTING: schedhost_store::settings::Setting<PluginRef> = PlacementPlugin::SETTING;
        const DEFAULT: &str = PlacementPlugin::DEFAULT;

        fn instantiate(_: &Plugin, _: &PluginRef) -> Result<Self> {
            unreachable!("the test makes the instance itself")
        }

        fn resync(_: &mut Scheduler) {}

        fn is_needed(_: &Scheduler) -> bool {
            true
        }

        fn proceed_without_policy(_: &mut Scheduler) {}

        fn take_changes(scheduler: &mut Scheduler) -> Option<Self::Changes> {
            PlacementPlugin::take_changes(scheduler)
        }

        fn answer(&mut self, _: Self::Changes) -> Result<Self::Answer> {
            Ok(self.0.recv()?)
        }

        fn apply(answer: Self::Answer, scheduler: &mut Scheduler) -> Result<()> {
            PlacementPlugin::apply(answer, scheduler)
        }
    }

    /// Returns the result of applying an answer that is late and names an unknown job.
    fn apply_late_invalid_answer(has_new_changes: bool) -> Result<()> {
        let mut scheduler = Scheduler::new(Timestamp(0), 0);
        let (answer_sender, answers) = mpsc::channel();
        let cause_change = |scheduler: &mut Scheduler, time| {
            scheduler.decide(Decision::WakeAt(time)).map(|()| scheduler.tick(time))
        };
        let mut policy_thread = PolicyThread::spawn(|| Ok(ScriptedPolicy(answers)), || {})?;
        while policy_thread.is_busy() {
            policy_thread.exchange_until_idle("slow", &mut scheduler)?;
        }
        cause_change(&mut scheduler, Timestamp(10))?;
        assert!(
            !policy_thread.exchange_until_idle("slow", &mut scheduler)? && policy_thread.is_busy()
        );
        if has_new_changes {
            cause_change(&mut scheduler, Timestamp(20))?;
        }
        answer_sender.send(vec![Decision::Preempt(JobId(9))])?;
        while policy_thread.is_busy() {
            policy_thread.exchange_until_idle("slow", &mut scheduler)?;
        }
        Ok(())
    }

    #[test]
    fn a_panic_is_the_policys_failure() -> Result<()> {
        let (sender, replied) = mpsc::channel();
        let on_reply = move || sender.send(()).unwrap();
        let mut policy_thread = PolicyThread::<ScriptedPolicy>::spawn(|| panic!("boom"), on_reply)?;
        replied.recv()?;
        let outcome =
            policy_thread.exchange_until_idle("bad", &mut Scheduler::new(Timestamp(0), 0));
        assert!(outcome.is_err_and(|error| error.to_string().ends_with("boom")));
        Ok(())
    }

    #[test]
    fn a_late_answer_is_excused_only_if_something_has_happened_meanwhile() {
        assert!(apply_late_invalid_answer(true).is_err_and(|error| error.is::<StaleAnswer>()));
        assert!(
            apply_late_invalid_answer(false)
                .is_err_and(|error| error.to_string().contains("overruled"))
        );
    }
}
