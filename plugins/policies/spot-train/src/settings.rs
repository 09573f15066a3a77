//! The keys that the policy's settings, a job's `params` and a role's table have in common.

use std::collections::BTreeMap;

use schedhost_sdk::acquisition::Span;
use serde::Deserialize;

/// Names, as an array or with commas between them.
#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "expected an array of names, or names with commas between them")]
pub enum Names {
    Array(Vec<String>),
    Joined(String),
}

impl Names {
    pub fn list(&self) -> Vec<&str> {
        let names: Vec<_> = match self {
            Self::Array(names) => names.iter().map(|name| name.trim()).collect(),
            Self::Joined(names) => names.split(',').map(str::trim).collect(),
        };
        names.into_iter().filter(|name| !name.is_empty()).collect()
    }
}

/// Defines a struct that has the common keys before its own. `#[serde(flatten)]` would do the same,
/// but errors would no longer name the key, and `plugin inspect` could not list the settings.
macro_rules! with_common_keys {
    ($(#[$attribute:meta])* pub struct $name:ident { $($own_fields:tt)* }) => {
        $(#[$attribute])*
        pub struct $name {
            gpu_models: Option<Names>,
            zones: Option<Names>,
            gpu_array: Option<Names>,
            zone_array: Option<Names>,
            on_demand: Option<bool>,
            $($own_fields)*
        }

        impl $name {
            pub fn table(&self) -> Table<'_> {
                Table {
                    models: Choices { per_slot: &self.gpu_array, shared: &self.gpu_models },
                    zones: Choices { per_slot: &self.zone_array, shared: &self.zones },
                    on_demand: self.on_demand,
                }
            }
        }
    };
}

with_common_keys! {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    pub struct SpotTrain {
        #[serde(default)]
        pub roles: BTreeMap<String, RoleKeys>,
        /// How long a gang keeps its rentals while its other machines are unavailable.
        pub patience: Option<Span>,
    }
}

with_common_keys! {
    /// A job's params, among which other plugins may have keys too.
    #[derive(Deserialize)]
    pub struct Params {
        #[serde(default)]
        pub roles: BTreeMap<String, RoleKeys>,
    }
}

with_common_keys! {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    pub struct RoleKeys {}
}

/// What one role, one job or the settings ask for.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    pub models: Choices<'a>,
    pub zones: Choices<'a>,
    pub on_demand: Option<bool>,
}

/// The GPU models or the zones of one table.
#[derive(Clone, Copy)]
pub struct Choices<'a> {
    per_slot: &'a Option<Names>,
    shared: &'a Option<Names>,
}

impl Choices<'_> {
    /// Returns a slot's names, best first: `per_slot` rotated to start at `index`, and then
    /// `shared`. Returns `None` if the table has neither key.
    pub fn for_slot(self, index: isize) -> Option<Vec<String>> {
        let Self { per_slot, shared } = self;
        per_slot.as_ref().or(shared.as_ref())?;
        let mut own = per_slot.as_ref().map(Names::list).unwrap_or_default();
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
}
