//! The series of the jobs' metrics. They are far larger than the jobs' records, so they have their
//! own databases, which are opened only to write or read a series.
//!
//! A thread writes them, so that a commit neither waits for one to open nor fails with it.

mod rows;
mod shards;

use std::{
    collections::HashMap,
    mem,
    path::Path,
    sync::{
        Arc, OnceLock,
        mpsc::{SyncSender, sync_channel},
    },
    thread::{self, JoinHandle},
};

use parking_lot::Mutex;
use rows::JobKey;
pub use rows::MetricSeries;
use schedhost_core::{Job, JobId, MetricPoint};
use shards::{PointsByJob, Shards};

use crate::{Error, disk_reserve::DiskReserve};

/// While this many points wait to be written, further ones are dropped.
const MAX_QUEUED_POINTS: usize = 100_000;

pub(crate) struct SeriesStore {
    shared: Arc<Shared>,
    /// The first point starts the thread, since most commands have none to write. If it cannot be
    /// started, the points wait for the next call of `write_queued`.
    writer: OnceLock<Option<WriterThread>>,
}

impl SeriesStore {
    pub fn beside(live_database: &Path, reserve: DiskReserve) -> Self {
        let shards = Mutex::new(Shards::beside(live_database, reserve));
        Self {
            shared: Arc::new(Shared { queue: Mutex::default(), shards }),
            writer: OnceLock::new(),
        }
    }

    /// Queues points to be written, and does not wait. Each point's job must be among `jobs`, as it
    /// is in the core's effects, because a report also changes the job's latest metrics.
    pub fn enqueue(&self, jobs: &[Job], points: &[(JobId, String, MetricPoint)]) {
        if points.is_empty() {
            return;
        }
        let keys: HashMap<_, _> = jobs.iter().map(|job| (job.id, JobKey::of(job))).collect();
        let points = points
            .iter()
            .filter_map(|(id, name, point)| Some((*keys.get(id)?, name.clone(), *point)));
        let mut queue = self.shared.queue.lock();
        let room = MAX_QUEUED_POINTS.saturating_sub(queue.len());
        queue.extend(points.take(room));
        drop(queue);
        if let Some(writer) = self.writer.get_or_init(|| WriterThread::start(self.shared.clone())) {
            writer.wake();
        }
    }

    /// Returns when every queued point has been written or dropped.
    pub fn write_queued(&self) {
        self.shared.write_queued();
    }

    /// Returns a job's series, including the points that were still queued.
    pub fn read(&self, job: &Job) -> Result<MetricSeries, Error> {
        self.write_queued();
        self.shared.shards.lock().read(JobKey::of(job))
    }
}

impl Drop for SeriesStore {
    fn drop(&mut self) {
        if let Some(writer) = self.writer.take().flatten() {
            writer.finish();
        }
    }
}

/// The state that the writer thread shares with the store.
struct Shared {
    /// The oldest point comes first. This lock is never held during I/O.
    queue: Mutex<Vec<(JobKey, String, MetricPoint)>>,
    shards: Mutex<Shards>,
}

impl Shared {
    fn write_queued(&self) {
        // The shards are locked first, so that two callers cannot write points out of order.
        let mut shards = self.shards.lock();
        let queued = mem::take(&mut *self.queue.lock());
        let mut by_job = PointsByJob::new();
        for (job, name, point) in queued {
            by_job.entry(job).or_default().push((name, point));
        }
        shards.append(&by_job);
    }
}

/// A thread that writes the queued points each time that it is woken.
struct WriterThread {
    wakeups: SyncSender<()>,
    thread: JoinHandle<()>,
}

impl WriterThread {
    fn start(shared: Arc<Shared>) -> Option<Self> {
        let (wakeups, receiver) = sync_channel(1);
        let run = move || receiver.iter().for_each(|()| shared.write_queued());
        let thread = thread::Builder::new().name("metric-series".into()).spawn(run).ok()?;
        Some(Self { wakeups, thread })
    }

    fn wake(&self) {
        // If the channel is full, the thread is due to wake already.
        self.wakeups.try_send(()).ok();
    }

    /// Waits until the thread has handled its last wakeup and ended.
    fn finish(self) {
        drop(self.wakeups);
        self.thread.join().ok();
    }
}
