//! Gives handlers the store, whether a scheduler has it open or not.

use std::sync::Arc;

use parking_lot::Mutex;
use schedhost_api::ApiError;
use schedhost_runtime::{Lock, StateFolder};
use schedhost_store::Store;
use tokio::task::spawn_blocking;

use crate::error::Result;

/// A state folder's records. Cloning it is cheap.
#[derive(Clone)]
pub(crate) struct Records {
    state: StateFolder,
    access: Arc<Mutex<Access>>,
}

enum Access {
    /// No request has needed the store yet, so the state folder is not locked.
    Unopened,
    /// The store was opened for reading, and no scheduler runs.
    Opened(Store, Lock),
    SharedWithScheduler(Store),
    Closed,
}

impl Access {
    fn close(self) {
        if let Self::Opened(store, lock) = self {
            store.close();
            drop(lock);
        }
    }
}

impl Records {
    pub fn of_scheduler(state: StateFolder, store: Store) -> Self {
        Self { state, access: Arc::new(Mutex::new(Access::SharedWithScheduler(store))) }
    }

    /// Returns records that are opened when they are first read.
    pub fn unopened(state: StateFolder) -> Self {
        Self { state, access: Arc::new(Mutex::new(Access::Unopened)) }
    }

    pub fn state(&self) -> &StateFolder {
        &self.state
    }

    pub fn has_scheduler(&self) -> bool {
        matches!(*self.access.lock(), Access::SharedWithScheduler(_))
    }

    /// Calls `read` on a thread that may block.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Store, &StateFolder) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let records = self.clone();
        spawn_blocking(move || read(&records.store()?, &records.state)).await?
    }

    /// Returns whether it is known, without opening the store, that every job has ended.
    pub fn have_all_ended(&self) -> Result<bool> {
        if !matches!(*self.access.lock(), Access::Unopened) {
            return Ok(false);
        }
        let lock = self.lock_state_folder()?;
        Ok(self.state.is_finalized(&lock))
    }

    /// Closes the store and unlocks the state folder if a request opened them, so that other commands
    /// need not wait for slow work on what was read. A later read opens them again.
    pub fn release(&self) {
        let mut access = self.access.lock();
        if matches!(*access, Access::Opened(..)) {
            std::mem::replace(&mut *access, Access::Unopened).close();
        }
    }

    /// Lets go of the store, so that whoever opened it can close it. Later reads fail.
    pub fn close(&self) {
        std::mem::replace(&mut *self.access.lock(), Access::Closed).close();
    }

    fn store(&self) -> Result<Store> {
        let mut access = self.access.lock();
        match &*access {
            Access::Opened(store, _) | Access::SharedWithScheduler(store) => Ok(store.clone()),
            Access::Closed => Err(ApiError::unavailable().into()),
            Access::Unopened => {
                let lock = self.lock_state_folder()?;
                let store = self.state.open_store(&lock)?;
                *access = Access::Opened(store.clone(), lock);
                Ok(store)
            }
        }
    }

    /// Fails as unavailable while another process has the lock. That process is a daemon that is
    /// starting or another reader, so the client tries again.
    fn lock_state_folder(&self) -> Result<Lock> {
        Ok(self.state.try_lock()?.ok_or_else(ApiError::unavailable)?)
    }
}
