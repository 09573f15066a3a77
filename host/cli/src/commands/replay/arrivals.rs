//! Turns the rows of a trace, and the project's `[replay]` table, into ordinary jobs.

use std::{num::NonZero, path, time::Duration};

use anyhow::{Context, Result, bail};
use schedhost_compat::tgs::{self, Task, launch};
use schedhost_core::JobSpec;
use schedhost_fleet::Access;
use schedhost_sandbox::builtin;
use schedhost_spec::{
    config::{
        Command, Job, Launcher,
        values::{Amount, Gpus, ProjectPath},
    },
    draft::JobRequest,
};
use serde_json::{Map, Value, json};

use crate::{
    args::replay::Replay,
    drafting::{DraftedJobs, KeyOrigin},
    plugin_lookup::PluginLookup,
    project::Project,
};

const WORKLOADS: &str = "launchers/tgs.wasm";
const CONTAINERS: &str = "launchers/docker.wasm";

/// A job, and when to submit it.
pub struct Arrival {
    pub task: Task,
    pub due: Duration,
    pub request: JobRequest,
    /// The spec that the daemon will make of the request.
    pub spec: JobSpec,
}

/// Reads the trace, and returns its jobs in the order of submission.
pub fn read(args: &Replay, project: &Project, lookup: &PluginLookup) -> Result<Vec<Arrival>> {
    let tasks = tgs::read(&args.trace)?;
    let job = template(args, project)?;
    let base = project.job_request("replay", &job);
    let arrival = |task: Task| {
        let request = request_for(&task, base.clone(), args);
        let DraftedJobs { mut requests, mut drafts } =
            DraftedJobs::new(lookup, vec![request], KeyOrigin::CommandLine)?;
        let spec = drafts.remove(0).specs.pop().context("[replay] describes no job")?;
        Ok(Arrival {
            due: task.submitted.div_f64(args.speed),
            task,
            request: requests.remove(0),
            spec,
        })
    };
    tasks.into_iter().map(arrival).collect()
}

/// Adds one row of the trace to the keys that all rows share.
fn request_for(task: &Task, mut request: JobRequest, args: &Replay) -> JobRequest {
    request.name = format!("job_{}", task.id);
    request.defaults.gpu_sharers = u8::try_from(task.class.sharers()).ok().and_then(NonZero::new);
    let keys = &mut request.keys;
    keys.params.extend(launch::job_params(task, args.image.as_deref()));
    keys.command = Some(Command::Argv(vec![task.model.clone()]));
    // TGS counts no CPUs.
    keys.cpus.get_or_insert(Amount(0.0));
    keys.gpus = Some(Gpus::Whole(task.gpus.into()));
    if task.class.is_mig() {
        keys.gpu = Some("MIG".into());
    }
    request
}

impl Arrival {
    /// Returns whether a launcher has been told where TGS's CUDA library is.
    pub fn has_library(&self) -> bool {
        self.spec.launchers.iter().any(|launcher| launcher.settings.contains_key("tgs_library"))
    }
}

/// Returns the keys that all jobs of the replay share.
fn template(args: &Replay, project: &Project) -> Result<Job> {
    let mut job = project.config.replay.clone();
    let misplaced = [
        ("command", job.command.is_some()),
        ("script", job.script.is_some()),
        ("gpus", job.gpus.is_some()),
        ("nodes", job.nodes.is_some()),
        ("roles", !job.roles.is_empty()),
        ("matrix", !job.matrix.is_empty()),
        ("after", !job.after.0.is_empty()),
        ("resume_args", !job.resume_args.0.is_empty()),
    ];
    if let Some((key, _)) = misplaced.into_iter().find(|(_, is_set)| *is_set) {
        let problem = "the trace says what runs, when and on how many GPUs; remove this";
        bail!(project.source.error(&["replay", key], problem));
    }
    if !job.cloud.0.is_empty() {
        bail!(project.source.error(&["replay", "cloud"], "a replay rents nothing; remove this"));
    }
    if job.activate.is_none() {
        job.environment.get_or_insert(ProjectPath("none".into()));
    }
    if job.launcher.0.is_empty() {
        let plain = |name: &str| Launcher { plugin: name.into(), settings: Map::new() };
        job.launcher.0 = [WORKLOADS, CONTAINERS].map(plain).into();
    }

    let checkout = args.tgs.as_ref().map(path::absolute).transpose()?;
    let is_all_here = project.machines.values().all(|machine| machine.access == Access::Local);
    let is_checkout = is_all_here && project.folder.join(launch::LIBRARY_FILE).is_file();
    let set_checkout = |settings: &mut Map<String, Value>, key: &str| {
        let own = (is_checkout && !settings.contains_key(key)).then_some(&project.folder);
        let folder = checkout.as_ref().or(own);
        settings.extend(folder.map(|folder| (key.to_owned(), folder.to_string_lossy().into())));
    };
    for Launcher { plugin, settings } in &mut job.launcher.0 {
        let code = builtin(&format!("launchers/{plugin}")).or(builtin(plugin));
        if code == builtin(WORKLOADS) {
            set_checkout(settings, "checkout");
        } else if code == builtin(CONTAINERS) {
            set_checkout(settings, "tgs_library");
            for (key, value) in launch::CONTAINER_DEFAULTS {
                settings.entry(key).or_insert(value.into());
            }
            if let Value::Array(mounts) = settings.entry("mounts").or_insert(json!([])) {
                mounts.extend(args.mounts.iter().map(|mount| json!(mount)));
            }
        }
    }
    Ok(job)
}
