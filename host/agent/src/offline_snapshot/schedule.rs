//! Decides when to try a snapshot. The work is done in a thread, since a copy can take minutes.

use std::{
    convert::Infallible,
    io,
    path::Path,
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use schedhost_protocol::{
    checkpoint::{HOST_MARKER, SnapshotPlan},
    process::Member,
};

use super::snapshotter::Snapshotter;
use crate::files::basic;

/// The host counts as away once its next survey is this late.
const HOST_DELAY: Duration = Duration::from_secs(5);
/// The host's marker is checked once in each period, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// The settling time of a long period would hold back a stop signal for too long.
const MAX_SETTLING_TIME_BEFORE_STOP: Duration = Duration::from_secs(2);

/// Takes snapshots whenever the host is away, until this is dropped. Dropping it never waits.
pub struct Schedule {
    _sender: Sender<Infallible>,
}

impl Schedule {
    pub fn start(member: &Member, plan: &SnapshotPlan) -> Self {
        let (sender, receiver) = mpsc::channel();
        let snapshotter = Snapshotter::new(member, plan);
        let marker = member.folder.join(HOST_MARKER);
        let plan = plan.clone();
        // The job must run on even if no thread can be started.
        thread::Builder::new().spawn(move || run(&snapshotter, &plan, &marker, &receiver)).ok();
        Self { _sender: sender }
    }
}

/// Starts one try at a snapshot, which gives up when the member is stopped.
pub fn start_before_stop(member: &Member, plan: &SnapshotPlan) -> io::Result<JoinHandle<()>> {
    let snapshotter = Snapshotter::new(member, plan);
    let settling_time = plan.settling_time.min(MAX_SETTLING_TIME_BEFORE_STOP);
    thread::Builder::new().spawn(move || {
        snapshotter.try_snapshot(|| thread::sleep(settling_time));
    })
}

fn run(snapshotter: &Snapshotter, plan: &SnapshotPlan, marker: &Path, end: &Receiver<Infallible>) {
    let runs_for = |pause| end.recv_timeout(pause) == Err(RecvTimeoutError::Timeout);
    let mut marker_time = None;
    let mut host_seen_at = Instant::now();
    let mut tried_at: Option<Instant> = None;
    while runs_for(plan.every.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)) {
        // Only a change of the marker's time counts, because a network disk has its own clock.
        let time = basic::modified(marker);
        if time != marker_time {
            marker_time = time;
            host_seen_at = Instant::now();
        }
        let is_host_away = host_seen_at.elapsed() > plan.every.saturating_add(HOST_DELAY);
        if is_host_away && tried_at.is_none_or(|at| at.elapsed() >= plan.every) {
            let is_being_written = snapshotter.try_snapshot(|| _ = runs_for(plan.settling_time));
            tried_at = (!is_being_written).then(Instant::now);
        }
    }
}
