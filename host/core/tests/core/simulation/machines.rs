//! Machines, and what really runs on them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use schedhost_core::{Capacity, Device, JobSpec, Member, MemberId, Needs, Timestamp, WHOLE};

use super::world::World;

pub const LOST_AFTER: Duration = Duration::from_mins(1);
/// Names, CPUs and GPUs.
const FLEET: [(&str, u32, u32); 3] = [("a", 2, 2), ("b", 3, 1), ("c", 1, 0)];

#[derive(Default)]
pub struct Machine {
    pub capacity: Capacity,
    pub is_on: bool,
    /// Whether the network between it and the host is broken.
    pub is_cut_off: bool,
    /// The devices on which a stranger's process runs.
    pub strangers: BTreeMap<u32, String>,
    /// Its place in the provider's books, if it is rented.
    pub sale: Option<usize>,
    /// The projects whose files and packages it has.
    pub snapshots: BTreeSet<String>,
    /// When the network between it and the host last came back.
    pub healed: Option<Timestamp>,
}

/// All that one member started.
pub struct Process {
    pub member: MemberId,
    pub attempt: usize,
    pub slot: u32,
    pub address: String,
    pub needs: Needs,
    pub devices: Vec<u32>,
    pub started: Timestamp,
    /// When it ends or ended. A server waits to be stopped.
    pub end: Option<End>,
    /// Whether its watchdog takes it for work, which a local-SGD worker is not.
    pub is_work: bool,
    /// Whether its folder, which can be claimed only once, is still there.
    pub has_folder: bool,
    /// Whether the host has come for its logs, checkpoint and outputs since it ended.
    pub is_collected: bool,
}

#[derive(Clone, Copy)]
pub struct End {
    pub at: Timestamp,
    pub code: Option<i32>,
    /// Whether the program came to its own end.
    pub is_own: bool,
}

impl Machine {
    pub fn is_reachable(&self) -> bool {
        self.is_on && !self.is_cut_off
    }
}

impl Process {
    pub fn ended(&self, now: Timestamp) -> Option<End> {
        self.end.filter(|end| end.at <= now)
    }

    /// Nothing changes if it would end sooner by itself.
    pub fn end_by(&mut self, end: End) {
        if self.end.is_none_or(|planned| end.at < planned.at) {
            self.end = Some(end);
        }
    }
}

impl World {
    pub fn build_fleet(&mut self) {
        for (name, cpus, gpus) in FLEET {
            let devices = (0..gpus).map(|index| Device { index, ..Device::default() }).collect();
            let capacity =
                Capacity { cpus: cpus * WHOLE, memory_mib: 1000, devices, gpu_fault: None };
            let machine = Machine { capacity, is_on: true, ..Machine::default() };
            self.machines.insert(name.into(), machine);
        }
    }

    /// The place of a member's process among all, if it has claimed its folder on that machine.
    pub fn process_of(&self, member: MemberId, address: &str) -> Option<usize> {
        let is_it = |it: &Process| it.member == member && it.address == address && it.has_folder;
        self.processes.iter().rposition(is_it)
    }

    pub fn running_on<'a>(&'a self, address: &'a str) -> impl Iterator<Item = &'a Process> {
        self.processes
            .iter()
            .filter(move |it| it.ended(self.now).is_none() && it.address == address)
    }

    pub fn spawn(&mut self, spec: &JobSpec, member: &Member, address: &str) -> usize {
        let (slot, is_work) = (member.slot(), spec.local_sgd.is_none());
        let code = if member.processes.is_empty() || self.programs_run_on {
            None
        } else if self.happens(self.odds.program) {
            Some(self.pick(&[0, 1, 137, 137, 139]))
        } else {
            (is_work && spec.decides(slot)).then_some(0)
        };
        let longest = self.pick(&[60, 60, 120, 600]);
        let at = self.now + Duration::from_secs(5) + self.within(longest);
        let process = Process {
            member: member.id,
            attempt: member.attempt,
            slot,
            address: address.into(),
            needs: spec.role_of(slot).unwrap().needs.clone(),
            devices: member.placement.devices.clone(),
            started: self.now,
            end: code.map(|code| End { at, code: Some(code), is_own: true }),
            is_work,
            has_folder: true,
            is_collected: false,
        };
        self.check_start(spec, &process);
        self.processes.push(process);
        self.check_room(address);
        self.processes.len() - 1
    }

    pub fn address_of(&self, member: MemberId) -> String {
        self.processes.iter().find(|it| it.member == member).unwrap().address.clone()
    }

    /// Has a member's program come to its end now.
    pub fn exit(&mut self, member: MemberId, code: i32) {
        let end = End { at: self.now, code: Some(code), is_own: true };
        self.processes.iter_mut().filter(|it| it.member == member).for_each(|it| it.end_by(end));
        self.notice(&self.address_of(member), 1);
    }

    /// Ends all that runs on a machine, from outside.
    pub fn end_processes(&mut self, address: &str, code: Option<i32>) {
        let end = End { at: self.now, code, is_own: false };
        self.processes.iter_mut().filter(|it| it.address == address).for_each(|it| it.end_by(end));
        self.notice(address, 1);
    }

    pub fn switch(&mut self, address: &str, is_on: bool) {
        self.trace(format_args!("{address} is {}", if is_on { "on" } else { "off" }));
        self.machines.get_mut(address).unwrap().is_on = is_on;
        if !is_on {
            self.end_processes(address, None);
        }
        self.notice(address, 15);
    }

    pub fn heal(&mut self, address: &str) {
        self.trace(format_args!("{address} is in reach"));
        let machine = self.machines.get_mut(address).unwrap();
        (machine.is_cut_off, machine.strangers) = (false, BTreeMap::new());
        machine.healed = Some(self.now);
        self.notice(address, 15);
    }
}
