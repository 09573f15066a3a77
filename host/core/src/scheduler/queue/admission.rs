//! Decides whether a job fits on the reachable machines at all, and whether it must wait for them.

use std::time::Duration;

use itertools::Itertools;

use crate::{
    Ending, EventKind, JobSpec, Link, Outcome, Reason, Timestamp, WHOLE,
    ledger::{Devices, Ledger},
    scheduler::cluster::Cluster,
};

/// How long a job waits for machines that are being connected for the first time, although it
/// fits on those that have answered. Otherwise a gang would crowd onto whichever was quickest.
const GANG_CONNECT_GRACE: Duration = Duration::from_secs(5);
/// A job with one slot cannot crowd, so it waits only briefly.
const SOLO_CONNECT_GRACE: Duration = Duration::from_secs(1);

/// The reason why a queued job is not offered to the policy. A sweep's `max_parallel` is handled
/// separately.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::scheduler) enum HoldReason {
    Dependencies,
    Secrets,
    /// Too few machines are reachable, or one has yet to answer.
    AwaitingMachines,
    ConnectGrace,
    /// Another user's processes are using the GPUs that the job needs.
    ForeignDevices,
}

pub(super) enum Admission {
    Admitted,
    /// The job is admitted with fewer GPUs than it would like. The event tells the user so.
    Reduced(Box<JobSpec>, Box<EventKind>),
    /// A machine that the job would fit on may yet answer.
    Undecided,
    Refused(Box<Ending>),
}

/// Admits a new job as soon as it is found to fit on the fleet, or may rent. Refuses the job if every machine
/// has answered and it still does not fit.
pub(super) fn decide(cluster: &Cluster, spec: &JobSpec, now: Timestamp) -> Admission {
    let links = || cluster.ledger.candidates(spec).map(|machine| &machine.link);
    let fits = |spec: &JobSpec| cluster.ledger.could_fit(spec, Devices::All);
    if spec.may_rent() || fits(spec) {
        return Admission::Admitted;
    }
    if links().any(|link| *link == Link::Untried) {
        return Admission::Undecided;
    }
    if let Some((reduced, event)) = reduced_specs(spec).find(|(reduced, _)| fits(reduced)) {
        return Admission::Reduced(Box::new(reduced), Box::new(event));
    }
    let is_any_down = links().any(|link| *link != Link::Up);
    // A job with `max_wait` waits for machines that are down to come back.
    if is_any_down && spec.max_wait.is_some() {
        return Admission::Undecided;
    }
    let mut roles = spec.roles.iter().map(|role| role.needs.describe(role.slots));
    let needs = roles.join(", plus ");
    let fleet = cluster.describe_candidates(spec);
    Admission::Refused(Box::new(if is_any_down {
        Ending::failure(now, Reason::NoReachableMachine { needs, fleet })
    } else {
        Ending::new(Outcome::Rejected, now, Reason::NoSuitableMachine { needs, fleet })
    }))
}

/// Returns the reduced specs that a job with optional GPUs accepts, best first: two members to a
/// GPU, then three and so on, and at last no GPU.
fn reduced_specs(spec: &JobSpec) -> impl Iterator<Item = (JobSpec, EventKind)> {
    let roles = spec.roles.iter().filter(|role| role.needs.gpus_optional);
    let members: u32 = roles.map(|role| role.slots).sum();
    let shares = (2..=members).map(|sharers| (WHOLE / sharers).max(1)).dedup();
    let with_shares = shares.map(|share| (1, share, EventKind::SharesGpus));
    let without_gpus = (members > 0).then_some((0, WHOLE, EventKind::RunsOnCpus));
    with_shares.chain(without_gpus).map(|(gpus, share, event)| {
        let mut reduced = spec.clone();
        for role in reduced.roles.iter_mut().filter(|role| role.needs.gpus_optional) {
            role.needs.gpus = gpus;
            role.needs.gpu_share = share;
        }
        (reduced, event)
    })
}

/// Returns why the fleet cannot take an admitted job now, if it cannot. The result is cached for
/// each shape of job, so it must depend on nothing that `Shape` does not compare.
pub(super) fn fleet_hold(ledger: &Ledger, spec: &JobSpec, now: Timestamp) -> Option<HoldReason> {
    if !ledger.could_fit(spec, Devices::All) {
        Some(HoldReason::AwaitingMachines)
    } else if !ledger.could_fit(spec, Devices::NotForeign) {
        Some(HoldReason::ForeignDevices)
    } else {
        connect_grace_end(ledger, spec, now).map(|_| HoldReason::ConnectGrace)
    }
}

/// Returns when the job's wait for machines that are still connecting ends, if it must wait.
pub(super) fn connect_grace_end(
    ledger: &Ledger,
    spec: &JobSpec,
    now: Timestamp,
) -> Option<Timestamp> {
    let grace = if spec.slot_count() > 1 { GANG_CONNECT_GRACE } else { SOLO_CONNECT_GRACE };
    let until = ledger.last_first_answer? + grace;
    (until > now && ledger.awaits_first_answer(spec)).then_some(until)
}
