//! Starts the runtime's tasks and threads. Each way to start one turns a panic into a [`Panic`] that
//! the caller must handle, so that nothing waits for ever on work that has died.

use std::{
    any::Any,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
};

use futures::FutureExt;
use tokio::{sync::oneshot, task::JoinHandle};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{Instrument, Span};

/// The error for work that panicked.
#[derive(Debug, thiserror::Error)]
#[error("schedhost had an internal error: {0}")]
pub(crate) struct Panic(String);

impl Panic {
    fn from_payload(payload: Box<dyn Any + Send>) -> Self {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or(payload.downcast_ref::<&str>().copied());
        Self(message.unwrap_or("a task panicked").to_owned())
    }

    /// Handles the panic of work that nothing waits for.
    pub fn log(self) {
        tracing::warn!("{self}");
    }

    pub fn log_if_any<T>(outcome: Result<T, Self>) {
        if let Err(panic) = outcome {
            panic.log();
        }
    }
}

pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, Panic> {
    catch_unwind(AssertUnwindSafe(work)).map_err(Panic::from_payload)
}

pub(crate) async fn catch_async_panic<T>(work: impl Future<Output = T>) -> Result<T, Panic> {
    AssertUnwindSafe(work).catch_unwind().await.map_err(Panic::from_payload)
}

/// Runs blocking work on tokio's pool, in the caller's span. Dropping the future does not stop it.
pub(crate) async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Panic> {
    let span = Span::current();
    let task = tokio::task::spawn_blocking(move || span.in_scope(|| catch_panic(work)));
    task.await.unwrap_or_else(|error| Err(Panic(error.to_string())))
}

/// Starts blocking work on a new thread, in the caller's span, and returns a future for its result.
/// Unlike tokio's own threads, this one does not delay the exit of the process.
pub(crate) fn spawn_thread<T, W>(
    name: &'static str,
    work: W,
) -> io::Result<impl Future<Output = Result<T, Panic>> + use<T, W>>
where
    T: Send + 'static,
    W: FnOnce() -> T + Send + 'static,
{
    let span = Span::current();
    let (sender, result) = oneshot::channel();
    thread::Builder::new().name(name.into()).spawn(move || {
        sender.send(span.in_scope(|| catch_panic(work))).ok();
    })?;
    Ok(result.map(|result| result.unwrap_or_else(|error| Err(Panic(error.to_string())))))
}

/// Tasks that are cancelled together and waited for together.
#[derive(Clone)]
pub(crate) struct TaskGroup {
    tracker: TaskTracker,
    cancellation: CancellationToken,
}

impl Default for TaskGroup {
    fn default() -> Self {
        // Only a closed tracker can be waited on, and it still accepts tasks.
        let tracker = TaskTracker::new();
        tracker.close();
        Self { tracker, cancellation: CancellationToken::new() }
    }
}

impl TaskGroup {
    /// Starts `work` in the caller's span. If it panics, `on_panic` is called.
    pub fn spawn(
        &self,
        work: impl Future<Output = ()> + Send + 'static,
        on_panic: impl FnOnce(Panic) + Send + 'static,
    ) -> JoinHandle<()> {
        let work = self.cancellation.clone().run_until_cancelled_owned(Box::pin(work));
        let guarded = async move {
            if let Err(panic) = catch_async_panic(work).await {
                on_panic(panic);
            }
        };
        self.tracker.spawn(guarded.in_current_span())
    }

    /// Starts blocking work in the caller's span, and passes its result or its panic to `on_end`.
    /// Cancelling the group does not stop it.
    pub fn spawn_blocking<T>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
        on_end: impl FnOnce(Result<T, Panic>) + Send + 'static,
    ) -> JoinHandle<()> {
        let span = Span::current();
        self.tracker.spawn_blocking(move || span.in_scope(|| on_end(catch_panic(work))))
    }

    /// Is like [`run_blocking`], but the group waits for the work even if the future is dropped.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Panic> {
        let token = self.tracker.token();
        run_blocking(move || {
            let _token = token;
            work()
        })
        .await
    }

    pub fn cancel(&self) {
        self.cancellation.cancel();
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancellation.is_cancelled()
    }

    /// Waits until the group has no task left.
    pub async fn wait(&self) {
        self.tracker.wait().await;
    }
}

/// A daemon's tasks, grouped by how its shutdown treats them.
#[derive(Clone, Default)]
pub(crate) struct DaemonTasks {
    /// These are cancelled at once, because the next daemon repeats their work.
    pub repeatable: TaskGroup,
    /// These clean up on machines, and get a short time to finish.
    pub clean_up: TaskGroup,
    /// These deliver signals to machines, and get a short time to finish.
    pub signals: TaskGroup,
    /// These work on the state folder's files, and must end before the next daemon starts.
    pub file_work: TaskGroup,
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn explode() {
        panic!("boom {}", 1 + 1);
    }

    #[track_caller]
    fn assert_reported(outcome: Result<(), Panic>) {
        assert_eq!(outcome.unwrap_err().to_string(), "schedhost had an internal error: boom 2");
    }

    #[tokio::test]
    async fn every_way_to_start_work_reports_a_panic() {
        let group = TaskGroup::default();
        let (sender, reported) = oneshot::channel();
        group.spawn(async { explode() }, |panic| sender.send(Err(panic)).unwrap());
        assert_reported(reported.await.unwrap());

        let (sender, reported) = oneshot::channel();
        group.spawn_blocking(explode, |outcome| sender.send(outcome).unwrap());
        assert_reported(reported.await.unwrap());

        assert_reported(group.run_blocking(explode).await);
        assert_reported(spawn_thread("test", explode).unwrap().await);
    }

    #[tokio::test]
    async fn a_cancelled_task_reports_nothing_and_has_dropped_its_state_when_the_wait_ends() {
        let group = TaskGroup::default();
        let state = Arc::new(());
        let held = state.clone();
        let work = async move {
            let _held = held;
            std::future::pending().await
        };
        let task = group.spawn(work, |_| unreachable!("a cancellation is not a panic"));
        group.cancel();
        group.wait().await;
        assert_eq!(Arc::strong_count(&state), 1);
        task.await.unwrap();
    }
}
