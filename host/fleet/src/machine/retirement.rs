//! Retires the folders of ended members, in batches when members end in quick succession.

use std::{collections::BTreeSet, time::Duration};

use schedhost_protocol::member::Retire;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

use crate::{Error, link::Link};

/// The shortest time from one request to the next.
const REQUEST_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Retirement {
    /// Each entry is a root, and a folder there with the member that it belongs to.
    waiting: Mutex<BTreeSet<(String, (String, String))>>,
    /// The earliest time for the next request. The caller that makes the request holds this lock.
    next: Mutex<Option<Instant>>,
}

impl Retirement {
    /// Moves a member's folder among the ended ones, unless that has been done or the folder has
    /// passed to a later member. If a batch fails, only one of its callers gets the error.
    ///
    /// The machine then has at most `keep` ended folders.
    pub async fn retire(
        &self,
        link: &Link,
        folder: &str,
        member: &str,
        keep: u32,
    ) -> Result<(), Error> {
        let Some((root, name)) = folder.rsplit_once("/members/") else { return Ok(()) };
        let entry = (root.to_owned(), (name.to_owned(), member.to_owned()));
        let Self { waiting, next } = self;
        waiting.lock().await.insert(entry.clone());
        let mut next = next.lock().await;
        while waiting.lock().await.contains(&entry) {
            if let Some(next) = *next {
                sleep_until(next).await;
            }
            let in_root = |(other, _): &&(String, _)| other == root;
            let batch: Vec<_> = waiting.lock().await.iter().filter(in_root).cloned().collect();
            let members = batch.iter().map(|(_, member)| member.clone()).collect();
            let outcome = link.call(Retire { root: root.into(), members, keep }).await;
            // Entries are removed only now, so that a cancelled caller leaves them to the others.
            waiting.lock().await.retain(|entry| batch.binary_search(entry).is_err());
            outcome?;
            *next = Some(Instant::now() + REQUEST_INTERVAL);
        }
        Ok(())
    }
}
