//! Builds the documents of `--json`. Their format is public and stable, unlike that of the views.

use std::io;

use schedhost_api::views::{
    EventView, GpuView, JobView, MachineView, MemberView, ProcessView, RoleView, RoundView,
};
use schedhost_core::{Link, Usage, units};
use serde_json::{Value, json};

use super::{format::time, rentals, terminal};

pub fn print(document: &Value) -> io::Result<()> {
    terminal::print(format_args!("{document:#}"))
}

pub fn jobs(jobs: &[JobView]) -> Value {
    json!({ "jobs": jobs.iter().map(job).collect::<Value>() })
}

pub fn jobs_with_notes(jobs: &[JobView]) -> Value {
    let with_notes = |view: &JobView| {
        let mut document = job(view);
        document["notes"] = view.notes.iter().filter_map(note).collect();
        document
    };
    json!({ "jobs": jobs.iter().map(with_notes).collect::<Value>() })
}

fn job(job: &JobView) -> Value {
    let mut document = json!({
        "id": job.id,
        "name": job.name,
        "state": job.state,
        "exit_code": job.exit_code(),
        "reason": job.reason,
        "attempts": job.attempts.len(),
        "metrics": job.metrics,
        "cost_usd": job.cost,
        "rentals": rentals::rentals_json(&job.rentals),
        "outputs": job.files.outputs,
        "checkpoint": job.files.checkpoint,
        "commit": job.revision.as_ref().map(|revision| &revision.commit),
        "dirty": job.revision.as_ref().map(|revision| revision.dirty),
        "tags": job.tags,
        "priority": job.priority,
        "matrix": job.matrix,
        "command": job.roles.first().map(|role| &role.command),
        "roles": job.roles.iter().map(role).collect::<Value>(),
        "submitted": time(job.submitted),
        "started": job.attempts.iter().find_map(|attempt| attempt.started).map(time),
        "ended": job.ending.map(|ending| time(ending.at)),
        "members": job.latest_members().map(member).collect::<Value>(),
    });
    if job.training.is_some() {
        document["model"] = json!(job.files.model);
        document["rounds"] = job.rounds.iter().map(round).collect();
    }
    if let Some(external) = &job.external {
        document["outside"] =
            json!({ "engine": external.scheduler, "name": external.name, "id": external.id });
    }
    document
}

fn note(event: &EventView) -> Option<Value> {
    let (level, text) = event.as_note()?;
    Some(json!({ "time": time(event.at), "level": level, "text": text }))
}

fn role(role: &RoleView) -> Value {
    json!({
        "name": role.name,
        "command": role.command,
        "min_nodes": role.min_nodes,
        "max_nodes": role.max_nodes,
        "on_loss": role.on_loss,
        "leads": role.leads,
        "follows_checkpoint": role.follows_checkpoint,
    })
}

fn member(member: &MemberView) -> Value {
    let process = |process: &ProcessView| {
        let exit_code = process.exit.as_ref().and_then(|exit| exit.code);
        json!({ "rank": process.rank, "argv": process.argv, "exit_code": exit_code })
    };
    json!({
        "slot": member.slot,
        "role": member.role,
        "index": member.index_in_role,
        "machine": member.machine,
        "devices": member.devices,
        "folder": member.folder,
        "joined": member.joined,
        "lost": member.lost,
        "processes": member.processes.iter().map(process).collect::<Value>(),
        "usage": {
            "now": member.usage.map(usage),
            "mean": member.mean_usage.map(usage),
            "peak": member.peak_usage.map(usage),
        },
    })
}

fn usage(usage: Usage) -> Value {
    json!({
        "cpus": usage.cpus.map(units),
        "memory_mib": usage.memory_mib,
        "gpu_percent": usage.gpu_percent,
        "gpu_memory_mib": usage.gpu_memory_mib,
    })
}

fn round(round: &RoundView) -> Value {
    json!({
        "number": round.number,
        "seconds": round.seconds(),
        "workers": round.workers,
        "samples": round.samples,
        "metrics": round.metrics,
        "sent_bytes": round.link.sent_bytes,
        "received_bytes": round.link.received_bytes,
        "link_seconds": round.link.time.as_secs_f64(),
    })
}

pub fn machines(machines: &[MachineView]) -> Value {
    json!({ "machines": machines.iter().map(machine).collect::<Value>() })
}

fn machine(machine: &MachineView) -> Value {
    let gpu = |gpu: &GpuView| {
        json!({
            "index": gpu.index,
            "model": gpu.model,
            "memory_mib": gpu.memory_mib,
            "free": units(gpu.free_share),
            "used_by": gpu.used_by,
            "used_percent": gpu.usage.and_then(|usage| usage.gpu_percent),
            "used_memory_mib": gpu.usage.and_then(|usage| usage.gpu_memory_mib),
        })
    };
    let reason = match &machine.link {
        Link::Down { why, .. } => Some(why),
        _ => machine.gpu_fault.as_ref(),
    };
    json!({
        "name": machine.name,
        "ssh": machine.ssh,
        "state": if machine.link == Link::Up { "up" } else { "unreachable" },
        "reason": reason,
        "cpus": machine.cpus,
        "free_cpus": machine.free_cpus,
        "memory_mib": machine.memory_mib,
        "free_memory_mib": machine.free_memory_mib,
        "used_cpus": machine.usage.and_then(|usage| usage.cpus).map(units),
        "used_memory_mib": machine.usage.and_then(|usage| usage.memory_mib),
        "gpus": machine.gpus.iter().map(gpu).collect::<Value>(),
    })
}
