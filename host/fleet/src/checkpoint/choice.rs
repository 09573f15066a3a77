//! Choosing the copy that a member starts from.

use super::{Courier, history::StoredCopy};
use crate::Error;

/// What a member was given to start from.
#[derive(Default)]
pub struct Restored {
    /// Whether it has a save to resume from, and not only logs or nothing.
    pub has_save: bool,
    /// The name of that save and the reason, if it is in doubt.
    pub doubt: Option<(String, String)>,
    /// Why a newer copy was passed over, as the end of a sentence about the member.
    pub passed_over: Option<String>,
}

impl Restored {
    pub(super) fn of(copy: Option<&StoredCopy>) -> Self {
        let Some(StoredCopy { record, .. }) = copy else { return Self::default() };
        Self {
            has_save: !record.has_no_save,
            doubt: record.doubt.clone().map(|why| (record.save.clone(), why)),
            passed_over: None,
        }
    }
}

impl Courier {
    /// Takes the slot's own save, or else the lowest slot's, or else the slot's own logs.
    pub(super) fn choose(&self) -> Result<(Option<StoredCopy>, Restored), Error> {
        let own = self.shelf.history(self.slot);
        let newest = own.saves(&self.rejected).next();
        let matching = self.peers.iter().filter_map(|&peer| {
            let theirs = self.shelf.history(peer);
            own.older_match(&theirs.saves(&self.rejected).next()?.record, &self.rejected)
        });
        let matching = matching.min_by_key(|copy| copy.record.saved_at);
        let copy = (matching.or(newest).cloned())
            .or_else(|| self.lowest_save())
            .or_else(|| own.best(&self.rejected).cloned());

        let mut restored = Restored::of(copy.as_ref());
        let rejected = own
            .0
            .iter()
            .find(|copy| !copy.record.is_set_aside && self.rejected.contains(&copy.record.save));
        if let Some(rejected) = rejected {
            let place = rejected.version.join(self.name()?);
            restored.passed_over = Some(format!(
                "does not use the checkpoint that an attempt failed on, which is kept in {}",
                place.display()
            ));
        } else if matching.is_some() {
            let why = "goes back one checkpoint, since the newest is missing for another member";
            restored.passed_over = Some(why.into());
        }
        // The path that `show` gives follows a fallback, and the way back from one.
        if own.0.len() > 1 {
            self.store(&own)?;
        }
        Ok((copy, restored))
    }

    /// The newest save of the lowest slot that has one.
    pub(super) fn lowest_save(&self) -> Option<StoredCopy> {
        let newest = |slot| self.shelf.history(slot).saves(&self.rejected).next().cloned();
        self.shelf.slots().into_iter().find_map(newest)
    }
}
