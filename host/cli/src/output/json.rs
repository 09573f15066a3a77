//! Builds the documents of `--json`. Their format is public, so it is separate from the records'.

use std::{io, time::SystemTime};

use schedhost_core::{EventKind, Job, Link, Member, Role, Round, Timestamp, units};
use schedhost_runtime::{StateFolder, protocol::MachineStatus};
use serde_json::{Value, json};

use super::{rentals, terminal, text};
use crate::reading::JobView;

pub fn print(document: &Value) -> io::Result<()> {
    terminal::print(format_args!("{document:#}"))
}

pub fn jobs(entries: &[JobView], state: &StateFolder, with_notes: bool) -> Value {
    json!({ "jobs": entries.iter().map(|entry| job(entry, state, with_notes)).collect::<Value>() })
}

fn job(
    JobView { job, waiting, rentals: rented, history }: &JobView,
    state: &StateFolder,
    with_notes: bool,
) -> Value {
    let folder = state.job(job.id);
    let ending = job.ending.as_ref();
    let mut document = json!({
        "id": job.id,
        "name": job.spec.name,
        "state": job.shown_state(),
        "exit_code": ending.and_then(|ending| ending.exit_code),
        "reason": ending.map_or(waiting, |ending| &ending.reason),
        "attempts": job.attempts.len(),
        "metrics": job.metrics,
        "cost_usd": rentals::cost(job.id, rented),
        "rentals": rentals::rentals_json(rented),
        "outputs": folder.outputs(job.attempts.len()).to_string_lossy(),
        "checkpoint": folder.first_checkpoint(job).map(|path| path.display().to_string()),
        "commit": job.spec.revision.as_ref().map(|revision| &revision.commit),
        "dirty": job.spec.revision.as_ref().map(|revision| revision.dirty),
        "tags": job.spec.tags,
        "priority": job.spec.priority,
        "matrix": job.spec.matrix,
        "command": job.spec.roles.first().map(|role| &role.command),
        "roles": job.spec.given_roles().iter().map(role).collect::<Value>(),
        "submitted": time(job.submitted),
        "started": job.attempts.iter().find_map(|attempt| job.start_of(attempt)).map(time),
        "ended": ending.map(|ending| time(ending.at)),
        "members": job.latest_members().map(|latest| member(job, latest)).collect::<Value>(),
    });
    if job.spec.local_sgd.is_some() {
        document["model"] = json!(folder.model(job).map(|path| path.display().to_string()));
        document["rounds"] = history.rounds.iter().map(round).collect();
    }
    if let Some(delegation) = &job.spec.delegation {
        let external = job.attempts.last().and_then(|attempt| attempt.external.as_deref());
        document["outside"] = json!({
            "engine": delegation.engine,
            "name": external.map(|external| &external.name),
            "id": external.map(|external| &external.id),
        });
    }
    if with_notes {
        let notes = history.events.iter().filter_map(|event| match &event.what {
            EventKind::Note(level, text) => {
                Some(json!({ "time": time(event.at), "level": level, "text": text }))
            }
            EventKind::Span(_) => None,
        });
        document["notes"] = notes.collect();
    }
    document
}

fn role(role: &Role) -> Value {
    json!({
        "name": role.name,
        "command": role.command,
        "min_nodes": role.slots - role.optional_slots,
        "max_nodes": role.slots,
        "on_loss": role.on_loss,
        "leads": role.leads,
        "follows_checkpoint": role.follows_checkpoint,
    })
}

fn member(job: &Job, member: &Member) -> Value {
    let (role, index) = job.spec.role_and_index_of(member.slot()).unzip();
    let process = |process: &schedhost_core::Process| {
        let exit_code = process.exit.as_ref().and_then(|exit| exit.code);
        json!({ "rank": process.plan.rank, "argv": process.plan.argv, "exit_code": exit_code })
    };
    json!({
        "slot": member.slot(),
        "role": role.map(|role| &role.name),
        "index": index,
        "machine": member.placement.machine,
        "devices": member.placement.devices,
        "folder": text::folder(job, member),
        "joined": member.joined,
        "lost": member.lost,
        "processes": member.processes.iter().map(process).collect::<Value>(),
    })
}

fn round(round: &Round) -> Value {
    json!({
        "number": round.number,
        "seconds": round.ended.since(round.started).as_secs_f64(),
        "workers": round.work.len(),
        "samples": round.samples(),
        "metrics": round.metrics(),
    })
}

pub fn machines(machines: &[MachineStatus]) -> Value {
    let machine = |MachineStatus { view, spec, .. }: &MachineStatus| {
        let gpus = view.capacity.devices.iter().map(|device| {
            json!({
                "index": device.index,
                "model": device.model,
                "memory_mib": device.memory_mib,
                "free": units(view.free_share(device.index)),
                "used_by": view.foreign.get(&device.index),
            })
        });
        let reason = match &view.link {
            Link::Down { why, .. } => Some(why),
            _ => view.capacity.gpu_fault.as_ref(),
        };
        json!({
            "name": view.name,
            "ssh": spec.destination(),
            "state": if view.link == Link::Up { "up" } else { "unreachable" },
            "reason": reason,
            "cpus": units(view.capacity.cpus),
            "free_cpus": units(view.free_cpus()),
            "memory_mib": view.capacity.memory_mib,
            "free_memory_mib": view.free_memory_mib(),
            "gpus": gpus.collect::<Value>(),
        })
    };
    json!({ "machines": machines.iter().map(machine).collect::<Value>() })
}

pub fn time(at: Timestamp) -> String {
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + at.since(Timestamp(0))).to_string()
}
