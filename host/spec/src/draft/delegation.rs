//! Checks and drafts jobs whose last launcher hands them to an external scheduler.

use itertools::Itertools;
use schedhost_core::{Environment, JobSpec, OnLoss, PluginRef};

use super::{
    error::{DraftError, KeyProblem},
    request::{Context, ExternalScheduler, JobRequest, Launchers},
};

/// Marks the specs as delegated if their last launcher delegates. Other specs stay unchanged.
pub(super) fn delegate(
    specs: &mut [JobSpec],
    request: &JobRequest,
    context: Context,
) -> Result<(), DraftError> {
    let own_launchers = specs.first().map_or(&[][..], |spec| &spec.launchers[1..]);
    let Some(scheduler) = external_scheduler(own_launchers, context.launchers)? else {
        return Ok(());
    };
    let job = &request.keys;
    let on = submit_hosts(request, context.machines, &scheduler.name)?;
    for spec in specs.iter_mut() {
        if let Some((key, why)) = unsupported_key(spec, &scheduler) {
            let problem = format!("a job for {} cannot have `{key}`: {why}", scheduler.name);
            return Err(KeyProblem::new(key, problem).into());
        }
        // Unless the user gave `cpus`, the external scheduler applies its own default, which may be
        // no limit at all.
        for role in &mut spec.roles {
            let own = job.roles.get(&role.name).and_then(|role| role.cpus);
            role.needs.cpus = own.or(job.cpus).map_or(0, |_| role.needs.cpus);
        }
        spec.on.clone_from(&on);
        spec.delegate(scheduler.name.clone(), scheduler.shares_files);
    }
    // The launchers are tried now, so that a refusal comes before the project is uploaded.
    let slot_count =
        |spec: &&JobSpec| spec.given_roles().iter().map(|role| role.slots).sum::<u32>();
    for spec in specs.iter().unique_by(slot_count) {
        context.launchers.check_delegated(spec).map_err(|why| KeyProblem::new("launcher", why))?;
    }
    Ok(())
}

fn external_scheduler(
    chosen: &[PluginRef],
    launchers: &dyn Launchers,
) -> Result<Option<ExternalScheduler>, KeyProblem> {
    for (index, launcher) in chosen.iter().enumerate() {
        let scheduler = launchers
            .external_scheduler(launcher)
            .map_err(|why| KeyProblem::new("launcher", why))?;
        if scheduler.is_none() {
            continue;
        }
        if index + 1 < chosen.len() {
            let problem = "hands the job to an external scheduler, so it must be the last launcher";
            return Err(KeyProblem::new("launcher", format!("{} {problem}", launcher.name)));
        }
        return Ok(scheduler);
    }
    Ok(None)
}

/// Returns the machines from which the job may be submitted to the external scheduler.
fn submit_hosts(
    request: &JobRequest,
    machines: &[String],
    scheduler: &str,
) -> Result<Vec<String>, DraftError> {
    let on = &request.keys.on.0;
    if request.mock {
        Err(DraftError::MockIsDelegated { scheduler: scheduler.to_owned() })
    } else if !on.is_empty() {
        Ok(on.iter().unique().cloned().collect())
    } else if machines.len() <= 1 {
        Ok(machines.to_vec())
    } else {
        let machines = machines.join(", ");
        let problem =
            format!("say with `on` or --on which machine reaches {scheduler}: {machines}");
        Err(KeyProblem::new("launcher", problem).into())
    }
}

/// Returns a key of the job that the external scheduler would ignore, and the reason.
fn unsupported_key(
    spec: &JobSpec,
    scheduler: &ExternalScheduler,
) -> Option<(&'static str, &'static str)> {
    const STARTS_TOGETHER: &str =
        "the external scheduler starts and ends all of its nodes together";
    const NO_SHARED_FILES: &str = "the external scheduler's nodes do not see the machine's \
            files, so use the image, or that scheduler's own volumes";
    let shares_files = scheduler.shares_files;
    let any_role = |test: fn(&schedhost_core::Role) -> bool| spec.roles.iter().any(test);
    let installs = matches!(spec.environment, Environment::File(_));
    let keys = [
        (
            "rounds",
            spec.local_sgd.is_some(),
            "weights are sent only to machines that schedhost connects to",
        ),
        ("cloud", spec.may_rent(), "the external scheduler has machines of its own"),
        (
            "ports",
            !spec.ports.is_empty(),
            "schedhost does not connect to the external scheduler's nodes",
        ),
        ("follows_checkpoint", any_role(|role| role.follows_checkpoint), STARTS_TOGETHER),
        ("on_loss", any_role(|role| role.on_loss != OnLoss::Restart), STARTS_TOGETHER),
        ("nodes", any_role(|role| role.optional_slots > 0), "give one count, not a range"),
        ("outputs", !shares_files && !spec.outputs.is_empty(), NO_SHARED_FILES),
        ("checkpoint", !shares_files && spec.checkpoint.is_some(), NO_SHARED_FILES),
        ("data", !shares_files && !spec.data.is_empty(), NO_SHARED_FILES),
        ("setup", !shares_files && spec.setup.is_some(), NO_SHARED_FILES),
        ("environment", !shares_files && installs, NO_SHARED_FILES),
    ];
    keys.into_iter().find(|(_, is_given, _)| *is_given).map(|(key, _, why)| (key, why))
}
