//! The simulated machines, and the processes that really run on them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use schedhost_core::{Capacity, Device, JobSpec, Member, MemberId, Needs, Timestamp, WHOLE};

use super::world::World;

pub const LOST_AFTER: Duration = Duration::from_mins(1);
/// The name, CPU count and GPU count of each owned machine.
const FLEET: [(&str, u32, u32); 3] = [("a", 2, 2), ("b", 3, 1), ("c", 1, 0)];

#[derive(Default)]
pub struct Machine {
    pub capacity: Capacity,
    pub is_on: bool,
    /// Whether the network between the machine and the host is broken.
    pub is_cut_off: bool,
    /// The devices on which another user's process runs, with that user's name.
    pub foreign_users: BTreeMap<u32, String>,
    /// The machine's index in `Provider::vms`, if it is rented.
    pub vm_index: Option<usize>,
    /// The projects whose files and packages the machine has.
    pub snapshots: BTreeSet<String>,
    /// The time at which the network between the machine and the host last recovered.
    pub healed_at: Option<Timestamp>,
}

/// Everything that one member started, modelled as a single process.
pub struct Process {
    pub member: MemberId,
    pub attempt: usize,
    pub slot: u32,
    pub address: String,
    pub needs: Needs,
    pub devices: Vec<u32>,
    pub started: Timestamp,
    /// The process's past or planned exit. A server has none until it is stopped.
    pub end: Option<ProcessEnd>,
    /// Whether the watchdog counts the process as work. A local-SGD worker does not count.
    pub is_work: bool,
    /// Whether the member's folder, which can be claimed only once, still exists.
    pub has_folder: bool,
    /// Whether the host has downloaded the logs, checkpoint and outputs since the process ended.
    pub is_collected: bool,
}

#[derive(Clone, Copy)]
pub struct ProcessEnd {
    pub at: Timestamp,
    pub code: Option<i32>,
    /// Whether the program exited by itself, and not because of a signal or a shutdown.
    pub is_voluntary: bool,
}

impl Machine {
    pub fn is_reachable(&self) -> bool {
        self.is_on && !self.is_cut_off
    }
}

impl Process {
    pub fn ended(&self, now: Timestamp) -> Option<ProcessEnd> {
        self.end.filter(|end| end.at <= now)
    }

    /// Makes the process exit as `end` says, unless it would exit sooner anyway.
    pub fn end_by(&mut self, end: ProcessEnd) {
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

    /// Returns the index of a member's process, if the member has claimed its folder at `address`.
    pub fn process_of(&self, member: MemberId, address: &str) -> Option<usize> {
        let is_match = |process: &Process| {
            process.member == member && process.address == address && process.has_folder
        };
        self.processes.iter().rposition(is_match)
    }

    pub fn running_on<'a>(&'a self, address: &'a str) -> impl Iterator<Item = &'a Process> {
        self.processes
            .iter()
            .filter(move |process| process.ended(self.now).is_none() && process.address == address)
    }

    pub fn spawn(&mut self, spec: &JobSpec, member: &Member, address: &str) -> usize {
        let slot = member.slot();
        let is_work = spec.local_sgd.is_none();
        let code = if member.processes.is_empty() || self.programs_keep_running {
            None
        } else if self.draw_chance(self.fault_rates.program) {
            Some(self.pick(&[0, 1, 137, 137, 139]))
        } else {
            (is_work && spec.waits_for_slot(slot)).then_some(0)
        };
        let longest = self.pick(&[60, 60, 120, 600]);
        let at = self.now + Duration::from_secs(5) + self.draw_duration(longest);
        let process = Process {
            member: member.id,
            attempt: member.attempt,
            slot,
            address: address.into(),
            needs: spec.role_of(slot).unwrap().needs.clone(),
            devices: member.placement.devices.clone(),
            started: self.now,
            end: code.map(|code| ProcessEnd { at, code: Some(code), is_voluntary: true }),
            is_work,
            has_folder: true,
            is_collected: false,
        };
        self.check_start(spec, &process);
        self.processes.push(process);
        self.check_capacity(address);
        self.processes.len() - 1
    }

    pub fn address_of(&self, member: MemberId) -> String {
        self.processes.iter().find(|process| process.member == member).unwrap().address.clone()
    }

    /// Makes a member's program exit by itself now.
    pub fn exit(&mut self, member: MemberId, code: i32) {
        let end = ProcessEnd { at: self.now, code: Some(code), is_voluntary: true };
        for process in self.processes.iter_mut().filter(|process| process.member == member) {
            process.end_by(end);
        }
        self.schedule_probe(&self.address_of(member), 1);
    }

    /// Kills every process on a machine.
    pub fn end_processes(&mut self, address: &str, code: Option<i32>) {
        let end = ProcessEnd { at: self.now, code, is_voluntary: false };
        for process in self.processes.iter_mut().filter(|process| process.address == address) {
            process.end_by(end);
        }
        self.schedule_probe(address, 1);
    }

    pub fn set_power(&mut self, address: &str, is_on: bool) {
        self.trace(format_args!("{address} is {}", if is_on { "on" } else { "off" }));
        self.machines.get_mut(address).unwrap().is_on = is_on;
        if !is_on {
            self.end_processes(address, None);
        }
        self.schedule_probe(address, 15);
    }

    pub fn heal(&mut self, address: &str) {
        self.trace(format_args!("{address} is in reach"));
        let machine = self.machines.get_mut(address).unwrap();
        machine.is_cut_off = false;
        machine.foreign_users = BTreeMap::new();
        machine.healed_at = Some(self.now);
        self.schedule_probe(address, 15);
    }
}
