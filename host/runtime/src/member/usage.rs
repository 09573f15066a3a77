//! Has a running member sampled, stores the summary now and then, and warns of an idle GPU.

use std::time::{Duration, Instant};

use itertools::Itertools;
use schedhost_core::{IdleGpus, Input, UsageSummary, WHOLE, format_duration};
use schedhost_fleet::{Sampling, SamplingRequest, Workspace};
use tokio::time::sleep;

use super::{record::MemberRecord, reporter::Reporter};
use crate::now;

/// A member that ends sooner than this costs no message and no record.
const START_DELAY: Duration = Duration::from_millis(1500);
/// Storing a summary costs a flush, so it is not done for each sample.
const STORE_INTERVAL: Duration = Duration::from_secs(60);

/// Samples the member until the future is dropped.
pub(super) async fn keep_sampling<T>(
    record: &MemberRecord,
    workspace: &Workspace,
    reporter: &Reporter,
) -> T {
    // The member of a delegated job only talks to the external scheduler.
    if record.spec().delegation.is_some() {
        return std::future::pending().await;
    }
    sleep(START_DELAY).await;
    let request = request(record);
    let stored = request.summary;
    let sampling = workspace.sample(request);
    let mut tracker = Tracker { record, reporter, sampling, stored, has_warned: stored.has_warned };
    let mut idle_gpus = IdleGpus::default();
    let mut next_store = Instant::now();
    loop {
        let sample = tracker.sampling.next_sample().await;
        let idle = idle_gpus.observe(&sample, now());
        if !idle.is_empty() && !tracker.has_warned {
            tracker.warn(&idle);
        }
        if Instant::now() >= next_store {
            tracker.store();
            next_store = Instant::now() + STORE_INTERVAL;
        }
    }
}

fn request(record: &MemberRecord) -> SamplingRequest {
    let member = record.member();
    // A job that sees all GPUs need not use those that it was assigned.
    let gpus = if record.spec().sees_all_gpus { &[][..] } else { &member.placement.devices[..] };
    SamplingRequest {
        member: member.id,
        gpus: gpus.to_vec(),
        shares_gpus: record.role().is_some_and(|role| role.needs.gpu_share < WHOLE),
        is_in_container: record.plans().iter().any(|plan| plan.clean_up.is_some()),
        summary: member.usage.unwrap_or_default(),
    }
}

struct Tracker<'a> {
    record: &'a MemberRecord,
    reporter: &'a Reporter,
    sampling: Sampling,
    stored: UsageSummary,
    has_warned: bool,
}

impl Tracker<'_> {
    fn warn(&mut self, idle: &[u32]) {
        self.reporter.warn(format!(
            "{} has left {} idle for {}; check that the program uses each GPU that it asks for, \
             and that it is not stuck",
            self.record,
            idle.iter().map(|index| format!("GPU {index}")).join(", "),
            format_duration(IdleGpus::LIMIT)
        ));
        self.has_warned = true;
        self.store();
    }

    fn store(&mut self) {
        let summary = UsageSummary { has_warned: self.has_warned, ..self.sampling.summary() };
        if summary != self.stored {
            self.stored = summary;
            self.reporter.input(Input::UsageMeasured(self.record.id(), summary));
        }
    }
}

/// A member's task ends by being cancelled, so this is where its last samples are stored.
impl Drop for Tracker<'_> {
    fn drop(&mut self) {
        self.store();
    }
}
