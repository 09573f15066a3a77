//! Parses the output of sbatch, squeue and sacct.

use schedhost_sdk::delegation::{Output, Phase, Receipt, Status};

/// Both formats print the same fields, separated by `|`. squeue never cuts a field with no width.
pub const SQUEUE: &str = "--Format=Name:|,JobID:|,State:|,exit_code:|,TimeUsed:|,Reason:";
pub const SACCT: &str = "--format=JobName,JobIDRaw,State,ExitCode,Elapsed,Reason";

/// After these errors, the controller may have queued the job although sbatch has failed.
const LOST_REPLIES: [&str; 6] = [
    "timed out",
    "Zero Bytes",
    "Connection reset",
    "Unexpected message",
    "receive failure",
    "send failure",
];

pub fn receipt(output: &Output) -> Receipt {
    let is_lost =
        output.code > 128 || LOST_REPLIES.iter().any(|phrase| output.stderr.contains(phrase));
    match output.text() {
        Ok(text) => {
            // A site's wrapper may print more, and a federation adds `;CLUSTER`.
            let mut ids = text.lines().rev().filter_map(|line| line.trim().split(';').next());
            Receipt::Accepted(ids.find(|id| id.parse::<u32>().is_ok()).map(Into::into))
        }
        Err(error_text) if is_lost => Receipt::Unsure(error_text),
        Err(error_text) => Receipt::Refused(error_text),
    }
}

pub fn read(name: &str, output: &Output) -> Result<Status, String> {
    if output.stderr.contains("accounting storage is disabled") {
        return Ok(Status::new(Phase::Absent));
    }
    let text = output.text()?;
    let row = |line| <[&str; 6]>::try_from(str::splitn(line, 6, '|').collect::<Vec<_>>()).ok();
    let is_ours = |line: &&str| line.strip_prefix(name).is_some_and(|rest| rest.starts_with('|'));
    // In a federation, the copy that runs is listed beside those that were revoked.
    let is_live = |line: &&str| !line.contains("|REVOKED|");
    let ours = || text.lines().filter(is_ours);
    let Some(line) = ours().rfind(is_live).or_else(|| ours().next_back()) else {
        let is_list = text.trim().is_empty() || text.lines().any(|line| row(line).is_some());
        return is_list.then(|| Status::new(Phase::Absent)).ok_or("it printed no list".into());
    };
    let [_, id, state, exit, time, reason] = row(line).ok_or("it printed an incomplete line")?;
    // sacct says `CANCELLED by 1000`.
    let phase = phase(state.split(' ').next().unwrap_or(state))?;
    let detail = match (state, reason.trim()) {
        ("PENDING", "None") | ("RUNNING" | "COMPLETING" | "COMPLETED", _) => "",
        ("FAILED", "None" | "NonZeroExitCode") => "",
        ("PENDING" | "FAILED", reason) => reason,
        (state, _) => state,
    };
    let exit_code = match phase {
        Phase::Succeeded => Some(0),
        Phase::Failed => exit_code(exit).filter(|&code| code != 0),
        _ => None,
    };
    let ran = milliseconds(time).filter(|_| phase != Phase::Waiting);
    Ok(Status { detail: detail.into(), id: Some(id.into()), exit_code, ran, ..Status::new(phase) })
}

fn phase(state: &str) -> Result<Phase, String> {
    Ok(match state {
        "PENDING" | "CONFIGURING" | "POWER_UP_NODE" | "RESV_DEL_HOLD" | "SPECIAL_EXIT" => {
            Phase::Waiting
        }
        "REQUEUED" | "REQUEUE_FED" | "REQUEUE_HOLD" | "EXPEDITING" => Phase::Waiting,
        // Another cluster of a federation has taken the job.
        "REVOKED" => Phase::Waiting,
        "RUNNING" | "COMPLETING" | "RESIZING" | "SIGNALING" | "STAGE_OUT" => Phase::Running,
        "STOPPED" | "SUSPENDED" => Phase::Running,
        "COMPLETED" => Phase::Succeeded,
        "FAILED" | "BOOT_FAIL" | "DEADLINE" | "NODE_FAIL" | "OUT_OF_MEMORY" | "TIMEOUT" => {
            Phase::Failed
        }
        "CANCELLED" => Phase::Cancelled,
        "PREEMPTED" => Phase::Preempted,
        _ => {
            return Err(format!(
                "the job is in the state {state}, which this launcher does not know"
            ));
        }
    })
}

/// Parses an exit code from `CODE:SIGNAL`, or from the single status number that `wait` returns.
fn exit_code(text: &str) -> Option<i32> {
    let (code, signal) = match text.split_once(':') {
        Some((code, signal)) => (code.parse().ok()?, signal.parse().ok()?),
        None => text.parse::<i32>().ok().map(|status| ((status >> 8) & 0xff, status & 0x7f))?,
    };
    // Slurm has made-up signals, such as 125 for running out of memory.
    Some(if (1..=64).contains(&signal) { 128 + signal } else { code })
}

/// Parses `[DAYS-][HOURS:]MINUTES:SECONDS` into milliseconds.
fn milliseconds(text: &str) -> Option<u64> {
    let parts = text.rsplit([':', '-']).zip([1, 60, 3600, 86400]);
    parts.map(|(part, unit)| Some(u64::from(part.parse::<u32>().ok()?) * unit * 1000)).sum()
}
