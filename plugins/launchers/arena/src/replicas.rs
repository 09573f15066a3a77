//! Builds the options for the number of pods and their resources, which differ by kind of job.

use schedhost_sdk::{Needs, Role, WHOLE, launcher::Launch};

use crate::settings::{Arena, Kind, option};

const TF_ROLES: [&str; 4] = ["chief", "worker", "ps", "evaluator"];

pub fn options(settings: &Arena, launch: &Launch) -> Result<Vec<String>, String> {
    for Role { needs, .. } in &launch.roles {
        if needs.gpus > 0 && needs.gpu_share < WHOLE {
            return Err("it asks Kubernetes for whole GPUs only".into());
        } else if needs.gpu_models.is_some() || needs.vram_mib > 0 {
            return Err("Kubernetes chooses GPUs by the labels of its nodes; remove `gpu` and \
                        `vram`, and put `--selector=LABEL=VALUE` in `args`"
                .into());
        }
    }
    match (settings.kind, launch.roles.as_slice()) {
        (Kind::TfJob, [only]) => {
            tensorflow(settings, &[Role { name: "worker".into(), ..only.clone() }])
        }
        (Kind::TfJob, roles) => tensorflow(settings, roles),
        (_, [Role { slots, needs, .. }]) => {
            let mut options = vec![format!("--workers={slots}")];
            options.extend(gpu_option("gpus", needs));
            options.extend(cpu_and_memory_options(settings, "", needs));
            Ok(options)
        }
        _ => Err("only a tfjob has several roles".into()),
    }
}

fn tensorflow(settings: &Arena, roles: &[Role]) -> Result<Vec<String>, String> {
    let count = |name| roles.iter().find(|role| role.name == name).map_or(0, |role| role.slots);
    if let Some(Role { name, .. }) = roles.iter().find(|role| !TF_ROLES.contains(&&*role.name)) {
        return Err(format!("a tfjob has no role {name}; it has {}", TF_ROLES.join(", ")));
    } else if count("chief") > 1 || count("evaluator") > 1 {
        return Err("a tfjob has one chief and one evaluator at most".into());
    }
    // Arena makes a lone worker with no parameter server the chief.
    let worker_becomes_chief = count("worker") == 1 && count("ps") == 0;
    if worker_becomes_chief && count("chief") == 1 {
        return Err("Arena would merge one chief and one worker; give the job two workers".into());
    }
    let mut trainers = roles.iter().filter(|role| role.name != "ps").map(|role| &role.needs);
    let first = trainers.next().ok_or("a tfjob needs a worker or a chief")?;
    if trainers.any(|needs| needs.gpus != first.gpus) {
        return Err(
            "Arena gives the chief, the workers and the evaluator the same number of GPUs".into()
        );
    }

    let mut options = vec![format!("--workers={}", count("worker"))];
    options.extend(gpu_option("gpus", first));
    for Role { name, slots, needs, .. } in roles {
        match name.as_str() {
            "ps" => {
                options.push(format!("--ps={slots}"));
                options.extend(gpu_option("ps-gpus", needs));
            }
            // Arena takes the resources of a worker that becomes the chief from the chief's options.
            "worker" if worker_becomes_chief => {
                options.extend(cpu_and_memory_options(settings, "chief-", needs))
            }
            // The number of workers has been set above.
            "worker" => {}
            _ => options.push(format!("--{name}")),
        }
        options.extend(cpu_and_memory_options(settings, &format!("{name}-"), needs));
    }
    Ok(options)
}

fn gpu_option(name: &str, needs: &Needs) -> Option<String> {
    (needs.gpus > 0).then(|| format!("--{name}={}", needs.gpus))
}

/// Returns the options for a role's pods. The launcher's settings override the job's needs.
fn cpu_and_memory_options(
    settings: &Arena,
    prefix: &str,
    needs: &Needs,
) -> impl Iterator<Item = String> + use<> {
    let cpu = (needs.cpus > 0).then(|| (f64::from(needs.cpus) / f64::from(WHOLE)).to_string());
    let memory = (needs.memory_mib > 0).then(|| format!("{}Mi", needs.memory_mib));
    let cpu_option = option(&format!("{prefix}cpu"), &settings.cpu.clone().or(cpu));
    let memory_option = option(&format!("{prefix}memory"), &settings.memory.clone().or(memory));
    cpu_option.into_iter().chain(memory_option)
}
