//! Builds the command line that every pod's shell runs.
//!
//! Arena's charts paste the line into YAML as it is, and each variable between double quotes.
//! Kubernetes then expands `$(NAME)` and halves `$$` in both. So the line and the variables must
//! contain nothing that YAML or Kubernetes would interpret.

use base64::{Engine, prelude::BASE64_STANDARD};
use schedhost_sdk::{
    delegation::exec_line,
    launcher::{Launch, Plan, Process},
};

use crate::settings::Kind;

/// Sequences that YAML or Kubernetes would interpret, each with a form that a shell reads the same.
const SPECIAL_SEQUENCES: [(&str, &str); 4] =
    [(": ", ":'' "), (" #", " ''#"), ("$(", "$''("), ("$$", "$''$")];

pub struct PodCommand {
    pub line: String,
    /// The variables that Arena can carry. The line sets the rest.
    pub env: Vec<(String, String)>,
}

impl PodCommand {
    pub fn new(kind: Kind, launch: &Launch, plan: &Plan) -> Result<Self, String> {
        let processes = &plan.processes;
        if !processes.iter().map(|process| process.slot).eq(0..launch.slots)
            || processes.iter().any(|process| process.clean_up.is_some())
        {
            return Err("a pod runs one process, in its own image; of the launchers that come \
                        before this one, keep only torchrun"
                .into());
        }
        let is_common = |variable: &&(String, String)| {
            let value = &variable.1;
            !value.contains(|c: char| is_unprintable(c) || "\"\\".contains(c))
                && !["$(", "$$"].iter().any(|sequence| value.contains(sequence))
                && !mentions_a_node(launch, value)
                && processes.iter().all(|process| process.env.contains(variable))
        };
        let env: Vec<_> = processes[0].env.iter().filter(is_common).cloned().collect();
        if kind == Kind::MpiJob {
            check_reaches_workers(&processes[0], &env)?;
        }
        let leader = launch.members[0].address.as_deref().filter(|_| processes.len() > 1);
        let master_address = leader
            .filter(|_| kind == Kind::PyTorchJob)
            .map(|address| (address, "MASTER_ADDR".into()));
        let line = |process: &Process| {
            let mut process = process.clone();
            process.env.retain(|variable| !env.contains(variable));
            escape_special(exec_line(&process, master_address.as_slice()))
        };
        let lines: Vec<_> = processes.iter().map(line).collect();
        let line = if lines.iter().all(|line| *line == lines[0]) {
            lines[0].clone()
        } else if kind == Kind::PyTorchJob {
            let cases = lines.iter().enumerate().map(|(rank, line)| format!("{rank}) {line} ;; "));
            format!("case $RANK in {}esac", cases.collect::<String>())
        } else {
            return Err(format!("all pods of a {} run the same command", kind.name()));
        };
        if mentions_a_node(launch, &line) {
            return Err(
                "an earlier launcher wants the addresses of pods, and Arena provides only \
                that of a pytorchjob's master"
                    .into(),
            );
        }
        Ok(Self { line: if line.contains(is_unprintable) { encoded(&line) } else { line }, env })
    }
}

/// Checks that every variable reaches the MPI workers. A variable that only the line sets stays in
/// the launcher's pod, unless mpirun is told to pass it on.
fn check_reaches_workers(process: &Process, carried: &[(String, String)]) -> Result<(), String> {
    let line = process.argv.join(" ");
    if !line.contains("mpirun") && !line.contains("mpiexec") {
        return Ok(());
    }
    let words: Vec<_> = line.split_whitespace().collect();
    let is_passed = |name: &str| words.windows(2).any(|pair| pair == ["-x", name]);
    let mut in_line = process.env.iter().filter(|variable| !carried.contains(variable));
    match in_line.find(|(name, _)| !is_passed(name)) {
        Some((name, _)) => Err(format!(
            "Arena cannot give the workers {name}, since its value has a quote, a backslash, `$(`, \
             `$$` or a control character; pass it on with `mpirun -x {name}`"
        )),
        None => Ok(()),
    }
}

/// Breaks up each special sequence with an empty pair of quotes. This is safe because the sequences
/// lie inside single quotes, except for a colon that ends a word.
fn escape_special(mut line: String) -> String {
    while let Some((sequence, harmless)) =
        SPECIAL_SEQUENCES.iter().find(|(sequence, _)| line.contains(sequence))
    {
        line = line.replace(sequence, harmless);
    }
    if line.ends_with(':') { line + "''" } else { line }
}

/// Wraps the line in base64. Word splitting and globbing are off, so `eval` gets the text intact.
fn encoded(line: &str) -> String {
    let text = BASE64_STANDARD.encode(format!("unset IFS; set +f; {line}"));
    format!("IFS=; set -f; eval `echo {text} | base64 -d || echo exit 127`")
}

fn is_unprintable(c: char) -> bool {
    c.is_control() || ['\u{2028}', '\u{2029}', '\u{feff}'].contains(&c)
}

fn mentions_a_node(launch: &Launch, text: &str) -> bool {
    let mut placeholders = launch.members.iter().filter_map(|member| member.address.as_deref());
    launch.members.len() > 1 && placeholders.any(|placeholder| text.contains(placeholder))
}
