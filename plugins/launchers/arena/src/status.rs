//! Parses the output of `arena submit` and `arena get`.

use schedhost_sdk::delegation::{Output, Phase, Receipt, Status};
use serde::Deserialize;

/// Arena prints these errors before it has created anything. After any other, the job may exist.
const REFUSALS: [&str; 6] = [
    "unknown flag",
    "unknown shorthand flag",
    "invalid argument",
    "flag needs an argument",
    "failed to validate command args",
    "failed to create arena client",
];
const NOT_FOUND_ERRORS: [&str; 2] = ["Not found training job", "training job not found"];

const ORDINARY_POD_STATUSES: [&str; 6] =
    ["Running", "Completed", "Succeeded", "Pending", "Error", "Failed"];

#[derive(Deserialize)]
struct Job {
    status: String,
    instances: Option<Vec<Pod>>,
}

#[derive(Deserialize)]
struct Pod {
    status: String,
}

/// Reads the output of `arena submit`. There is no id, because Arena finds jobs by their names.
pub fn parse_submit(output: &Output) -> Receipt {
    // `text` fails if the command did.
    match output.text() {
        Ok(_) => Receipt::Accepted(None),
        Err(_) if let Some(line) = line_with(&REFUSALS, output) => Receipt::Refused(line),
        Err(error_text) => Receipt::Unsure(error_text),
    }
}

/// Reads the output of `arena get`.
pub fn parse_get(output: &Output) -> Result<Status, String> {
    if output.code != 0 && line_with(&NOT_FOUND_ERRORS, output).is_some() {
        return Ok(Status::new(Phase::Absent));
    }
    let text = output.text()?;
    // Warnings may stand before the document and after it, which `serde_json::from_str` would refuse.
    let document = text.find('{').map_or("", |start| &text[start..]);
    let job = Job::deserialize(&mut serde_json::Deserializer::from_str(document));
    let Job { status, instances } = job.map_err(|error| format!("it printed no job: {error}"))?;
    let phase = match status.as_str() {
        "QUEUING" | "PENDING" => Phase::Waiting,
        "RUNNING" | "SCALING" => Phase::Running,
        "SUCCEEDED" => Phase::Succeeded,
        "FAILED" => Phase::Failed,
        _ => return Err(format!("the job's status is {status}")),
    };
    // A pod's status may name the cause, such as ImagePullBackOff or OOMKilled.
    let is_informative =
        |pod_status: &String| !ORDINARY_POD_STATUSES.contains(&pod_status.as_str());
    let cause = instances.into_iter().flatten().map(|pod| pod.status).find(is_informative);
    let detail = match phase {
        Phase::Waiting => cause.unwrap_or(status),
        Phase::Failed => cause.unwrap_or_default(),
        _ => String::new(),
    };
    Ok(Status { detail, ..Status::new(phase) })
}

fn line_with(phrases: &[&str], output: &Output) -> Option<String> {
    let printed = String::from_utf8_lossy(&output.stdout);
    let mut lines = output.stderr.lines().chain(printed.lines());
    lines.find(|line| phrases.iter().any(|phrase| line.contains(phrase))).map(Into::into)
}
