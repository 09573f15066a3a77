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
            let counts = [Some(format!("--workers={slots}")), gpus("gpus", needs)];
            Ok(counts.into_iter().flatten().chain(resources(settings, "", needs)).collect())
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
    let is_alone = count("worker") == 1 && count("ps") == 0;
    if is_alone && count("chief") == 1 {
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
    options.extend(gpus("gpus", first));
    for Role { name, slots, needs, .. } in roles {
        match name.as_str() {
            "ps" => {
                options.extend([format!("--ps={slots}")].into_iter().chain(gpus("ps-gpus", needs)))
            }
            "worker" if is_alone => options.extend(resources(settings, "chief-", needs)),
            "worker" => {}
            _ => options.push(format!("--{name}")),
        }
        options.extend(resources(settings, &format!("{name}-"), needs));
    }
    Ok(options)
}

fn gpus(name: &str, needs: &Needs) -> Option<String> {
    (needs.gpus > 0).then(|| format!("--{name}={}", needs.gpus))
}

fn resources(
    settings: &Arena,
    prefix: &str,
    needs: &Needs,
) -> impl Iterator<Item = String> + use<> {
    let cpu = (needs.cpus > 0).then(|| (f64::from(needs.cpus) / f64::from(WHOLE)).to_string());
    let memory = (needs.memory_mib > 0).then(|| format!("{}Mi", needs.memory_mib));
    let cpu = option(&format!("{prefix}cpu"), &settings.cpu.clone().or(cpu));
    cpu.into_iter().chain(option(&format!("{prefix}memory"), &settings.memory.clone().or(memory)))
}
