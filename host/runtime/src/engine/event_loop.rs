//! The engine's thread. Its loop follows the principle "record, then act": it takes reports and
//! requests, consults the policies, flushes the records, and only then starts the actions.

use std::{mem::take, sync::mpsc, time::Duration};

use anyhow::{Result, ensure};
use schedhost_api::SessionCredentials;
use schedhost_core::{Effects, Event, JobId};
use schedhost_store::Store;
use tokio::sync::watch;

use super::{
    actions::ActionDispatcher, commits::Commits, controller::Controller, group_commit::GroupCommit,
    hints::HintFinder, housekeeping::Housekeeping,
};
use crate::{StateFolder, reports::Report};

/// The most waiting messages that are handled along with the first one, so that they share a flush.
const MAX_BATCH: usize = 1000;
const MAX_IDLE_WAIT: Duration = Duration::from_secs(60);

/// Sends the answer to a request.
pub(super) type Reply = Box<dyn FnOnce() + Send>;
pub(super) type Request = Box<dyn FnOnce(&mut Controller) -> Reply + Send>;

/// Says when a request is answered. Either way, its effects are durable by then.
#[derive(Clone, Copy)]
pub(super) enum ReplyTime {
    AfterCommit,
    /// The answer also waits for the policies to react, so that the caller finds its jobs placed or
    /// explained. It does not wait for a policy that is overdue.
    AfterPolicies,
}

#[derive(Clone, Copy, PartialEq)]
enum Commit {
    Now,
    /// The records may wait for the next commit, if no action depends on them.
    WhenNeeded,
}

pub(super) enum Message {
    Report(Box<Report>),
    Request(Request, ReplyTime),
    /// Tells watchers that the scheduler is exiting for good, and why.
    Halt(String),
    Quit,
}

pub(super) struct EventLoop {
    pub inbox: mpsc::Receiver<Message>,
    pub state: StateFolder,
    pub store: Store,
    pub controller: Controller,
    pub dispatcher: ActionDispatcher,
    pub hints: HintFinder,
    pub housekeeping: Housekeeping,
    pub commits: watch::Sender<Commits>,
    /// Whether the scheduler has unfinished work, which keeps a background daemon running.
    pub busy: watch::Sender<bool>,
    pub pending: Pending,
}

/// What waits for a later step.
#[derive(Default)]
pub(super) struct Pending {
    events: Vec<(JobId, Event)>,
    /// The failed jobs whose hints are all among `events`.
    hinted: Vec<JobId>,
    replies_after_policies: Vec<Reply>,
    records: GroupCommit,
}

impl EventLoop {
    /// Runs until told to quit, and returns the session credentials for the next daemon. An error
    /// means that records could not be stored, in which case no action that needs them was started.
    pub fn run(mut self) -> Result<SessionCredentials> {
        let outcome = self.serve();
        if let Err(error) = &outcome {
            self.halt(format!("the scheduler failed: {error:#}"));
        }
        // These requests are stored, so their senders must not repeat them to the next daemon.
        self.pending.replies_after_policies.drain(..).for_each(|reply| reply());
        outcome.map(|()| self.controller.session_credentials())
    }

    fn serve(&mut self) -> Result<()> {
        self.step(Commit::Now)?;
        loop {
            let waits =
                [self.controller.time_until_next_wake(), self.pending.records.time_until_due()];
            let first = self
                .inbox
                .recv_timeout(waits.into_iter().flatten().fold(MAX_IDLE_WAIT, Duration::min));
            let messages: Vec<_> =
                first.into_iter().chain(self.inbox.try_iter().take(MAX_BATCH)).collect();
            self.controller.tick();
            let mut requests = Vec::new();
            let mut must_quit = false;
            for message in messages {
                match message {
                    Message::Report(report) => self.handle_report(*report),
                    Message::Request(request, reply_time) => requests.push((request, reply_time)),
                    Message::Halt(reason) => self.halt(reason),
                    Message::Quit => must_quit = true,
                }
            }
            // Requests read the store, so the effects of the reports are committed before them.
            let is_awaited = must_quit
                || !requests.is_empty()
                || !self.pending.replies_after_policies.is_empty();
            self.step(if is_awaited { Commit::Now } else { Commit::WhenNeeded })?;
            self.handle_requests(requests)?;
            if must_quit {
                return Ok(self.store.flush()?);
            }
        }
    }

    fn handle_report(&mut self, report: Report) {
        match report {
            Report::Input(input) => self.controller.handle_input(input),
            Report::MachineEvent(name, event) => self.controller.handle_machine_event(name, event),
            Report::Event(job, event) => self.pending.events.push((job, event)),
            Report::HintsSent(jobs) => self.pending.hinted.extend(jobs),
            // The step that follows takes the reply.
            Report::PolicyReplied => {}
        }
    }

    /// Carries out requests that arrived together, and commits them with one flush.
    fn handle_requests(&mut self, requests: Vec<(Request, ReplyTime)>) -> Result<()> {
        if requests.is_empty() {
            return Ok(());
        }
        let mut replies = Vec::new();
        for (request, reply_time) in requests {
            replies.push((request(&mut self.controller), reply_time));
        }
        self.step(Commit::Now)?;
        for (reply, reply_time) in replies {
            match reply_time {
                ReplyTime::AfterPolicies if self.controller.is_awaiting_policies() => {
                    self.pending.replies_after_policies.push(reply);
                }
                _ => reply(),
            }
        }
        Ok(())
    }

    fn step(&mut self, commit: Commit) -> Result<()> {
        let mut effects = self.controller.decide();
        effects.events.splice(..0, self.pending.events.drain(..));
        let may_wait = commit == Commit::WhenNeeded && self.pending.hinted.is_empty();
        if may_wait && self.pending.records.can_take(&effects) {
            self.pending.records.add(&mut effects);
            self.dispatcher.dispatch(effects.jobs, effects.actions, &mut self.controller);
            return Ok(());
        }
        let state = &self.state;
        ensure!(!state.is_gone(), "its state folder {} was removed", state.path().display());
        self.pending.records.move_into(&mut effects);
        self.commit(&effects)?;
        if !effects.rentals.is_empty() {
            self.housekeeping.back_up_files(self.controller.plugin_blobs());
        }
        self.controller.follow_up(&mut effects);
        self.dispatcher.dispatch(effects.jobs, effects.actions, &mut self.controller);
        self.housekeeping.start_due_work(|| self.controller.plugin_blobs());
        let is_busy = self.controller.has_work();
        if *self.busy.borrow() != is_busy {
            self.busy.send_replace(is_busy);
        }
        if !self.controller.is_awaiting_policies() {
            self.pending.replies_after_policies.drain(..).for_each(|reply| reply());
        }
        Ok(())
    }

    fn commit(&mut self, effects: &Effects) -> Result<()> {
        // A watcher must know that hints are coming before it can read the failure from the store.
        let failures = self.hints.new_failures(&effects.jobs);
        for job in &failures {
            self.commits.send_modify(|commits| commits.expect_hints(job.id));
        }
        let event_numbers = self.store.commit(effects)?;
        let hinted = take(&mut self.pending.hinted);
        self.commits.send_if_modified(|commits| commits.record(effects, &event_numbers, &hinted));
        self.hints.start_search(failures);
        Ok(())
    }

    fn halt(&self, reason: String) {
        self.commits.send_modify(|commits| commits.halt(reason));
    }
}
