//! The checks that a launcher's plan must pass.

use itertools::Itertools;
use schedhost_core::{Allocation, MemberAllocation, Plan, PlannedProcess};
use serde_json::json;

use super::{
    launch::Launch,
    rules::{ARGUMENTS, COVERS, PORTS, RANKS, VARIABLES},
    shell_words::nested_commands,
};
use crate::conformance::{Rule, Subject};

type Check = fn(&ParsedPlan) -> Result<(), String>;

pub const CHECKS: [(Rule, Check); 5] = [
    (COVERS, covers),
    (RANKS, ranks),
    (PORTS, ports),
    (ARGUMENTS, arguments),
    (VARIABLES, variables),
];

/// A plan, and the job that it was made for.
pub struct ParsedPlan<'a> {
    launch: &'a Launch,
    allocation: &'a Allocation,
    processes: Vec<Process<'a>>,
    /// The user's settings and params, as text.
    user_config: String,
}

struct Process<'a> {
    planned: &'a PlannedProcess,
    /// The process's argv, and the commands that are nested inside it.
    commands: Vec<Vec<String>>,
}

impl<'a> ParsedPlan<'a> {
    pub fn new(
        subject: &Subject,
        launch: &'a Launch,
        allocation: &'a Allocation,
        plan: &'a Plan,
    ) -> Self {
        let read = |planned: &'a PlannedProcess| Process {
            planned,
            commands: nested_commands(&planned.argv),
        };
        let user_config = json!([subject.settings, subject.params]).to_string();
        Self {
            launch,
            allocation,
            processes: plan.processes.iter().map(read).collect(),
            user_config,
        }
    }

    /// Returns the member's own processes, and the processes that enter its workspace.
    fn processes_of(&self, member: &'a MemberAllocation) -> impl Iterator<Item = &Process<'a>> {
        let serves = move |process: &&Process| {
            process.planned.slot == member.placement.slot
                || process.has_words(&member.workspace_info.enter)
        };
        self.processes.iter().filter(serves)
    }

    /// Returns the value of `name` in each process that is given one.
    fn values_of(&self, name: &str) -> Vec<&str> {
        self.processes.iter().filter_map(|process| process.value_of(name)).collect()
    }

    /// Returns the value of `name` if any process is given one, and fails if the processes differ.
    fn agreed_value(&self, name: &str) -> Result<Option<&str>, String> {
        let values = self.values_of(name).into_iter().unique().collect_vec();
        match values[..] {
            [] | [_] => Ok(values.first().copied()),
            _ => Err(format!("its processes disagree on {name}: {}", values.join(", "))),
        }
    }
}

impl Process<'_> {
    fn has_words(&self, words: &[String]) -> bool {
        self.commands.iter().any(|argv| argv.windows(words.len()).any(|run| run == words))
    }

    /// Returns the value of a PyTorch setting, given as a variable, a word `NAME=VALUE`, or an
    /// option `--name`. A value that a shell would expand is unknown here, and yields `None`.
    fn value_of(&self, name: &str) -> Option<&str> {
        let is_option = |word: &str| {
            word.strip_prefix("--")
                .is_some_and(|it| it.replace('-', "_").eq_ignore_ascii_case(name))
        };
        let mut words =
            self.commands.iter().flat_map(|argv| argv.iter().circular_tuple_windows::<(_, _)>());
        let in_argv = words.find_map(|(word, next)| match word.split_once('=') {
            Some((key, value)) => (key == name || is_option(key)).then_some(value),
            None => is_option(word).then_some(next.as_str()),
        });
        in_argv.or(self.planned.env.get(name).map(String::as_str)).filter(|value| value.is_ascii())
    }
}

fn covers(plan: &ParsedPlan) -> Result<(), String> {
    let uncovered = plan
        .allocation
        .member_allocations
        .iter()
        .find(|member| plan.processes_of(member).next().is_none());
    uncovered
        .map_or(Ok(()), |member| Err(format!("nothing runs in slot {}", member.placement.slot)))
}

fn ranks(plan: &ParsedPlan) -> Result<(), String> {
    let numbers = |name| {
        let numbers =
            plan.values_of(name).into_iter().filter_map(|value| value.parse::<usize>().ok());
        numbers.sorted().collect_vec()
    };
    for (size_name, rank_name) in [("WORLD_SIZE", "RANK"), ("NNODES", "NODE_RANK")] {
        let size = plan.agreed_value(size_name)?.and_then(|size| size.parse::<usize>().ok());
        let mut ranks = numbers(rank_name);
        // The processes of one node share its rank.
        if rank_name == "NODE_RANK" && !plan.values_of("RANK").is_empty() {
            ranks.dedup();
        }
        // Members that join late hold only some of the ranks.
        let is_whole = plan.allocation.peers.is_empty();
        let fits = |size| {
            ranks.iter().all_unique()
                && ranks.iter().all(|&rank| rank < size)
                && (ranks.len() == size || ranks.is_empty() || !is_whole)
        };
        if let Some(size) = size.filter(|&size| !fits(size)) {
            return Err(format!(
                "{size_name} is {size}, and {rank_name} takes the values {ranks:?}"
            ));
        }
    }
    let local = |it: &Process| Some((it.planned.slot, it.value_of("LOCAL_RANK")?.to_owned()));
    let twice = plan.processes.iter().filter_map(local).duplicates().next();
    twice.map_or(Ok(()), |(slot, rank)| Err(format!("slot {slot} has LOCAL_RANK {rank} twice")))
}

fn ports(plan: &ParsedPlan) -> Result<(), String> {
    let Allocation { spec, member_allocations, peers, .. } = plan.allocation;
    let is_launchers_choice = |value: &&str| !plan.user_config.contains(value);
    let address = plan.agreed_value("MASTER_ADDR")?.filter(is_launchers_choice);
    let port = plan.agreed_value("MASTER_PORT")?.filter(is_launchers_choice);

    let is_loopback = matches!(address, Some("127.0.0.1" | "localhost" | "::1"));
    // A worker of local SGD may be a group of its own, which its peers never join.
    let peers = if is_loopback && spec.local_sgd.is_some() { &[] } else { peers.as_slice() };
    let everyone = || member_allocations.iter().chain(peers);
    let is_one_machine = everyone().map(|member| &member.placement.machine).all_equal();
    let is_there = |member: &&MemberAllocation| match address {
        None => true,
        Some(_) if is_loopback => is_one_machine,
        address => member.workspace_info.address.as_deref() == address,
    };
    let mut hosts = everyone().filter(is_there).peekable();
    if let Some(address) = address.filter(|_| hosts.peek().is_none()) {
        return Err(format!(
            "MASTER_ADDR is {address:?}, which is not a member's address that all can reach"
        ));
    }
    let mut free = hosts.flat_map(|member| &member.workspace_info.ports).map(u16::to_string);
    match port.filter(|port| !free.any(|free| free == *port)) {
        Some(port) => Err(format!("MASTER_PORT is {port}, which is none of the leader's ports")),
        None => Ok(()),
    }
}

fn arguments(plan: &ParsedPlan) -> Result<(), String> {
    for member in &plan.allocation.member_allocations {
        let slot = member.placement.slot;
        let is_intact = |process: &&Process| match plan.launch.script() {
            Some(script) => process.commands.iter().flatten().any(|word| word.contains(script)),
            None => process.has_words(&plan.launch.arguments(slot)),
        };
        // The `COVERS` rule reports a member that has no process at all.
        if let Some(process) = plan.processes_of(member).find_or_first(is_intact)
            && !is_intact(&process)
        {
            let argv = &process.planned.argv;
            return Err(format!("the arguments of slot {slot} are not preserved in {argv:?}"));
        }
    }
    Ok(())
}

fn variables(plan: &ParsedPlan) -> Result<(), String> {
    let wanted = plan.processes.iter().cartesian_product(&plan.allocation.spec.env);
    for (process @ Process { planned, .. }, (name, value)) in wanted {
        let given = planned.env.get(name);
        if given != Some(value) && !process.has_words(&[format!("{name}={value}")]) {
            let given = given.map_or("unset".into(), |given| format!("set to {given:?}"));
            return Err(format!("rank {} has {name} {given}", planned.rank));
        }
    }
    Ok(())
}
