//! Chooses the copy that a member starts from.

use schedhost_core::Trial;

use super::{history::StoredCopy, slot::Slot};
use crate::Error;

/// What a member was given to start from.
#[derive(Default)]
pub struct Restored {
    /// Whether the member has a save to resume from, and not only logs or nothing.
    pub has_save: bool,
    /// Whether the member was given only files that are not a save, such as logs.
    pub has_only_logs: bool,
    /// Why the save is in doubt, if it is.
    pub doubt: Option<String>,
    /// This is set if the job should go on without the save when attempts fail on it.
    pub trial: Option<Trial>,
    /// Why a newer copy was passed over, as the end of a sentence about the member.
    pub passed_over: Option<String>,
}

#[derive(Clone, Copy)]
pub(super) struct Chooser<'a> {
    pub slot: &'a Slot,
    /// The other slots that start together with this one, and should do so from the same step.
    pub peers: &'a [u32],
}

impl Chooser<'_> {
    /// Describes what a member gets with this copy.
    pub fn restored(&self, copy: Option<&StoredCopy>) -> Restored {
        let Some(StoredCopy { record, .. }) = copy else { return Restored::default() };
        let is_this = |copy: &StoredCopy| copy.record.version == record.version;
        let mut histories =
            self.slot.store.slots().into_iter().map(|slot| self.slot.store.history(slot));
        let history = histories.find(|history| history.0.iter().any(is_this)).unwrap_or_default();
        let has_save = !record.has_no_save || history.ambiguous_logs().is_some();
        let mut from_this = history.saves(&self.slot.rejected).skip_while(|copy| !is_this(copy));
        let has_earlier = from_this.nth(1).is_some();
        // A job never starts from nothing in place of a save that looks whole.
        let is_on_trial = record.doubt.is_some() || (record.is_presumed_whole && has_earlier);
        let has_second_chance = record.is_presumed_whole || !has_earlier;
        Restored {
            has_save,
            has_only_logs: !has_save,
            doubt: record.doubt.clone(),
            trial: is_on_trial.then(|| Trial { save: record.save.clone(), has_second_chance }),
            passed_over: None,
        }
    }

    /// Chooses the slot's own save, or else the lowest slot's, or else logs.
    pub fn choose(&self) -> Result<(Option<StoredCopy>, Restored), Error> {
        let own = self.slot.store.history(self.slot.number);
        let newest = own.saves(&self.slot.rejected).next();
        let matching = self.peers.iter().filter_map(|&peer| {
            let theirs = self.slot.store.history(peer);
            own.older_match(&theirs.saves(&self.slot.rejected).next()?.record, &self.slot.rejected)
        });
        let matching = matching.min_by_key(|copy| copy.record.saved_at);
        let copy = (matching.or(newest).cloned())
            .or_else(|| self.lowest_save())
            .or_else(|| own.ambiguous_logs().cloned())
            .or_else(|| self.lowest_ambiguous_logs())
            .or_else(|| own.best(&self.slot.rejected).cloned());

        let mut restored = self.restored(copy.as_ref());
        let rejected = own.0.iter().find(|copy| {
            !copy.record.is_set_aside && self.slot.rejected.contains(&copy.record.save)
        });
        if let Some(rejected) = rejected {
            let place = rejected.version.join(self.slot.name()?);
            restored.passed_over = Some(format!(
                "does not use the checkpoint that an attempt failed on, which is kept in {}",
                place.display()
            ));
        } else if matching.is_some() {
            let why = "goes back one checkpoint, since the newest is missing for another member";
            restored.passed_over = Some(why.into());
        }
        // The slot's link, whose path `show` prints, must follow a fallback and a return from one.
        if own.0.len() > 1 {
            self.slot.commit_history(&own)?;
        }
        Ok((copy, restored))
    }

    fn lowest_ambiguous_logs(&self) -> Option<StoredCopy> {
        self.slot.store.history(*self.slot.store.slots().first()?).ambiguous_logs().cloned()
    }

    /// Returns the newest save of the lowest slot that has one.
    pub fn lowest_save(&self) -> Option<StoredCopy> {
        let newest =
            |slot| self.slot.store.history(slot).saves(&self.slot.rejected).next().cloned();
        self.slot.store.slots().into_iter().find_map(newest)
    }
}
