//! TGS's scheduler: in the order of submission, each job takes the lowest-numbered devices that
//! have a slot for its class. One that finds none holds up no other, and none is preempted.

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
    /// By priority and time, and then `high` before the rest.
    #[serde(skip)]
    ranking: Ranking<(Reverse<i32>, Timestamp, bool)>,
}

/// The named classes of the members on each device, by machine and index.
#[derive(Default)]
struct Tenants(BTreeMap<String, BTreeMap<u32, Vec<Class>>>);

impl Policy for Tgs {
    fn schedule(&mut self, cluster: &mut Cluster) {
        let Self { classes, ranking } = self;
        let changed: Vec<_> = cluster.changed().collect();
        for &id in &changed {
            classes.remove(&id);
            match cluster.job(id).map(|job| Class::of(&job.params)) {
                Some(Ok(class)) => drop(classes.insert(id, class)),
                Some(Err(why)) => cluster.explain(id, why),
                None => {}
            }
        }
        let is_high = |job: &Job| classes.get(&job.id) == Some(&Class::High);
        ranking.update(cluster, |job| (Reverse(job.priority), job.submitted, !is_high(job)));

        let mut tenants = Tenants::default();
        for job in cluster.running() {
            tenants.add(classes.get(&job.id).copied().unwrap_or(Class::Unnamed), &job.placed);
        }
        let short_handed = cluster.running().filter(|job| !job.vacant.is_empty());
        for id in short_handed.map(|job| job.id).collect::<Vec<_>>() {
            classes.get(&id).map(|&class| tenants.admit(cluster, id, class));
        }
        ranking.walk_waiting(|id| match classes.get(&id) {
            Some(&class) => tenants.admit(cluster, id, class),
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

impl Tenants {
    fn add(&mut self, class: Class, placements: &[Placement]) {
        for at in placements.iter().filter(|_| class != Class::Unnamed) {
            let devices = self.0.entry(at.machine.clone()).or_default();
            at.devices.iter().for_each(|&index| devices.entry(index).or_default().push(class));
        }
    }

    fn on(&self, machine: &Machine, device: &Device) -> &[Class] {
        let present = self.0.get(&machine.name).and_then(|devices| devices.get(&device.index));
        present.map_or(&[], Vec::as_slice)
    }

    /// Starts those of a job's vacant slots that fit, if all that it requires do.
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
        let mut seat = |slot| self.seat(&mut machines, class, slot, job.needs(slot)?);
        let Some(mut placements) = required.into_iter().map(&mut seat).collect::<Option<Vec<_>>>()
        else {
            return Visit::Next;
        };
        placements.extend(optional.into_iter().filter_map(seat));
        if !placements.is_empty() {
            self.add(class, &placements);
            cluster.start(id, placements);
        }
        Visit::Next
    }

    /// Claims a place for one member, on the first of the machines that has one.
    fn seat(
        &self,
        machines: &mut [Machine],
        class: Class,
        slot: u32,
        needs: &Needs,
    ) -> Option<Placement> {
        let wanted = needs.gpus as usize;
        // In a fleet that lacks its kind of device it takes any other, instead of waiting for good.
        let is_own = |device: &&Device| {
            class.belongs_on(device) && Device { free: WHOLE, ..(*device).clone() }.fits(needs)
        };
        let is_choosy = class != Class::Unnamed
            && machines
                .iter()
                .any(|machine| machine.devices.iter().filter(is_own).count() >= wanted);

        machines.iter_mut().find_map(|machine| {
            let is_open = |device: &&Device| {
                device.fits(needs)
                    && (!is_choosy || class.belongs_on(device))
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
