//! TGS's scheduler: in the order of submission, each job takes the lowest-numbered devices that
//! have a slot for its class. A job that finds none delays no other, and no job is preempted.

mod class;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, collections::BTreeMap};

use class::Class;
use schedhost_sdk::{
    Device, JobId, Machine, Needs, Placement, Timestamp, WHOLE,
    placement::{Cluster, Job, Policy, Ranking, Visit},
};

#[derive(Default, serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Tgs {
    #[serde(skip)]
    classes: BTreeMap<JobId, Class>,
    /// The jobs in order of priority, then of submission, and then with `high` before the rest.
    #[serde(skip)]
    ranking: Ranking<(Reverse<i32>, Timestamp, bool)>,
}

/// The named classes of the members on each device, by machine and index.
#[derive(Default)]
struct DeviceClasses(BTreeMap<String, BTreeMap<u32, Vec<Class>>>);

impl Policy for Tgs {
    fn schedule(&mut self, cluster: &mut Cluster) {
        let Self { classes, ranking } = self;
        let changed: Vec<_> = cluster.changed().collect();
        for &id in &changed {
            classes.remove(&id);
            match cluster.job(id).map(|job| Class::of(&job.params)) {
                Some(Ok(class)) => {
                    classes.insert(id, class);
                }
                Some(Err(why)) => cluster.explain(id, why),
                None => {}
            }
        }
        let is_high = |job: &Job| classes.get(&job.id) == Some(&Class::High);
        ranking.update(cluster, |job| (Reverse(job.priority), job.submitted, !is_high(job)));

        let mut device_classes = DeviceClasses::default();
        for job in cluster.running() {
            device_classes
                .add(classes.get(&job.id).copied().unwrap_or(Class::Unnamed), &job.placed);
        }
        let incomplete = cluster.running().filter(|job| !job.vacant.is_empty());
        for id in incomplete.map(|job| job.id).collect::<Vec<_>>() {
            if let Some(&class) = classes.get(&id) {
                device_classes.admit(cluster, id, class);
            }
        }
        ranking.walk_waiting(|id| match classes.get(&id) {
            Some(&class) => device_classes.admit(cluster, id, class),
            None => Visit::Next,
        });

        for id in changed {
            let waits = cluster.job(id).is_some_and(|job| !job.is_running());
            if let Some(name) = classes.get(&id).and_then(|class| class.name()).filter(|_| waits) {
                cluster
                    .explain(id, format!("waits for room on a device with a free `{name}` slot"));
            }
        }
        cluster.explain_newcomers("waits for room");
    }
}

impl DeviceClasses {
    fn add(&mut self, class: Class, placements: &[Placement]) {
        if class == Class::Unnamed {
            return;
        }
        for placement in placements {
            let devices = self.0.entry(placement.machine.clone()).or_default();
            for &index in &placement.devices {
                devices.entry(index).or_default().push(class);
            }
        }
    }

    fn on(&self, machine: &Machine, device: &Device) -> &[Class] {
        let present = self.0.get(&machine.name).and_then(|devices| devices.get(&device.index));
        present.map_or(&[], Vec::as_slice)
    }

    /// Starts those of a job's vacant slots that fit, provided that all its required slots fit.
    fn admit(&mut self, cluster: &mut Cluster, id: JobId, class: Class) -> Visit {
        let Some(job) = cluster.job(id) else { return Visit::Next };
        let is_required = |slot: &u32| !job.is_running() && job.requires(*slot);
        let (required, optional): (Vec<_>, Vec<_>) =
            job.vacant.iter().copied().partition(is_required);
        let has_room =
            |needs| cluster.machines_for(job).any(|machine| machine.fit(needs).is_some());
        if !required.iter().filter_map(|&slot| job.needs(slot)).all(has_room) {
            return Visit::NoRoom;
        }
        let mut machines: Vec<_> = cluster.machines_for(job).cloned().collect();
        let mut place_member =
            |slot| self.place_member(&mut machines, class, slot, job.needs(slot)?);
        let Some(mut placements) =
            required.into_iter().map(&mut place_member).collect::<Option<Vec<_>>>()
        else {
            return Visit::Next;
        };
        placements.extend(optional.into_iter().filter_map(place_member));
        if !placements.is_empty() {
            self.add(class, &placements);
            cluster.start(id, placements);
        }
        Visit::Next
    }

    /// Claims a place for one member, on the first of the machines that has one.
    fn place_member(
        &self,
        machines: &mut [Machine],
        class: Class,
        slot: u32,
        needs: &Needs,
    ) -> Option<Placement> {
        let wanted = needs.gpus as usize;
        // If the fleet lacks the class's kind of device, any kind will do, or the job never starts.
        let is_own = |device: &&Device| {
            class.belongs_on(device) && Device { free: WHOLE, ..(*device).clone() }.fits(needs)
        };
        let needs_own_kind = class != Class::Unnamed
            && machines
                .iter()
                .any(|machine| machine.devices.iter().filter(is_own).count() >= wanted);

        machines.iter_mut().find_map(|machine| {
            let is_open = |device: &&Device| {
                device.fits(needs)
                    && (!needs_own_kind || class.belongs_on(device))
                    && class.may_join(device, self.on(machine, device))
            };
            let open = machine.devices.iter().filter(is_open).map(|device| device.index);
            let mut devices: Vec<_> = open.collect();
            devices.sort_unstable();
            devices.truncate(wanted);
            if devices.len() < wanted || !machine.has_room(needs, &devices) {
                return None;
            }
            // Members of one job with a class do not share a device.
            let gpu_share = if class == Class::Unnamed { needs.gpu_share } else { WHOLE };
            machine.claim(&Needs { gpu_share, ..needs.clone() }, &devices);
            Some(Placement { slot, machine: machine.name.clone(), devices })
        })
    }
}

schedhost_sdk::export_policy!(Tgs);
