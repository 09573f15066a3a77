//! A launcher that turns a model's name into the command of one of TGS's workloads.

mod catalogue;
#[cfg(test)]
mod tests;

use std::num::NonZeroU64;

use catalogue::Catalogue;
use schedhost_sdk::{
    JobId,
    launcher::{Launch, Launcher, Member, Mount, Plan, Process},
};
use serde::Deserialize;

/// The address to which workloads send their gRPC reports. Nothing listens there. TGS's client
/// ignores the failure, and the host reads the same figures from the throughput log.
const SCHEDULER: (&str, u16) = ("127.0.0.1", 6889);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Tgs {
    /// The folder on the machine that becomes `/cluster`; by default the job's copy of the project.
    checkout: Option<String>,
    /// Workloads that are added to the built-in ones, or replace those of the same name.
    workloads: Catalogue,
}

#[derive(Deserialize)]
struct Params {
    batch_size: NonZeroU64,
    iterations: NonZeroU64,
    /// The number by which a trace knows the job.
    job_id: Option<JobId>,
    antman_config: Option<String>,
    antman_status: Option<String>,
}

impl Launcher for Tgs {
    fn revise(&self, launch: &Launch, mut plan: Plan) -> Result<Plan, String> {
        let params: Params = launch.params()?;
        let id = params.job_id.unwrap_or(launch.job);
        let mut catalogue = catalogue::built_in();
        catalogue.extend(self.workloads.clone());
        for process in &mut plan.processes {
            let member = launch.member_of(process)?;
            process.argv = command(&catalogue, &process.argv, member, &params, id)?;
            self.add_env_and_mounts(process, member, &params, id)?;
        }
        Ok(plan)
    }
}

/// Builds a workload's command line from the job's command, which is the model's name followed by
/// any further arguments.
fn command(
    catalogue: &Catalogue,
    asked: &[String],
    member: &Member,
    params: &Params,
    id: JobId,
) -> Result<Vec<String>, String> {
    let (model, extra) = match asked {
        [shell, flag, line] if shell == "sh" && flag == "-c" => (line.trim(), &[][..]),
        [model, extra @ ..] => (model.as_str(), extra),
        [] => ("", asked),
    };
    let lower = model.to_ascii_lowercase();
    let model = if catalogue::find(catalogue, model).is_some() { model } else { &lower };
    // A catalogue may put the name in a shell script.
    let is_name = model.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    let (workload, variant) =
        catalogue::find(catalogue, model).filter(|_| is_name).ok_or_else(|| {
            let known = catalogue.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            let remedy = format!("add it to the setting `workloads`, or use one of {known}");
            format!("there is no workload {model:?}; {remedy}")
        })?;
    let gpus = member.placement.devices.len();
    let values = [
        ("{model}", model.to_owned()),
        ("{variant}", variant.to_owned()),
        ("{batch_size}", params.batch_size.to_string()),
        ("{iterations}", params.iterations.to_string()),
        ("{gpus}", gpus.to_string()),
    ];
    let fill = |word: &String| {
        values.iter().fold(word.clone(), |word, (name, value)| replace(&word, name, value))
    };
    let template = workload.several_gpus.as_ref().filter(|_| gpus > 1).unwrap_or(&workload.command);
    let mut argv: Vec<_> = template.iter().map(fill).collect();
    if workload.reports {
        let port = member.free_port()?.to_string();
        let id = id.to_string();
        let more = ["--scheduler_ip", SCHEDULER.0, "--trainer_port", &port, "--job_id", &id];
        argv.extend(more.map(String::from));
    }
    argv.extend_from_slice(extra);
    Ok(argv)
}

impl Tgs {
    /// Gives a process the variables and files that TGS's workloads look for.
    fn add_env_and_mounts(
        &self,
        process: &mut Process,
        member: &Member,
        params: &Params,
        id: JobId,
    ) -> Result<(), String> {
        process.default_env("TGS_WORKER_IP", SCHEDULER.0);
        process.default_env("TGS_WORKER_PORT", SCHEDULER.1);
        process.default_env("TGS_TRAINER_PORT", member.free_port()?);
        process.default_env("TGS_JOB_ID", id);
        process.default_env("SCHEDHOST_STEPS", params.iterations);

        let checkout = self.checkout.as_ref().unwrap_or(&member.folder);
        process.mounts.push(Mount::writable(checkout, "/cluster"));
        for (variable, target, file) in [
            ("GPU_CONFIG_FILE", "/gpu_config.json", &params.antman_config),
            ("GPU_STATUS_FILE", "/gpu_status.json", &params.antman_status),
        ] {
            process.default_env(variable, target);
            let source = file.as_ref().map(|file| format!("{checkout}/{file}"));
            process.mounts.extend(source.map(|source| Mount::writable(source, target)));
        }
        Ok(())
    }
}

/// Replaces the placeholder `name` in a word, but leaves `${name}` for a shell or for the program.
fn replace(word: &str, name: &str, value: &str) -> String {
    let foreign = format!("${name}");
    let parts: Vec<_> = word.split(&foreign).map(|part| part.replace(name, value)).collect();
    parts.join(&foreign)
}

// The name is given explicitly, because the policy already has the package name `tgs`.
schedhost_sdk::export_launcher!(Tgs, name = "tgs");
