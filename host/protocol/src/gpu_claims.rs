//! Defines the requests with which schedulers keep off each other's GPUs.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::process::Member;

/// An agent gives up a claim that the host has not repeated for this long, so that a host which is
/// suspended or cut off holds no GPU beyond the end of its job.
pub const CLAIM_TIMEOUT: Duration = Duration::from_secs(120);

/// Claim files hold this type as JSON, and agents of other releases read them, so it may only grow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub index: u32,
    /// A GPU that is only declared in the config has no UUID.
    pub uuid: Option<String>,
}

impl Gpu {
    /// Compares the UUIDs if both are known, because containers number their GPUs differently.
    pub fn is_same(&self, other: &Self) -> bool {
        match (&self.uuid, &other.uuid) {
            (Some(own), Some(theirs)) => own == theirs,
            _ => self.index == other.index,
        }
    }
}

/// Claims all of these GPUs for a member, or none of them. The reply names one that another
/// scheduler holds, if there is one. Repeating the request renews the claim.
#[derive(Clone, Serialize, Deserialize)]
pub struct ClaimGpus {
    pub member: Member,
    pub scheduler_id: String,
    pub job: u64,
    pub gpus: Vec<Gpu>,
    /// Whether the claim is made even if other schedulers hold these GPUs.
    pub ignores_others: bool,
}

/// Gives up the claim of the member with this mark.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReleaseGpus(pub u64);

/// Sends [`Event::GpuClaims`](crate::Event::GpuClaims) now, and from then on at each change.
#[derive(Clone, Serialize, Deserialize)]
pub struct WatchGpuClaims {
    pub scheduler_id: String,
}

/// A GPU that another scheduler holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ForeignClaim {
    pub gpu: Gpu,
    pub job: u64,
    pub user: String,
}
