//! The config file's `[jobs.NAME.roles.ROLE]` tables.

use std::num::NonZero;

use schedhost_core::OnLoss;
use serde::Deserialize;

use super::{
    Job,
    values::{Amount, Command, Dollars, Gpus, Many, Memory, Period, Text},
};

/// A role's keys. A key that is left out is inherited from the job.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Role {
    pub command: Option<Command>,
    pub resume_args: Option<Many<Text>>,
    pub nodes: Option<Nodes>,
    pub gpus: Option<Gpus>,
    pub gpu: Option<String>,
    pub vram: Option<Memory>,
    pub cpus: Option<Amount>,
    pub memory: Option<Memory>,
    pub cloud: Option<Many<String>>,
    pub spot: Option<bool>,
    pub max_price: Option<Dollars>,
    pub disk: Option<Memory>,
    pub image: Option<String>,
    pub cuda: Option<Amount>,
    pub on_loss: Option<LossRule>,
    pub leads: Option<bool>,
    pub follows_checkpoint: bool,
    pub linger: Option<Period>,
}

impl Job {
    /// Returns a copy of the job in which the role's keys override the job's.
    pub fn as_role(&self, role: &Role) -> Self {
        let mut job = self.clone();
        if role.gpus == Some(Gpus::Whole(0)) {
            job.gpu = None;
            job.vram = None;
            job.cuda = None;
        }
        if role.follows_checkpoint {
            job.resume_args = Many::default();
        }
        macro_rules! replace {
            ($($key:ident)*) => { $(job.$key = role.$key.clone().or(job.$key);)* };
        }
        replace!(command nodes gpus gpu vram cpus memory spot max_price disk image cuda on_loss);
        job.cloud = role.cloud.clone().unwrap_or(job.cloud);
        job.resume_args = role.resume_args.clone().unwrap_or(job.resume_args);
        job
    }

    /// Returns every cloud that the job or one of its roles may rent from.
    pub fn clouds(&self) -> impl Iterator<Item = &String> {
        let of_roles = self.roles.values().filter_map(|role| role.cloud.as_ref());
        [&self.cloud].into_iter().chain(of_roles).flat_map(|clouds| &clouds.0)
    }

    /// Makes the job, and each of its roles that rents, rent only from these clouds.
    pub fn rent_from(&mut self, clouds: &[String]) {
        self.cloud.0 = clouds.to_vec();
        for role in self.roles.values_mut() {
            role.cloud.take_if(|own| !own.0.is_empty());
        }
    }
}

/// A count, or a table with `min` and `max`. Each is text until a sweep's values are filled in.
#[derive(Clone, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Nodes {
    pub min: String,
    pub max: String,
}

impl From<NonZero<u16>> for Nodes {
    fn from(count: NonZero<u16>) -> Self {
        Self { min: count.to_string(), max: count.to_string() }
    }
}

impl TryFrom<toml::Value> for Nodes {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let count = |value: Option<toml::Value>| match value {
            Some(toml::Value::Integer(count @ 0..)) => Ok(count.to_string()),
            Some(toml::Value::String(text)) if text.contains('{') => Ok(text),
            _ => Err("expected a whole number from 1, a matrix key such as \"{size}\", \
                      or a range such as { min = 1, max = 4 }"
                .to_owned()),
        };
        let (min, max) = match value {
            toml::Value::Table(mut range) if range.len() == 2 => {
                (range.remove("min"), range.remove("max"))
            }
            other => (Some(other.clone()), Some(other)),
        };
        Ok(Self { min: count(min)?, max: count(max)? })
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct LossRule(pub OnLoss);

impl TryFrom<String> for LossRule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.as_str() {
            "restart" => Ok(Self(OnLoss::Restart)),
            "replace" => Ok(Self(OnLoss::Replace)),
            "continue" => Ok(Self(OnLoss::Continue)),
            _ => Err(format!("expected \"restart\", \"replace\" or \"continue\", not {text:?}")),
        }
    }
}
