//! Moves old jobs to the store's archive, away from the engine's thread.

use tokio::task::JoinHandle;

use super::Services;

#[derive(Default)]
pub(super) struct Archiving {
    task: Option<JoinHandle<()>>,
}

impl Archiving {
    pub fn start_if_due(&mut self, services: &Services) {
        let is_running = self.task.as_ref().is_some_and(|task| !task.is_finished());
        if is_running || !services.store.is_archiving_due() {
            return;
        }
        let store = services.store.clone();
        self.task = Some(services.file_work.spawn_blocking(move || {
            if let Err(error) = store.archive_old_jobs() {
                tracing::warn!("cannot archive old jobs, so they stay where they are: {error}");
            }
        }));
    }
}
