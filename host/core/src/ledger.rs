//! Who has claimed what of each machine.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use itertools::Itertools;

use crate::{
    JobSpec, Link, MachineRules, MachineView, Needs, Placement, Timestamp, WHOLE, untold::DirtySet,
};

#[derive(Default)]
pub(crate) struct Ledger {
    accounts: BTreeMap<String, Account>,
    /// Machines whose state the policy has not been told.
    pub changed: DirtySet<String>,
    /// When a machine last came up for the first time.
    pub last_arrival: Option<Timestamp>,
    /// The machines that have yet to be found up or down, and those with foreign devices. They are
    /// few, and asked about for every job.
    unanswered: BTreeSet<String>,
    shared: BTreeSet<String>,
}

struct Account {
    view: MachineView,
    rules: MachineRules,
    /// Retired machines take no new members, and stay until their present ones are released.
    retired: bool,
    /// Whose process was last seen on each device, ours included.
    device_users: BTreeMap<u32, String>,
}

impl Ledger {
    pub fn register_machine(&mut self, name: &str, rules: MachineRules) {
        self.unanswered.extend((!self.accounts.contains_key(name)).then(|| name.to_owned()));
        let account = self.accounts.entry(name.to_owned()).or_insert_with(|| Account {
            view: MachineView { name: name.to_owned(), ..MachineView::default() },
            rules,
            retired: false,
            device_users: BTreeMap::new(),
        });
        (account.rules, account.retired, account.view.reserved) = (rules, false, rules.reserved);
        self.changed.insert(name.to_owned());
    }

    pub fn retire(&mut self, name: &str) {
        if let Some(account) = self.accounts.get_mut(name) {
            account.retired = true;
            self.changed.insert(name.to_owned());
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.accounts.remove(name);
        self.unanswered.remove(name);
        self.shared.remove(name);
    }

    pub fn get(&self, name: &str) -> Option<&MachineView> {
        self.accounts.get(name).map(|account| &account.view)
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut MachineView> {
        let account = self.accounts.get_mut(name)?;
        self.changed.insert(name.to_owned());
        Some(&mut account.view)
    }

    /// Records whether a machine was found up or down, and gives its former state.
    pub fn answered(&mut self, name: &str, link: Link, now: Timestamp) -> Option<Link> {
        let account = self.accounts.get_mut(name)?;
        if self.unanswered.remove(name) && link == Link::Up {
            self.last_arrival = Some(now);
        }
        self.changed.insert(name.to_owned());
        Some(std::mem::replace(&mut account.view.link, link))
    }

    /// Whether the job may use a machine that has yet to answer for the first time.
    pub fn awaits_any(&self, spec: &JobSpec) -> bool {
        self.candidates_among(&self.unanswered, spec).next().is_some()
    }

    /// The job's candidates on which somebody else's process has a device.
    pub fn shared_with_others<'a>(
        &'a self,
        spec: &'a JobSpec,
    ) -> impl Iterator<Item = &'a MachineView> {
        self.candidates_among(&self.shared, spec)
    }

    fn candidates_among<'a>(
        &'a self,
        names: &'a BTreeSet<String>,
        spec: &'a JobSpec,
    ) -> impl Iterator<Item = &'a MachineView> {
        let accounts = names.iter().filter_map(|name| self.accounts.get(name));
        let machines = accounts.filter(|account| !account.retired).map(|account| &account.view);
        machines.filter(|machine| admits(spec, machine))
    }

    /// Works out which devices are somebody else's, from `users` or the last report, and says
    /// whether that changed. A process on a device that we have handed out is taken to be ours.
    pub fn find_foreign(&mut self, name: &str, users: Option<BTreeMap<u32, String>>) -> bool {
        let Some(Account { view, device_users, .. }) = self.accounts.get_mut(name) else {
            return false;
        };
        if let Some(users) = users {
            *device_users = users;
        }
        let mut foreign = device_users.clone();
        foreign.retain(|device, _| !view.claimed_devices.contains_key(device));
        let is_news = std::mem::replace(&mut view.foreign, foreign) != view.foreign;
        if view.foreign.is_empty() {
            self.shared.remove(name);
        } else {
            self.shared.insert(name.to_owned());
        }
        self.changed.extend(is_news.then(|| name.to_owned()));
        is_news
    }

    pub fn rules(&self, name: &str) -> Option<MachineRules> {
        self.accounts.get(name).map(|account| account.rules)
    }

    /// The machines that are not retired.
    pub fn machines(&self) -> impl Iterator<Item = &MachineView> {
        self.accounts.values().filter(|account| !account.retired).map(|account| &account.view)
    }

    /// The machine, if new members may be placed on it now.
    pub fn usable(&self, name: &str) -> Option<&MachineView> {
        let account = self.accounts.get(name)?;
        (!account.retired && account.view.link == Link::Up).then_some(&account.view)
    }

    /// The machines that a job is allowed on, reachable or not.
    pub fn candidates<'a>(&'a self, spec: &'a JobSpec) -> impl Iterator<Item = &'a MachineView> {
        self.machines().filter(|machine| admits(spec, machine))
    }

    /// Whether the reachable machines could hold the job if we ran nothing else on them.
    pub fn could_hold(&self, spec: &JobSpec, devices: Devices) -> bool {
        self.could_hold_counts(spec, spec.roles.iter().map(|r| r.slots - r.optional_slots), devices)
    }

    /// The same for some of its slots.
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
                missing = missing.saturating_sub(room(machine, needs, devices));
                missing == 0
            })
        });
        if !each_fits || groups.len() < 2 {
            return each_fits;
        }
        // Packing is hard in general, so two likely orders stand for all.
        let idle = machines().map(|machine| idle(machine, devices)).collect_vec();
        packs(&groups, idle.clone()) || {
            groups.sort_by_key(|(it, _)| Reverse((it.gpus, it.vram_mib, it.cpus, it.memory_mib)));
            packs(&groups, idle)
        }
    }

    /// Why a member cannot go where a policy put it, if it cannot.
    pub fn objection(&self, spec: &JobSpec, needs: &Needs, at: &Placement) -> Option<&'static str> {
        let Some(machine) = self.usable(&at.machine) else {
            return Some("is not a reachable machine");
        };
        let has_room_on = |index: &u32| {
            machine.capacity.devices.iter().any(|d| d.index == *index && d.suits(needs))
                && machine.free_share(*index) >= needs.gpu_share
        };
        if !admits(spec, machine) {
            Some("the job may not use")
        } else if machine.free_cpus() < needs.cpus {
            Some("has too few CPUs free")
        } else if machine.free_memory_mib() < needs.memory_mib {
            Some("has too little memory free")
        } else if at.devices.len() != needs.gpus as usize || !at.devices.iter().all_unique() {
            Some("was not given the number of devices that the job needs")
        } else if !at.devices.iter().all(has_room_on) {
            Some("has no such suitable device free")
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

/// Which devices count towards a machine's room.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Devices {
    All,
    NotForeign,
}

fn admits(spec: &JobSpec, machine: &MachineView) -> bool {
    spec.on.contains(&machine.name) || (spec.on.is_empty() && !machine.reserved && !spec.rents_all)
}

/// The machine with none of our claims.
fn idle(machine: &MachineView, devices: Devices) -> MachineView {
    let foreign = if devices == Devices::All { BTreeMap::new() } else { machine.foreign.clone() };
    MachineView { capacity: machine.capacity.clone(), foreign, ..MachineView::default() }
}

/// Whether so many members with each of these needs fit at once, each on the first that has room.
fn packs(groups: &[(&Needs, u32)], mut machines: Vec<MachineView>) -> bool {
    groups.iter().all(|&(needs, mut missing)| {
        machines.iter_mut().any(|machine| {
            while missing > 0 && machine.take(needs) {
                missing -= 1;
            }
            missing == 0
        })
    })
}

/// How many members with these needs an idle machine holds.
fn room(machine: &MachineView, needs: &Needs, devices: Devices) -> u64 {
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
