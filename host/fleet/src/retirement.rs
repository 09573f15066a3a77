//! Putting ended members' folders away, many in one request when they end in quick succession.

use std::{collections::BTreeSet, iter, time::Duration};

use schedhost_core::{MemberId, Timestamp};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

use crate::{
    Error, Machine,
    quote::{command_line, sh},
    session::Lane,
    workspace::member_name,
};

/// The least time from one request to the next.
const SPACING: Duration = Duration::from_millis(200);
/// The most members in one, which keeps within any limit on a command's length.
const BATCH: usize = 500;

#[derive(Default)]
pub(crate) struct Retirement {
    waiting: Mutex<BTreeSet<String>>,
    /// When the next request may be made. Whoever makes it holds this.
    next: Mutex<Option<Instant>>,
}

/// Where a member's copy of the project is once its folder has been retired.
pub fn retired_path(project_folder: &str, member: MemberId, submitted: Timestamp) -> String {
    match project_folder.rsplit_once("/members/") {
        Some((root, _)) => format!("{root}/ended/{}/project", member_name(member, submitted)),
        None => project_folder.to_owned(),
    }
}

impl Machine {
    /// Moves the folder `name` among the ended ones. A batch's failure is told to one of its callers.
    pub(crate) async fn retire(&self, root: &str, name: &str) -> Result<(), Error> {
        let Retirement { waiting, next } = &self.retirement;
        waiting.lock().await.insert(name.to_owned());
        let mut next = next.lock().await;
        while waiting.lock().await.contains(name) {
            if let Some(next) = *next {
                sleep_until(next).await;
            }
            let names = {
                let mut waiting = waiting.lock().await;
                command_line(iter::from_fn(|| waiting.pop_first()).take(BATCH))
            };
            let script = sh!("retire {} {} ", root, self.spec().keep) + &names;
            self.run(Lane::Slow, &script).await?;
            *next = Some(Instant::now() + SPACING);
        }
        Ok(())
    }
}
