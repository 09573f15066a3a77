//! Tracks what an agent has been asked to report on. An agent keeps that only in memory, so the
//! agent of each new session must be asked again.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use schedhost_protocol::Notice;

use crate::session::Session;

/// Something that an agent reports on, from one notice until another.
pub(crate) trait Subject {
    fn start_notice(&self, id: u64) -> Notice;
    fn stop_notice(id: u64) -> Notice;
}

pub(crate) struct Subscriptions<S> {
    last_id: u64,
    subjects: BTreeMap<u64, S>,
    session: Weak<Session>,
}

impl<S> Default for Subscriptions<S> {
    fn default() -> Self {
        Self { last_id: 0, subjects: BTreeMap::new(), session: Weak::new() }
    }
}

impl<S: Subject> Subscriptions<S> {
    /// Returns the id that the agent's reports on `subject` carry.
    pub fn add(&mut self, subject: S) -> u64 {
        self.last_id += 1;
        self.notify(&subject.start_notice(self.last_id));
        self.subjects.insert(self.last_id, subject);
        self.last_id
    }

    pub fn remove(&mut self, id: u64) -> Option<S> {
        self.notify(&S::stop_notice(id));
        self.subjects.remove(&id)
    }

    /// Has the agent of a new session report on all the subjects.
    pub fn attach(&mut self, session: &Arc<Session>) {
        self.session = Arc::downgrade(session);
        for (&id, subject) in &self.subjects {
            session.notify(&subject.start_notice(id));
        }
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut S> {
        self.subjects.get_mut(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &S> {
        self.subjects.values()
    }

    pub fn is_empty(&self) -> bool {
        self.subjects.is_empty()
    }

    fn notify(&self, notice: &Notice) {
        if let Some(session) = self.session.upgrade() {
            session.notify(notice);
        }
    }
}
