//! Has the daemon connect to the machines, and on a terminal asks the user their login questions.

use std::time::{Duration, Instant};

use anyhow::Result;
use dialoguer::{Confirm, Password};
use schedhost_api::{
    requests::{ConnectMachines, ListMachines},
    views::MachineView,
};
use schedhost_core::Link;
use schedhost_ssh::Question;
use tokio::time::sleep;

use crate::{
    output::terminal::{self, say},
    session::Session,
};

const POLL: Duration = Duration::from_millis(20);
/// How long [`WaitFor::AnyMachine`] waits for the other machines' questions once one is up.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_TRIES: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum WaitFor {
    AllMachines,
    /// A slow machine is soon given up on if another is up.
    AnyMachine,
}

pub async fn connect_machines(session: &mut Session, wait: WaitFor) -> Result<Vec<MachineView>> {
    let mut machines = session.call(&ConnectMachines {}).await?;
    let mut questions = Questions::default();
    let mut last_answer = Instant::now();
    loop {
        if let Some(question) = questions.next(&machines) {
            let answer = questions.ask(&question)?;
            session.answer(question, answer).await?;
            last_answer = Instant::now();
        } else {
            let is_any = |link| machines.iter().any(|machine| machine.link == link);
            let has_waited_enough = wait == WaitFor::AnyMachine
                && is_any(Link::Up)
                && last_answer.elapsed() > QUESTION_TIMEOUT;
            if !is_any(Link::Untried) || has_waited_enough {
                return Ok(machines);
            }
            sleep(POLL).await;
        }
        machines = session.call(&ListMachines {}).await?;
    }
}

/// The questions that the user has been asked.
#[derive(Default)]
struct Questions {
    /// A question is listed once for each time that it was asked.
    asked: Vec<Question>,
    declined: Vec<Question>,
}

impl Questions {
    /// Returns a question of these machines that may be asked now.
    fn next(&self, machines: &[MachineView]) -> Option<Question> {
        let may_ask = |question: &&Question| {
            let tries = self.asked.iter().filter(|asked| asked == question).count();
            terminal::is_interactive() && tries < MAX_TRIES && !self.declined.contains(question)
        };
        machines.iter().filter_map(|machine| machine.question.as_ref()).find(may_ask).cloned()
    }

    /// Asks the user. Returns `None` if the user does not trust the host.
    fn ask(&mut self, question: &Question) -> Result<Option<String>> {
        if self.asked.contains(question) {
            say("That did not work.");
        }
        self.asked.push(question.clone());
        let prompt = question.to_string();
        if !matches!(question, Question::TrustHost { .. }) {
            return Ok(Some(
                Password::new().with_prompt(prompt).allow_empty_password(true).interact()?,
            ));
        }
        let is_trusted = Confirm::new().with_prompt(prompt).interact()?;
        if !is_trusted {
            self.declined.push(question.clone());
        }
        Ok(is_trusted.then(String::new))
    }
}
