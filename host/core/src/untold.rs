use std::collections::BTreeSet;

/// What has changed since each policy was last told.
pub(crate) struct DirtySet<T> {
    pub placement: BTreeSet<T>,
    /// None until there is an acquisition policy to tell.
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
        items.into_iter().for_each(|item| self.insert(item));
    }
}
