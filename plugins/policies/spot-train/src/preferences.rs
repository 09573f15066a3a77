//! Works out which GPU models and zones each slot may use, in order of preference.

use std::collections::BTreeMap;

use schedhost_sdk::{
    acquisition::{Job, Lot},
    cloud::is_gpu,
};
use serde::Deserialize;

/// Names, as an array or with commas between them.
#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "expected an array of names, or names with commas between them")]
pub enum Names {
    Array(Vec<String>),
    Joined(String),
}

impl Names {
    fn list(&self) -> Vec<&str> {
        let names: Vec<_> = match self {
            Self::Array(names) => names.iter().map(|name| name.trim()).collect(),
            Self::Joined(names) => names.split(',').map(str::trim).collect(),
        };
        names.into_iter().filter(|name| !name.is_empty()).collect()
    }
}

/// What one role, one job or the settings ask for.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    pub gpu_models: Option<Names>,
    pub zones: Option<Names>,
    pub gpu_array: Option<Names>,
    pub zone_array: Option<Names>,
    pub on_demand: Option<bool>,
}

/// A job's params, among which other plugins may have keys too.
#[derive(Deserialize)]
struct Params {
    gpu_models: Option<Names>,
    zones: Option<Names>,
    gpu_array: Option<Names>,
    zone_array: Option<Names>,
    on_demand: Option<bool>,
    #[serde(default)]
    roles: BTreeMap<String, Table>,
}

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
    pub fn of_slots(
        job: &Job,
        settings: &Table,
        by_role: &BTreeMap<String, Table>,
    ) -> Result<Vec<Self>, String> {
        let Params { gpu_models, zones, gpu_array, zone_array, on_demand, roles } =
            job.read_params()?;
        let own = Table { gpu_models, zones, gpu_array, zone_array, on_demand };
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
                    roles.get(&role.name).map(|table| (table, index as isize)),
                    Some((&own, in_job)),
                    by_role.get(&role.name).map(|table| (table, index as isize)),
                    Some((settings, in_job)),
                ];
                let tables = || tables.into_iter().flatten();
                let models = tables().find_map(|(t, at)| order(&t.gpu_array, at, &t.gpu_models));
                let zones = tables().find_map(|(t, at)| order(&t.zone_array, at, &t.zones));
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

/// Returns a slot's names, best first: `array` rotated to start at `index`, and then `shared`.
fn order(array: &Option<Names>, index: isize, shared: &Option<Names>) -> Option<Vec<String>> {
    array.as_ref().or(shared.as_ref())?;
    let mut own = array.as_ref().map(Names::list).unwrap_or_default();
    let first = index.checked_rem_euclid(own.len() as isize).unwrap_or(0);
    own.rotate_left(first as usize);
    let mut names = Vec::<String>::new();
    for name in own.into_iter().chain(shared.iter().flat_map(Names::list)) {
        if names.iter().all(|known| known != name) {
            names.push(name.into());
        }
    }
    Some(names)
}

/// Returns whether `name` is the zone or its region. For example, `us-west1` contains `us-west1-b`.
fn is_within(zone: &str, name: &str) -> bool {
    let zone = zone.to_lowercase();
    let name = name.to_lowercase();
    zone.strip_prefix(&name).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
}
