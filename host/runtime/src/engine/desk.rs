//! A policy on a thread of its own, so that one that loops holds up nothing else.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use schedhost_core::Scheduler;

use super::policy::{Adviser, MAX_EXCHANGES, overruled, restless};

/// How long the engine stands still for an answer. A later one is picked up between other work.
const PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct Desk<A: Adviser> {
    questions: mpsc::Sender<A::News>,
    answers: mpsc::Receiver<Result<A::Answer>>,
    /// Whether it owes an answer.
    pub is_late: bool,
}

/// A late answer no longer fits what has happened meanwhile, through no fault of the policy's.
#[derive(Debug)]
pub(super) struct Overtaken;

impl std::fmt::Display for Overtaken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("its answer came too late")
    }
}

impl<A: Adviser> Desk<A> {
    /// The thread ends with the desk, once a call under way has ended or been stopped.
    pub fn open(mut adviser: A) -> Result<Self> {
        let ((questions, inbox), (outbox, answers)) = (mpsc::channel(), mpsc::channel());
        let work = move || inbox.iter().all(|news| outbox.send(adviser.answer(news)).is_ok());
        thread::Builder::new().name(A::KIND.into()).spawn(work)?;
        Ok(Self { questions, answers, is_late: false })
    }

    /// As [`Adviser::converse`], but it breaks off when an answer is late.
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
