//! Runs a policy on a thread of its own, so that a policy that loops blocks nothing else.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use schedhost_core::Scheduler;

use super::policy::{MAX_EXCHANGES, Policy, invalid_answer_error, too_many_exchanges_error};

/// How long the engine blocks for an answer. A later answer is picked up between other work.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct PolicyThread<A: Policy> {
    change_sender: mpsc::Sender<A::Changes>,
    answers: mpsc::Receiver<Result<A::Answer>>,
    /// Whether the policy has missed the timeout, and has still not answered.
    pub is_late: bool,
}

/// The error for a late answer that no longer fits the scheduler's state. It is not the policy's
/// fault.
#[derive(Debug, thiserror::Error)]
#[error("it timed out")]
pub(super) struct StaleAnswer;

impl<A: Policy> PolicyThread<A> {
    /// Starts the thread. The thread ends once this value is dropped and any call in progress has
    /// returned or been interrupted.
    pub fn spawn(mut policy: A) -> Result<Self> {
        let (change_sender, inbox) = mpsc::channel();
        let (outbox, answers) = mpsc::channel();
        let work = move || {
            for changes in &inbox {
                let answer = policy.answer(changes);
                if outbox.send(answer).is_err() {
                    break;
                }
            }
        };
        thread::Builder::new().name(A::KIND.into()).spawn(work)?;
        Ok(Self { change_sender, answers, is_late: false })
    }

    /// Works like [`Policy::exchange_until_idle`], but returns early when an answer is late.
    /// Returns whether any answer was applied.
    pub fn exchange_until_idle(&mut self, name: &str, scheduler: &mut Scheduler) -> Result<bool> {
        let mut exchanges = 0;
        loop {
            let was_late = self.is_late;
            if !was_late {
                let Some(changes) = A::take_changes(scheduler) else { break };
                self.change_sender.send(changes).ok();
            }
            let answer =
                self.answers.recv_timeout(if was_late { Duration::ZERO } else { ANSWER_TIMEOUT });
            self.is_late = matches!(answer, Err(RecvTimeoutError::Timeout));
            if self.is_late {
                break;
            }
            exchanges += 1;
            ensure!(exchanges < MAX_EXCHANGES, too_many_exchanges_error(name));
            A::apply(answer??, scheduler).map_err(|why| {
                let has_new_changes = was_late && A::take_changes(scheduler).is_some();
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

        fn start(_: &Plugin, _: &PluginRef, _: &mut Scheduler) -> Result<Self> {
            unreachable!("a desk is given a started policy")
        }

        fn is_needed(_: &Scheduler) -> bool {
            true
        }

        fn discard_changes(_: &mut Scheduler) {}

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
        let mut policy_thread = PolicyThread::spawn(ScriptedPolicy(answers))?;
        cause_change(&mut scheduler, Timestamp(10))?;
        assert!(
            !policy_thread.exchange_until_idle("slow", &mut scheduler)? && policy_thread.is_late
        );
        if has_new_changes {
            cause_change(&mut scheduler, Timestamp(20))?;
        }
        answer_sender.send(vec![Decision::Preempt(JobId(9))])?;
        while policy_thread.is_late {
            policy_thread.exchange_until_idle("slow", &mut scheduler)?;
        }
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
