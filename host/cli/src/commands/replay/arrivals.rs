//! Turns the rows of a trace, and the project's `[replay]` table, into ordinary jobs.

use std::{path, time::Duration};

use anyhow::{Context, Result, bail};
use schedhost_compat::tgs::{self, Task, launch};
use schedhost_core::{JobSpec, Needs, WHOLE};
use schedhost_fleet::Access;
use schedhost_sandbox::builtin;
use schedhost_spec::config::{Command, Job, Launcher, values::ProjectPath};
use serde_json::{Map, Value, json};

use crate::{
    args::replay::Replay,
    drafting::{KeyOrigin, draft_job},
    plugin_lookup::PluginLookup,
    project::Project,
};

const WORKLOADS: &str = "launchers/tgs.wasm";
const CONTAINERS: &str = "launchers/docker.wasm";

/// A job, and when to submit it.
pub struct Arrival {
    pub task: Task,
    pub due: Duration,
    pub spec: JobSpec,
}

/// Reads the trace, and returns its jobs in the order of submission.
pub fn read(args: &Replay, project: &Project, lookup: &PluginLookup) -> Result<Vec<Arrival>> {
    let tasks = tgs::read(&args.trace)?;
    let job = template(args, project)?;
    let mut draft = draft_job(lookup, "replay", &job, KeyOrigin::CommandLine)?;
    let base = draft.specs.pop().context("[replay] describes no job")?;
    let arrival = |task: Task| {
        let mut spec = JobSpec { name: format!("job_{}", task.id), ..base.clone() };
        spec.params.extend(launch::job_params(&task, args.image.as_deref()));
        let role = &mut spec.roles[0];
        role.command = vec![task.model.clone()];
        role.needs = Needs {
            // TGS counts no CPUs.
            cpus: job.cpus.map_or(0, |cpus| cpus.thousandths()),
            gpus: task.gpus.into(),
            gpu_share: WHOLE / task.class.sharers(),
            gpu_model: task.class.is_mig().then(|| "MIG".into()).or(job.gpu.clone()),
            ..role.needs.clone()
        };
        Arrival { due: task.submitted.div_f64(args.speed), task, spec }
    };
    Ok(tasks.into_iter().map(arrival).collect())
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
    job.command = Some(Command::Argv(vec!["model".into()]));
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
