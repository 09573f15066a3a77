//! A policy on a thread of its own, so that one that loops holds up nothing else.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use schedhost_core::Scheduler;

use super::policy::{MAX_EXCHANGES, Policy, overruled, restless};

/// How long the engine stands still for an answer. A later one is picked up between other work.
const PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct PolicyThread<A: Policy> {
    questions: mpsc::Sender<A::News>,
    answers: mpsc::Receiver<Result<A::Answer>>,
    /// Whether it owes an answer.
    pub is_late: bool,
}

/// A late answer no longer fits what has happened meanwhile, through no fault of the policy's.
#[derive(Debug, thiserror::Error)]
#[error("its answer came too late")]
pub(super) struct Overtaken;

impl<A: Policy> PolicyThread<A> {
    /// The thread ends with the desk, once a call under way has ended or been stopped.
    pub fn open(mut adviser: A) -> Result<Self> {
        let ((questions, inbox), (outbox, answers)) = (mpsc::channel(), mpsc::channel());
        let work = move || inbox.iter().all(|news| outbox.send(adviser.answer(news)).is_ok());
        thread::Builder::new().name(A::KIND.into()).spawn(work)?;
        Ok(Self { questions, answers, is_late: false })
    }

    /// As [`Policy::converse`], but it breaks off when an answer is late.
    pub fn converse(&mut self, name: &str, scheduler: &mut Scheduler) -> Result<bool> {
        let mut exchanges = 0;
        loop {
            let was_late = self.is_late;
            if !was_late {
                let Some(news) = A::news(scheduler) else { break };
                self.questions.send(news).ok();
            }
            let answer =
                self.answers.recv_timeout(if was_late { Duration::ZERO } else { PATIENCE });
            self.is_late = matches!(answer, Err(RecvTimeoutError::Timeout));
            if self.is_late {
                break;
            }
            exchanges += 1;
            ensure!(exchanges < MAX_EXCHANGES, restless(name));
            A::apply(answer??, scheduler).map_err(|why| {
                let has_moved_on = was_late && A::news(scheduler).is_some();
                if has_moved_on { anyhow!(Overtaken) } else { overruled(name, why) }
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

    /// A placement policy that answers when, and what, it is told to.
    struct Prompted(mpsc::Receiver<Vec<Decision>>);

    impl Policy for Prompted {
        type News = <PlacementPlugin as Policy>::News;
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

        fn ignore(_: &mut Scheduler) {}

        fn news(scheduler: &mut Scheduler) -> Option<Self::News> {
            PlacementPlugin::news(scheduler)
        }

        fn answer(&mut self, _: Self::News) -> Result<Self::Answer> {
            Ok(self.0.recv()?)
        }

        fn apply(answer: Self::Answer, scheduler: &mut Scheduler) -> Result<()> {
            PlacementPlugin::apply(answer, scheduler)
        }
    }

    /// What comes of an answer that is late, and names an unknown job.
    fn late_refusal(has_moved_on: bool) -> Result<()> {
        let (mut scheduler, (prompt, prompts)) = (Scheduler::new(Timestamp(0), 0), mpsc::channel());
        let stir = |scheduler: &mut Scheduler, time| {
            scheduler.decide(Decision::WakeAt(time)).map(|()| scheduler.tick(time))
        };
        let mut policy_thread = PolicyThread::open(Prompted(prompts))?;
        stir(&mut scheduler, Timestamp(10))?;
        assert!(!policy_thread.converse("slow", &mut scheduler)? && policy_thread.is_late);
        if has_moved_on {
            stir(&mut scheduler, Timestamp(20))?;
        }
        prompt.send(vec![Decision::Preempt(JobId(9))])?;
        while policy_thread.is_late {
            policy_thread.converse("slow", &mut scheduler)?;
        }
        Ok(())
    }

    #[test]
    fn a_late_answer_is_excused_only_if_something_has_happened_meanwhile() {
        assert!(late_refusal(true).is_err_and(|error| error.is::<Overtaken>()));
        assert!(late_refusal(false).is_err_and(|error| error.to_string().contains("overruled")));
    }
}
