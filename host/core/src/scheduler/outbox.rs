//! Collects what the scheduler produces: events, rounds, metric points, actions and timers.

use std::collections::BTreeSet;

use crate::{Action, Effects, Event, EventKind, JobId, MemberId, MetricPoint, Round, Timestamp};

#[derive(Default)]
pub(super) struct Outbox {
    /// The scheduler's time, with which events are stamped. It never goes back.
    now: Timestamp,
    timers: BTreeSet<(Timestamp, Timer)>,
    effects: Effects,
}

/// A check to make at a later time. Timers are never cancelled, so each handler checks that its
/// condition still holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    WaitLimit(JobId),
    RunLimit(JobId),
    ConnectGrace(JobId),
    Quorum(JobId),
    LostAfter(String),
    LookAhead(String),
}

impl Outbox {
    pub fn now(&self) -> Timestamp {
        self.now
    }

    pub fn set_time(&mut self, now: Timestamp) {
        self.now = self.now.max(now);
    }

    pub fn set_timer(&mut self, due: Timestamp, timer: Timer) {
        self.timers.insert((due, timer));
    }

    pub fn next_timer(&self) -> Option<Timestamp> {
        self.timers.first().map(|(due, _)| *due)
    }

    pub fn take_due_timer(&mut self) -> Option<Timer> {
        self.next_timer().filter(|due| *due <= self.now)?;
        self.timers.pop_first().map(|(_, timer)| timer)
    }

    pub fn act(&mut self, action: Action) {
        self.effects.actions.push(action);
    }

    /// Withdraws the actions that would stop a member, because its machine no longer exists.
    pub fn withdraw_stop(&mut self, member: MemberId) {
        let is_stop = |action: &Action| matches!(action, Action::Stop(id, _) if *id == member);
        self.effects.actions.retain(|action| !is_stop(action));
    }

    pub fn add_event(&mut self, job: JobId, what: EventKind) {
        self.effects.events.push((job, Event { at: self.now, what }));
    }

    pub fn add_round(&mut self, job: JobId, round: Round) {
        self.effects.rounds.push((job, round));
    }

    pub fn add_metric_point(&mut self, job: JobId, metric: String, point: MetricPoint) {
        self.effects.metric_points.push((job, metric, point));
    }

    pub fn take_effects(&mut self) -> Effects {
        std::mem::take(&mut self.effects)
    }
}
