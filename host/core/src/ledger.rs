//! Tracks each machine's capacity, and how much of it the members of jobs have claimed.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use itertools::Itertools;

use crate::{
    JobSpec, Link, MachineRules, MachineView, Misfit, Needs, Placement, Timestamp, WHOLE,
    dirty_set::DirtySet,
};

#[derive(Default)]
pub(crate) struct Ledger {
    records: BTreeMap<String, MachineRecord>,
    /// The machines whose latest state has not been sent to the policies.
    pub changed: DirtySet<String>,
    /// When a machine last came up for the first time.
    pub last_first_answer: Option<Timestamp>,
    /// The machines that have yet to be found up or down. This set and the next are indexes,
    /// because such machines are few and are looked up for every job.
    never_answered: BTreeSet<String>,
    /// The machines on which another user's process is using a device.
    with_foreign_devices: BTreeSet<String>,
}

struct MachineRecord {
    view: MachineView,
    rules: MachineRules,
    /// Retired machines take no new members, and stay until their present ones are released.
    retired: bool,
    /// The owner of the process that was last seen on each device, our own processes included.
    device_users: BTreeMap<u32, String>,
    /// The devices that another scheduler claimed before our members could, and that are still in use.
    taken_devices: BTreeSet<u32>,
}

impl Ledger {
    pub fn register_machine(&mut self, name: &str, rules: MachineRules) {
        if !self.records.contains_key(name) {
            self.never_answered.insert(name.to_owned());
        }
        let record = self.records.entry(name.to_owned()).or_insert_with(|| MachineRecord {
            view: MachineView { name: name.to_owned(), ..MachineView::default() },
            rules,
            retired: false,
            device_users: BTreeMap::new(),
            taken_devices: BTreeSet::new(),
        });
        record.rules = rules;
        record.retired = false;
        record.view.reserved = rules.reserved;
        self.changed.insert(name.to_owned());
    }

    pub fn retire(&mut self, name: &str) {
        if let Some(record) = self.records.get_mut(name) {
            record.retired = true;
            self.changed.insert(name.to_owned());
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.records.remove(name);
        self.never_answered.remove(name);
        self.with_foreign_devices.remove(name);
    }

    pub fn get(&self, name: &str) -> Option<&MachineView> {
        self.records.get(name).map(|record| &record.view)
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut MachineView> {
        let record = self.records.get_mut(name)?;
        self.changed.insert(name.to_owned());
        Some(&mut record.view)
    }

    /// Records whether a machine was found up or down, and returns its former state.
    pub fn set_link(&mut self, name: &str, link: Link, now: Timestamp) -> Option<Link> {
        let record = self.records.get_mut(name)?;
        let is_first_answer = self.never_answered.remove(name);
        if is_first_answer && link == Link::Up {
            self.last_first_answer = Some(now);
        }
        self.changed.insert(name.to_owned());
        Some(std::mem::replace(&mut record.view.link, link))
    }

    /// Returns whether the job may use a machine that has yet to answer for the first time.
    pub fn awaits_first_answer(&self, spec: &JobSpec) -> bool {
        self.candidates_among(&self.never_answered, spec).next().is_some()
    }

    /// Returns the job's candidate machines on which another user's process is using a device.
    pub fn candidates_with_foreign_devices<'a>(
        &'a self,
        spec: &'a JobSpec,
    ) -> impl Iterator<Item = &'a MachineView> {
        self.candidates_among(&self.with_foreign_devices, spec)
    }

    fn candidates_among<'a>(
        &'a self,
        names: &'a BTreeSet<String>,
        spec: &'a JobSpec,
    ) -> impl Iterator<Item = &'a MachineView> {
        let records = names.iter().filter_map(|name| self.records.get(name));
        let machines = records.filter(|record| !record.retired).map(|record| &record.view);
        machines.filter(|machine| job_may_use(spec, machine))
    }

    /// Works out which devices other users are using, from `users` or else the last report, and
    /// returns whether that changed. A process on a device that we have claimed counts as ours.
    pub fn update_foreign_devices(
        &mut self,
        name: &str,
        users: Option<BTreeMap<u32, String>>,
    ) -> bool {
        let Some(MachineRecord { view, device_users, taken_devices, .. }) =
            self.records.get_mut(name)
        else {
            return false;
        };
        if let Some(users) = users {
            *device_users = users;
        }
        taken_devices.retain(|device| device_users.contains_key(device));
        let mut foreign = device_users.clone();
        foreign.retain(|device, _| {
            taken_devices.contains(device) || !view.claimed_devices.contains_key(device)
        });
        let has_changed = foreign != view.foreign;
        view.foreign = foreign;
        if view.foreign.is_empty() {
            self.with_foreign_devices.remove(name);
        } else {
            self.with_foreign_devices.insert(name.to_owned());
        }
        if has_changed {
            self.changed.insert(name.to_owned());
        }
        has_changed
    }

    /// Makes a device foreign until it is reported free, even while members of ours have shares of
    /// it. Jobs that are placed beside each other would otherwise keep trying it in turns.
    pub fn mark_device_taken(&mut self, name: &str, device: u32, owner: String) {
        let Some(record) = self.records.get_mut(name) else { return };
        record.device_users.insert(device, owner);
        record.taken_devices.insert(device);
        self.update_foreign_devices(name, None);
    }

    pub fn rules(&self, name: &str) -> Option<MachineRules> {
        self.records.get(name).map(|record| record.rules)
    }

    /// Returns the machines that are not retired.
    pub fn machines(&self) -> impl Iterator<Item = &MachineView> {
        self.records.values().filter(|record| !record.retired).map(|record| &record.view)
    }

    /// Returns the machine if new members may be placed on it now.
    pub fn usable(&self, name: &str) -> Option<&MachineView> {
        let record = self.records.get(name)?;
        (!record.retired && record.view.link == Link::Up).then_some(&record.view)
    }

    /// Returns the machines that a job is allowed on, reachable or not.
    pub fn candidates<'a>(&'a self, spec: &'a JobSpec) -> impl Iterator<Item = &'a MachineView> {
        self.machines().filter(|machine| job_may_use(spec, machine))
    }

    /// Returns whether the reachable machines could hold the job's required slots if we ran nothing
    /// else on them.
    pub fn could_fit(&self, spec: &JobSpec, devices: Devices) -> bool {
        self.could_hold_counts(spec, spec.roles.iter().map(|r| r.slots - r.optional_slots), devices)
    }

    /// Returns whether the reachable machines could hold `slots` if we ran nothing else on them.
    pub fn could_hold_slots(&self, spec: &JobSpec, slots: &[u32], devices: Devices) -> bool {
        let mut end = 0;
        let counts = spec.roles.iter().map(|role| {
            end += role.slots;
            slots.iter().filter(|slot| (end - role.slots..end).contains(slot)).count() as u32
        });
        self.could_hold_counts(spec, counts, devices)
    }

    fn could_hold_counts(
        &self,
        spec: &JobSpec,
        counts: impl Iterator<Item = u32>,
        devices: Devices,
    ) -> bool {
        let machines = || self.candidates(spec).filter(|machine| machine.link == Link::Up);
        let groups = spec.roles.iter().map(|role| &role.needs).zip(counts);
        let mut groups = groups.filter(|(_, count)| *count > 0).collect_vec();
        let each_fits = groups.iter().all(|&(needs, count)| {
            let mut missing = u64::from(count);
            machines().any(|machine| {
                missing = missing.saturating_sub(member_capacity(machine, needs, devices));
                missing == 0
            })
        });
        if !each_fits || groups.len() < 2 {
            return each_fits;
        }
        // Bin packing is hard in general, so only two likely orders are tried.
        let idle = machines().map(|machine| without_claims(machine, devices)).collect_vec();
        if fits_by_first_fit(&groups, idle.clone()) {
            return true;
        }
        groups.sort_by_key(|(needs, _)| {
            Reverse((needs.gpus, needs.vram_mib, needs.cpus, needs.memory_mib))
        });
        fits_by_first_fit(&groups, idle)
    }

    /// Returns why a member cannot go where a policy put it, or `None` if the placement is valid.
    pub fn objection(&self, spec: &JobSpec, needs: &Needs, at: &Placement) -> Option<Misfit> {
        let Some(machine) = self.usable(&at.machine) else {
            return Some(Misfit::Unreachable);
        };
        let has_room_on = |index: &u32| {
            machine.capacity.devices.iter().any(|d| d.index == *index && d.suits(needs))
                && machine.free_share(*index) >= needs.gpu_share
        };
        if !job_may_use(spec, machine) {
            Some(Misfit::NotAllowed)
        } else if machine.free_cpus() < needs.cpus {
            Some(Misfit::TooFewCpus)
        } else if machine.free_memory_mib() < needs.memory_mib {
            Some(Misfit::TooLittleMemory)
        } else if at.devices.len() != needs.gpus as usize || !at.devices.iter().all_unique() {
            Some(Misfit::WrongDeviceCount)
        } else if !at.devices.iter().all(has_room_on) {
            Some(Misfit::NoSuchDevice)
        } else {
            None
        }
    }

    pub fn claim(&mut self, needs: &Needs, at: &Placement) {
        if let Some(machine) = self.get_mut(&at.machine) {
            machine.claim(needs, &at.devices);
        }
    }

    pub fn release(&mut self, needs: &Needs, at: &Placement) {
        let Some(machine) = self.get_mut(&at.machine) else { return };
        machine.claimed_cpus = machine.claimed_cpus.saturating_sub(needs.cpus);
        machine.claimed_memory_mib = machine.claimed_memory_mib.saturating_sub(needs.memory_mib);
        machine.claimed_devices.retain(|device, share| {
            if at.devices.contains(device) {
                *share = share.saturating_sub(needs.gpu_share);
            }
            *share > 0
        });
    }
}

/// Selects the devices that count towards a machine's capacity.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Devices {
    All,
    NotForeign,
}

fn job_may_use(spec: &JobSpec, machine: &MachineView) -> bool {
    spec.on.contains(&machine.name) || (spec.on.is_empty() && !machine.reserved && !spec.rents_all)
}

/// Returns a copy of the machine with none of our claims.
fn without_claims(machine: &MachineView, devices: Devices) -> MachineView {
    let foreign = if devices == Devices::All { BTreeMap::new() } else { machine.foreign.clone() };
    MachineView { capacity: machine.capacity.clone(), foreign, ..MachineView::default() }
}

/// Returns whether all the groups fit at once, if each member goes on the first machine that has
/// room. A group is what one member needs, and the number of such members.
fn fits_by_first_fit(groups: &[(&Needs, u32)], mut machines: Vec<MachineView>) -> bool {
    groups.iter().all(|&(needs, mut missing)| {
        machines.iter_mut().any(|machine| {
            while missing > 0 && machine.try_claim(needs) {
                missing -= 1;
            }
            missing == 0
        })
    })
}

/// Returns how many members with these needs an idle machine holds.
fn member_capacity(machine: &MachineView, needs: &Needs, devices: Devices) -> u64 {
    let times = |have: u64, want: u64| have.checked_div(want).unwrap_or(u64::MAX);
    let suitable = machine.capacity.devices.iter().filter(|device| {
        device.suits(needs)
            && (devices == Devices::All || !machine.foreign.contains_key(&device.index))
    });
    let by_devices = times(suitable.count() as u64, needs.gpus.into())
        .saturating_mul(times(WHOLE.into(), needs.gpu_share.into()).max(1));
    by_devices
        .min(times(machine.capacity.cpus.into(), needs.cpus.into()))
        .min(times(machine.capacity.memory_mib, needs.memory_mib))
}
