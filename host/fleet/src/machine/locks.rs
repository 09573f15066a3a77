//! Keeps this host's members from working on the same thing on a machine at once.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use tokio::sync::{Mutex, OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

/// Locks by name. A lock exists only while somebody holds it or waits for it.
#[derive(Default)]
pub(crate) struct Locks(Mutex<HashMap<String, Weak<RwLock<()>>>>);

impl Locks {
    pub async fn exclusive(&self, name: &str) -> OwnedRwLockWriteGuard<()> {
        self.get(name).await.write_owned().await
    }

    pub async fn shared(&self, name: &str) -> OwnedRwLockReadGuard<()> {
        self.get(name).await.read_owned().await
    }

    async fn get(&self, name: &str) -> Arc<RwLock<()>> {
        let mut locks = self.0.lock().await;
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(name).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(name.to_owned(), Arc::downgrade(&lock));
        lock
    }
}
