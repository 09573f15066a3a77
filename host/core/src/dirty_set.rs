//! Tracks the changes that have yet to be sent to the policies.

use std::collections::BTreeSet;

/// The items that have changed since each policy was last called.
pub(crate) struct DirtySet<T> {
    pub placement: BTreeSet<T>,
    /// This is `None` until an acquisition policy is in use.
    pub acquisition: Option<BTreeSet<T>>,
}

impl<T> Default for DirtySet<T> {
    fn default() -> Self {
        Self { placement: BTreeSet::new(), acquisition: None }
    }
}

impl<T: Clone + Ord> DirtySet<T> {
    pub fn insert(&mut self, item: T) {
        if let Some(acquisition) = &mut self.acquisition {
            acquisition.insert(item.clone());
        }
        self.placement.insert(item);
    }

    pub fn take_for_acquisition(&mut self) -> BTreeSet<T> {
        self.acquisition.as_mut().map(std::mem::take).unwrap_or_default()
    }
}

impl<T: Clone + Ord> Extend<T> for DirtySet<T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, items: I) {
        for item in items {
            self.insert(item);
        }
    }
}
