//! TGS's job classes, and the rules for which of them may share a device.

use schedhost_sdk::{Device, WHOLE};
use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    High,
    Low,
    Ex,
    CoEx,
    Mps,
    MigHigh,
    MigLow,
    /// A job that names no class takes what it claims, wherever that is free.
    Unnamed,
}

const NAMES: [(&str, Class); 7] = [
    ("high", Class::High),
    ("low", Class::Low),
    ("Ex", Class::Ex),
    ("Co-ex", Class::CoEx),
    ("mps", Class::Mps),
    ("mig-high", Class::MigHigh),
    ("mig-low", Class::MigLow),
];

impl Class {
    /// Reads the class from a job's `params`.
    pub fn of(params: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Params {
            class: Option<serde_json::Value>,
        }
        let Ok(Params { class: Some(given) }) = serde_json::from_str(params) else {
            return Ok(Self::Unnamed);
        };
        let is_given = |name: &str| given.as_str().is_some_and(|g| g.eq_ignore_ascii_case(name));
        let known = NAMES.into_iter().find(|(name, _)| is_given(name));
        known.map(|(_, class)| class).ok_or_else(|| {
            let names = NAMES.map(|(name, _)| name).join(", ");
            format!("cannot start: its class is {given}, and not one of {names}")
        })
    }

    pub fn name(self) -> Option<&'static str> {
        NAMES.into_iter().find(|(_, class)| *class == self).map(|(name, _)| name)
    }

    /// Returns whether this class has a free slot on a device that the `present` classes use.
    pub fn may_join(self, device: &Device, present: &[Self]) -> bool {
        let slots = match self {
            _ if present.iter().any(|other| other.is_exclusive()) => return false,
            Self::Ex | Self::MigHigh | Self::MigLow => {
                return present.is_empty() && device.free == WHOLE;
            }
            Self::High | Self::Low => 1,
            Self::CoEx | Self::Mps => 2,
            Self::Unnamed => return true,
        };
        present.iter().filter(|&&other| other == self).count() < slots
    }

    /// Returns whether the device is of the kind that is meant for this class. A GPU's first MIG
    /// instance is for `mig-high`, and the others are for `mig-low`.
    pub fn belongs_on(self, device: &Device) -> bool {
        match (self, device.mig_instance()) {
            (Self::Unnamed, _) => true,
            (Self::MigHigh, instance) => instance == Some(0),
            (Self::MigLow, instance) => instance > Some(0),
            (_, instance) => instance.is_none(),
        }
    }

    fn is_exclusive(self) -> bool {
        matches!(self, Self::Ex | Self::MigHigh | Self::MigLow)
    }
}
