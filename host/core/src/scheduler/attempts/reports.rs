//! Records what members report about their set-up, their checkpoints, metrics and usage.

use crate::{
    Ending, Job, Member, MemberId, MetricPoint, Metrics, Reason, Stage, Timestamp, Trial,
    UsageSummary, WorkspaceInfo,
    scheduler::job_handle::{JobHandle, Next},
};

/// The metric that gives the training step of the other values in its report.
const STEP_METRIC: &str = "step";

pub fn prepared(job: &mut JobHandle, id: MemberId, workspace_info: WorkspaceInfo) -> Next {
    let Some(member) = job.edit_member(id, Stage::Preparing) else { return Next::Wait };
    member.workspace_info = Some(workspace_info);
    member.stage = Stage::Prepared;
    Next::Advance
}

/// Returns the ending of a member that could not be prepared or started, unless it is stopping.
pub fn fault_ending(
    job: &JobHandle,
    id: MemberId,
    problem: String,
    exit_code: Option<i32>,
) -> Option<Ending> {
    let member = job.member(id).filter(|member| member.stage < Stage::Stopping)?;
    let reason = Reason::CouldNotStart { machine: member.placement.machine.clone(), problem };
    Some(Ending { exit_code, ..Ending::failure(job.now(), reason) })
}

pub fn restored_on_trial(job: &mut JobHandle, id: MemberId, trial: Trial) -> Next {
    if job.member(id).is_some_and(|member| member.stage == Stage::Preparing)
        && let Some(attempt) = job.edit_attempt()
    {
        if trial.has_second_chance {
            attempt.second_chances.insert(trial.save.clone());
        }
        attempt.saves_on_trial.insert(id.index, trial.save);
    }
    Next::Wait
}

pub fn checkpointed(job: &mut JobHandle, id: MemberId, at: Timestamp) -> Next {
    if job.member(id).is_some_and(Member::is_present)
        && let Some(attempt) = job.edit_attempt()
    {
        attempt.saved = attempt.saved.max(Some(at));
        attempt.accept_save_of(id.index);
    }
    Next::Wait
}

pub fn usage_measured(job: &mut JobHandle, id: MemberId, summary: UsageSummary) -> Next {
    if job.member(id).is_some_and(|member| member.stage != Stage::Released) {
        job.edit().members[id.index].usage = Some(summary);
    }
    Next::Wait
}

/// Updates the job's latest metrics from a member's report, and adds the values that count to their
/// series.
pub fn metrics_reported(job: &mut JobHandle, id: MemberId, rank: u32, metrics: Metrics) -> Next {
    let Some(member) = job.member(id).filter(|member| member.is_present()) else {
        return Next::Wait;
    };
    let attempt = member.attempt;
    let at = job.now();
    let step = step_of(&metrics);
    for (name, value) in update_latest_metrics(job.edit(), id, rank, metrics) {
        job.outbox.add_metric_point(id.job, name, MetricPoint { at, attempt, step, value });
    }
    Next::Wait
}

fn step_of(metrics: &Metrics) -> Option<u64> {
    let step = *metrics.get(STEP_METRIC)?;
    let is_whole_number = (0.0..u64::MAX as f64).contains(&step) && step.fract() == 0.0;
    is_whole_number.then_some(step as u64)
}

/// Returns the values that were accepted. The leader's values count, as do those of a role that
/// scores the checkpoints. A metric that neither has reported is taken from the lowest other rank.
/// A metric whose value is no longer finite is removed.
fn update_latest_metrics(job: &mut Job, id: MemberId, rank: u32, metrics: Metrics) -> Metrics {
    let role = job.spec.role_and_index_of(job.members[id.index].slot());
    let scores = role.is_some_and(|(role, index)| role.follows_checkpoint && index == 0);
    let leads = scores || job.training.leader.map_or(rank == 0, |leader| leader == id);
    let mut accepted = Metrics::new();
    for (name, value) in metrics {
        let is_unreported = !job.metrics.contains_key(&name);
        if leads {
            job.reporters.remove(&name);
        } else if job.reporters.get(&name).map_or(is_unreported, |&lowest| rank <= lowest) {
            job.reporters.insert(name.clone(), rank);
        } else {
            continue;
        }
        if value.is_finite() {
            job.metrics.insert(name.clone(), value);
            accepted.insert(name, value);
        } else {
            job.metrics.remove(&name);
        }
    }
    accepted
}
