//! The line that every pod's shell is given.
//!
//! Arena's charts paste it into YAML as it is, and each variable between double quotes. Kubernetes
//! then expands `$(NAME)` and halves `$$` in both. So both are kept clear of all that those read.

use base64::{Engine, prelude::BASE64_STANDARD};
use schedhost_sdk::{
    delegation::exec_line,
    launcher::{Launch, Plan, Process},
};

use crate::Kind;

/// What YAML or Kubernetes would read, and the same for a shell, with an empty quote inside.
const TRAPS: [(&str, &str); 4] = [(": ", ":'' "), (" #", " ''#"), ("$(", "$''("), ("$$", "$''$")];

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
                && !["$(", "$$"].iter().any(|trap| value.contains(trap))
                && !mentions_a_node(launch, value)
                && processes.iter().all(|process| process.env.contains(variable))
        };
        let env: Vec<_> = processes[0].env.iter().filter(is_common).cloned().collect();
        if kind == Kind::MpiJob {
            check_reaches_workers(&processes[0], &env)?;
        }
        let leader = launch.members[0].address.as_deref().filter(|_| processes.len() > 1);
        let fills =
            leader.filter(|_| kind == Kind::PyTorchJob).map(|it| (it, "MASTER_ADDR".into()));
        let line = |process: &Process| {
            let mut process = process.clone();
            process.env.retain(|variable| !env.contains(variable));
            untrapped(exec_line(&process, fills.as_slice()))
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
            return Err("an earlier launcher wants the addresses of pods, and Arena tells only \
                        that of a pytorchjob's master"
                .into());
        }
        Ok(Self { line: if line.contains(is_unprintable) { encoded(&line) } else { line }, env })
    }
}

/// A variable that only the line sets is in the launcher's pod, and mpirun does not pass it on.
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

/// The traps lie inside single quotes, but for a colon that ends a word.
fn untrapped(mut line: String) -> String {
    while let Some((trap, harmless)) = TRAPS.iter().find(|(trap, _)| line.contains(trap)) {
        line = line.replace(trap, harmless);
    }
    if line.ends_with(':') { line + "''" } else { line }
}

/// With no separators and no patterns, the decoded text reaches `eval` whole.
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
