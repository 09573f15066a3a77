//! Tests launchers for external schedulers. Their commands are inspected, and never run. The suite
//! does not know the external scheduler, so it cannot test how a launcher parses its real output.

use itertools::Itertools;
use schedhost_core::{Allocation, CommandOutput, Commands, Handover, JobSpec, Plan, Receipt};
use schedhost_sandbox::{DelegationPlugin, Error, Launcher, Plugin};
use serde_json::Map;

use super::{
    case_result::CaseResult,
    launch::{Launch, RUN_ID},
    rules::{ACCEPTS, ARGUMENTS, VARIABLES},
    shell_words::nested_commands,
};
use crate::conformance::{ANSWERS, Rule, Subject};

const USABLE_COMMANDS: Rule = Rule::new(
    "usable-commands",
    "Each command has a program, each file has a plain name, and the job's log can be downloaded.",
);
const NAMED: Rule =
    Rule::new("named", "It submits and cancels the job under the name that the host has recorded.");
const PLACEHOLDERS: Rule =
    Rule::new("placeholders", "It leaves no placeholder for a node's address in what is run.");
const SECRETS: Rule =
    Rule::new("secrets", "It does not let a shell put a secret on a command line.");
const LOST_REPLY: Rule =
    Rule::new("lost-reply", "It reports the outcome of a killed submit command as unsure.");
const FAILED_STATUS: Rule = Rule::new(
    "failed-status",
    "From a status command that fails, or prints nonsense, it concludes nothing.",
);
const FAILED_LOGS: Rule =
    Rule::new("failed-logs", "From a logs command that fails, it adds nothing to the log.");

pub const RULES: [Rule; 11] = [
    ANSWERS,
    ACCEPTS,
    USABLE_COMMANDS,
    NAMED,
    ARGUMENTS,
    VARIABLES,
    PLACEHOLDERS,
    SECRETS,
    LOST_REPLY,
    FAILED_STATUS,
    FAILED_LOGS,
];

/// The variable in which an earlier launcher passes the leader's address, in a job with peers.
const LEADER: &str = "LEADER";

pub fn run_case(subject: &Subject, plain: &Plugin, launch: &Launch) -> CaseResult {
    let mut result = CaseResult { passed: vec![ANSWERS], ..CaseResult::default() };
    let checks = DelegatedJob::new(subject, plain, launch).and_then(|mut job| {
        Ok([
            (NAMED, job.named()),
            (ARGUMENTS, job.arguments()),
            (VARIABLES, job.variables()),
            (PLACEHOLDERS, job.placeholders()),
            (SECRETS, job.secrets()),
            (LOST_REPLY, job.lost_reply()?),
            (FAILED_STATUS, job.failed_status()?),
            (FAILED_LOGS, job.failed_logs()?),
        ])
    });
    match checks {
        Ok(checks) => result.record_checks([ACCEPTS, USABLE_COMMANDS], checks),
        Err(error) => result.record_problem(error.problem, USABLE_COMMANDS),
    }
    result
}

type CheckResult = Result<(), String>;

/// A job, and the commands that were planned for it.
struct DelegatedJob<'a> {
    launcher: DelegationPlugin,
    launch: &'a Launch,
    nodes: Allocation,
    handover: Handover,
    plan: Plan,
    commands: Commands,
    /// The submit command and its files, and each command inside those.
    submitted: Vec<Vec<String>>,
}

impl<'a> DelegatedJob<'a> {
    fn new(subject: &Subject, plain: &Plugin, launch: &'a Launch) -> Result<Self, Error> {
        let mut launcher = DelegationPlugin::start(&subject.plugin, &subject.settings)?;
        let mut allocation = launch.allocation(subject);
        let mut spec = JobSpec { local_sgd: None, ..JobSpec::clone(&allocation.spec) };
        // An external scheduler may support neither peer addresses nor secrets. Only one case has
        // them, so that the launcher is still tested on the rest.
        let has_peers = launch.has_peers_and_secrets();
        spec.secrets.retain(|_| has_peers);
        for role in &mut spec.roles {
            role.requirements.image = Some("python:3.12-slim".into());
        }
        spec.delegate(String::new(), launcher.shares_files()?);
        allocation.spec = spec.into();

        let nodes = allocation.on_nodes(RUN_ID);
        let handover = allocation.handover(RUN_ID);
        let mut plan =
            Launcher::start(plain, &Map::new())?.revise(&nodes, RUN_ID, Plan::default())?;
        let leader =
            nodes.member_allocations[0].workspace_info.address.iter().filter(|_| has_peers);
        for (address, process) in leader.cycle().zip(&mut plan.processes) {
            process.env.insert(LEADER.into(), format!("tcp://{address}:1234"));
        }
        let plan = allocation.wrap(plan);
        let commands = launcher.delegate(&nodes, RUN_ID, plan.clone(), handover.clone())?;
        let words = commands.submit.iter().chain(commands.files.values()).cloned().collect_vec();
        Ok(Self {
            launcher,
            launch,
            nodes,
            handover,
            plan,
            commands,
            submitted: nested_commands(&words),
        })
    }

    fn mentions(&self, text: &str) -> bool {
        self.submitted.iter().flatten().any(|word| word.contains(text))
    }

    fn named(&self) -> CheckResult {
        let name = &self.handover.name;
        let cancel = &self.commands.cancel;
        if !self.mentions(name) {
            return Err(format!("{:?} does not have the name {name}", self.commands.submit));
        }
        let is_named = cancel.iter().any(|word| word.contains(name));
        is_named.then_some(()).ok_or(format!("{cancel:?} does not have the name {name}"))
    }

    fn arguments(&self) -> CheckResult {
        let is_intact = |slot| match self.launch.script() {
            Some(script) => self.mentions(script),
            None => {
                let words = self.launch.arguments(slot);
                self.submitted.iter().any(|argv| argv.windows(words.len()).any(|run| run == words))
            }
        };
        let Commands { submit, files, .. } = &self.commands;
        let broken = (0..self.nodes.spec.slot_count()).find(|&slot| !is_intact(slot));
        broken.map_or(Ok(()), |slot| {
            Err(format!("the arguments of slot {slot} are not preserved in {submit:?} {files:?}"))
        })
    }

    /// Checks that the user's variables are submitted. On a shared disk the host's wrapper sets
    /// them, and the plan has none.
    fn variables(&self) -> CheckResult {
        let planned = self.plan.processes.iter().flat_map(|process| &process.env);
        let is_given = |assignment: &str| {
            let matches = |word: &String| {
                word.strip_suffix(assignment)
                    .is_some_and(|option| option.is_empty() || option.ends_with('='))
            };
            self.submitted.iter().flatten().any(matches)
        };
        let mut users = planned.filter(|(name, _)| *name != LEADER);
        let lost = users.find(|(name, value)| !is_given(&format!("{name}={value}")));
        lost.map_or(Ok(()), |(name, value)| Err(format!("nothing sets {name} to {value:?}")))
    }

    fn placeholders(&self) -> CheckResult {
        let member_allocations = self
            .nodes
            .member_allocations
            .iter()
            .filter(|_| self.nodes.member_allocations.len() > 1);
        let left = member_allocations
            .filter_map(|member| member.workspace_info.address.as_ref())
            .find(|it| self.mentions(it));
        left.map_or(Ok(()), |address| Err(format!("{address} is still in what it submits")))
    }

    fn secrets(&self) -> CheckResult {
        let words = || self.commands.submit.iter().chain(self.commands.files.values());
        let is_expanded = |name: &&String| {
            let forms = [format!("${name}"), format!("${{{name}")];
            words().any(|word| forms.iter().any(|form| word.contains(form)))
        };
        let exposed = self.nodes.spec.secrets.iter().find(is_expanded);
        exposed.map_or(Ok(()), |name| Err(format!("it has a shell fill in ${name}")))
    }

    fn lost_reply(&mut self) -> Result<CheckResult, Error> {
        Ok(match self.launcher.read_receipt(output(137, "", ""))? {
            Receipt::Unsure(_) => Ok(()),
            receipt => Err(format!("of a submit command that ended with 137, it said {receipt:?}")),
        })
    }

    fn failed_status(&mut self) -> Result<CheckResult, Error> {
        let nonsense = output(0, "<html>Down for maintenance</html>\n", "");
        for output in failures().into_iter().chain([nonsense]) {
            let description = describe(&output);
            if let Ok(status) = self.launcher.read_status(&self.handover.name, output)? {
                return Ok(Err(format!("it took {description} for {:?}", status.phase)));
            }
        }
        Ok(Ok(()))
    }

    fn failed_logs(&mut self) -> Result<CheckResult, Error> {
        for output in failures().into_iter().filter(|_| self.commands.logs.is_some()) {
            let description = describe(&output);
            if self.launcher.read_logs("", output)?.is_ok_and(|excerpt| !excerpt.text.is_empty()) {
                return Ok(Err(format!("it took {description} for part of the log")));
            }
        }
        Ok(Ok(()))
    }
}

fn failures() -> [CommandOutput; 3] {
    [output(1, "", "connection refused\n"), output(127, "", "sh: not found\n"), output(137, "", "")]
}

fn output(code: i32, stdout: &str, stderr: &str) -> CommandOutput {
    CommandOutput { code, stdout: stdout.into(), stderr: stderr.into() }
}

fn describe(CommandOutput { code, stdout, stderr }: &CommandOutput) -> String {
    format!("code {code} with {:?}", String::from_utf8_lossy(stdout) + stderr.as_str())
}
