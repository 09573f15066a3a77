//! Works out which GPU models and zones each slot may use, in order of preference.

use schedhost_sdk::{
    acquisition::{Job, Lot},
    cloud::is_gpu,
};

use crate::settings::{Params, SpotTrain};

/// The machines that one slot may use. An empty list allows anything.
pub struct Preferences {
    models: Vec<String>,
    zones: Vec<String>,
    /// Whether spot machines rank before on-demand ones.
    prefers_spot: bool,
    /// Whether on-demand machines are ruled out.
    only_spot: bool,
}

impl Preferences {
    /// Returns the preferences of each slot. For models and for zones, a role's own table outranks
    /// the job's, and the job's outranks the settings.
    pub fn of_slots(job: &Job, settings: &SpotTrain) -> Result<Vec<Self>, String> {
        let params: Params = job.read_params()?;
        let roles = &params.roles;
        if let Some(unknown) = roles.keys().find(|&name| job.roles.iter().all(|r| r.name != *name))
        {
            let known: Vec<_> = job.roles.iter().map(|role| role.name.as_str()).collect();
            return Err(format!("params.roles.{unknown} names none of: {}", known.join(", ")));
        }
        let mut preferences = Vec::new();
        let mut with_gpus = 0;
        let mut without_gpus = 0;
        for (role, _, slots) in job.parts() {
            for (index, slot) in slots.enumerate() {
                // As in spotTrain's arrays, trainers count from the start and servers from the end.
                let has_gpus = role.needs.gpus > 0;
                let count = if has_gpus { &mut with_gpus } else { &mut without_gpus };
                let in_job = if has_gpus { *count } else { -1 - *count };
                *count += 1;
                let tables = [
                    roles.get(&role.name).map(|keys| (keys.table(), index as isize)),
                    Some((params.table(), in_job)),
                    settings.roles.get(&role.name).map(|keys| (keys.table(), index as isize)),
                    Some((settings.table(), in_job)),
                ];
                let tables = || tables.into_iter().flatten();
                let models = tables().find_map(|(table, index)| table.models.for_slot(index));
                let zones = tables().find_map(|(table, index)| table.zones.for_slot(index));
                let on_demand = tables().find_map(|(table, _)| table.on_demand);
                preferences.push(Self {
                    models: models.filter(|_| has_gpus).unwrap_or_default(),
                    zones: zones.unwrap_or_default(),
                    prefers_spot: job.allows_spot(slot),
                    only_spot: job.allows_spot(slot) && on_demand == Some(false),
                });
            }
        }
        Ok(preferences)
    }

    /// Ranks a lot, if the slot may use it. Lower is better: spot comes before on demand, then the
    /// model counts, and then the zone.
    pub fn rank(&self, Lot { offer, .. }: &Lot) -> Option<(bool, usize, usize)> {
        let place = |names: &[String], is_named: &dyn Fn(&str) -> bool| {
            if names.is_empty() { Some(0) } else { names.iter().position(|name| is_named(name)) }
        };
        let model = place(&self.models, &|name| is_gpu(&offer.gpu_model, offer.vram_mib, name))?;
        let zone = place(&self.zones, &|name| is_within(&offer.zone, name))?;
        (offer.spot || !self.only_spot).then_some((self.prefers_spot && !offer.spot, model, zone))
    }

    /// Describes the wanted machine, as in "a spot V100 or P100 in us-west1-b".
    pub fn describe(&self) -> String {
        let spot = if self.only_spot { "spot " } else { "" };
        let what = if self.models.is_empty() { "machine".into() } else { self.models.join(" or ") };
        match self.zones.as_slice() {
            [] => format!("a {spot}{what}"),
            zones => format!("a {spot}{what} in {}", zones.join(" or ")),
        }
    }
}

/// Returns whether `name` is the zone or its region. For example, `us-west1` contains `us-west1-b`.
fn is_within(zone: &str, name: &str) -> bool {
    let zone = zone.to_lowercase();
    let name = name.to_lowercase();
    zone.strip_prefix(&name).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
}
