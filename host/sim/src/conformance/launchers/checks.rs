//! What a plan is held to.

use itertools::Itertools;
use schedhost_core::{Allocation, MemberAllocation, Plan, PlannedProcess};
use serde_json::json;

use super::{ARGUMENTS, COVERS, PORTS, RANKS, VARIABLES, launch::Launch, words::readings};
use crate::conformance::{Rule, Subject};

type Check = fn(&Reading) -> Result<(), String>;

pub const CHECKS: [(Rule, Check); 5] = [
    (COVERS, covers),
    (RANKS, ranks),
    (PORTS, ports),
    (ARGUMENTS, arguments),
    (VARIABLES, variables),
];

/// A plan, and the job that it was made for.
pub struct Reading<'a> {
    launch: &'a Launch,
    allocation: &'a Allocation,
    processes: Vec<Process<'a>>,
    /// The user's settings and params, as text.
    wishes: String,
}

struct Process<'a> {
    planned: &'a PlannedProcess,
    /// Its argv, and those inside it.
    commands: Vec<Vec<String>>,
}

impl<'a> Reading<'a> {
    pub fn of(
        subject: &Subject,
        launch: &'a Launch,
        allocation: &'a Allocation,
        plan: &'a Plan,
    ) -> Self {
        let read =
            |planned: &'a PlannedProcess| Process { planned, commands: readings(&planned.argv) };
        let wishes = json!([subject.settings, subject.params]).to_string();
        Self { launch, allocation, processes: plan.processes.iter().map(read).collect(), wishes }
    }

    /// The member's own processes, and those that enter it.
    fn serving(&self, seat: &'a MemberAllocation) -> impl Iterator<Item = &Process<'a>> {
        let serves = move |process: &&Process| {
            process.planned.slot == seat.placement.slot || process.has(&seat.workspace_info.enter)
        };
        self.processes.iter().filter(serves)
    }

    /// What each process that is told of `name` is told.
    fn told(&self, name: &str) -> Vec<&str> {
        self.processes.iter().filter_map(|process| process.told(name)).collect()
    }

    /// The one value of `name`, if any process is told it.
    fn agreed(&self, name: &str) -> Result<Option<&str>, String> {
        let values = self.told(name).into_iter().unique().collect_vec();
        match values[..] {
            [] | [_] => Ok(values.first().copied()),
            _ => Err(format!("its processes disagree on {name}: {}", values.join(", "))),
        }
    }
}

impl Process<'_> {
    fn has(&self, words: &[String]) -> bool {
        self.commands.iter().any(|argv| argv.windows(words.len()).any(|run| run == words))
    }

    /// A value by the name that PyTorch gave it: as a variable, a word `NAME=VALUE`, or an option
    /// `--name`. One that a shell fills in is not known here.
    fn told(&self, name: &str) -> Option<&str> {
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

fn covers(reading: &Reading) -> Result<(), String> {
    let bare = reading.allocation.seats.iter().find(|seat| reading.serving(seat).next().is_none());
    bare.map_or(Ok(()), |seat| Err(format!("nothing runs in slot {}", seat.placement.slot)))
}

fn ranks(reading: &Reading) -> Result<(), String> {
    let numbers = |name| {
        let numbers =
            reading.told(name).into_iter().filter_map(|value| value.parse::<usize>().ok());
        numbers.sorted().collect_vec()
    };
    for (size_name, rank_name) in [("WORLD_SIZE", "RANK"), ("NNODES", "NODE_RANK")] {
        let size = reading.agreed(size_name)?.and_then(|size| size.parse::<usize>().ok());
        let mut ranks = numbers(rank_name);
        // The processes of one node share its rank.
        if rank_name == "NODE_RANK" && !reading.told("RANK").is_empty() {
            ranks.dedup();
        }
        // Members that join late hold only some of the ranks.
        let is_whole = reading.allocation.peers.is_empty();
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
    let local = |it: &Process| Some((it.planned.slot, it.told("LOCAL_RANK")?.to_owned()));
    let twice = reading.processes.iter().filter_map(local).duplicates().next();
    twice.map_or(Ok(()), |(slot, rank)| Err(format!("slot {slot} has LOCAL_RANK {rank} twice")))
}

fn ports(reading: &Reading) -> Result<(), String> {
    let Allocation { seats, peers, .. } = reading.allocation;
    let everyone = || seats.iter().chain(peers);
    let is_free_choice = |value: &&str| !reading.wishes.contains(value);
    let address = reading.agreed("MASTER_ADDR")?.filter(is_free_choice);
    let port = reading.agreed("MASTER_PORT")?.filter(is_free_choice);

    let is_one_machine = everyone().map(|seat| &seat.placement.machine).all_equal();
    let is_there = |seat: &&MemberAllocation| match address {
        None => true,
        Some("127.0.0.1" | "localhost" | "::1") => is_one_machine,
        address => seat.workspace_info.address.as_deref() == address,
    };
    let mut hosts = everyone().filter(is_there).peekable();
    if let Some(address) = address.filter(|_| hosts.peek().is_none()) {
        return Err(format!("MASTER_ADDR is {address:?}, at which not all can reach a member"));
    }
    let mut free = hosts.flat_map(|seat| &seat.workspace_info.ports).map(u16::to_string);
    match port.filter(|port| !free.any(|free| free == *port)) {
        Some(port) => Err(format!("MASTER_PORT is {port}, which is none of the leader's ports")),
        None => Ok(()),
    }
}

fn arguments(reading: &Reading) -> Result<(), String> {
    for seat in &reading.allocation.seats {
        let slot = seat.placement.slot;
        let is_intact = |process: &&Process| match reading.launch.script() {
            Some(script) => process.commands.iter().flatten().any(|word| word.contains(script)),
            None => process.has(&reading.launch.arguments(slot)),
        };
        // A member with no process at all is another rule's business.
        if let Some(process) = reading.serving(seat).find_or_first(is_intact)
            && !is_intact(&process)
        {
            let argv = &process.planned.argv;
            return Err(format!("the arguments of slot {slot} do not come whole out of {argv:?}"));
        }
    }
    Ok(())
}

fn variables(reading: &Reading) -> Result<(), String> {
    let wanted = reading.processes.iter().cartesian_product(&reading.allocation.spec.env);
    for (process @ Process { planned, .. }, (name, value)) in wanted {
        let given = planned.env.get(name);
        if given != Some(value) && !process.has(&[format!("{name}={value}")]) {
            let given = given.map_or("unset".into(), |given| format!("set to {given:?}"));
            return Err(format!("rank {} has {name} {given}", planned.rank));
        }
    }
    Ok(())
}
