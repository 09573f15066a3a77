//! Consults the placement and acquisition policies, in that order.

mod interface;
mod supervisor;
mod thread;

use std::time::Duration;

pub use interface::Policy;
use schedhost_core::{PluginRef, Scheduler, Timestamp};
use schedhost_sandbox::{AcquisitionPlugin, PlacementPlugin, PluginKind};
use schedhost_store::Store;
use supervisor::PolicySupervisor;

use super::error::EngineError;
use crate::{Plugins, now, reports::ReportSender};

/// How often the engine wakes while it has no answer from a policy. The scheduler's own wake time is
/// of no use then, because it may stay in the past until that policy is consulted again.
const UNANSWERED_WAKE_PERIOD: Duration = Duration::from_millis(20);

pub(super) struct Policies {
    pub placement: PolicySupervisor<PlacementPlugin>,
    pub acquisition: PolicySupervisor<AcquisitionPlugin>,
}

impl Policies {
    pub fn load(store: &Store, plugins: &Plugins, reports: &ReportSender) -> anyhow::Result<Self> {
        Ok(Self {
            placement: PolicySupervisor::load(store.clone(), plugins.clone(), reports.clone())?,
            acquisition: PolicySupervisor::load(store.clone(), plugins.clone(), reports.clone())?,
        })
    }

    /// Consults the policies until neither has more to say at present.
    pub fn consult(&mut self, scheduler: &mut Scheduler) {
        self.placement.consult(scheduler);
        // Owned machines are filled before anything is rented.
        while !self.placement.is_awaited() {
            let has_acquisition_decided = self.acquisition.consult(scheduler);
            if !has_acquisition_decided {
                break;
            }
            let has_placement_decided = self.placement.consult(scheduler);
            if !has_placement_decided {
                break;
            }
        }
    }

    /// Returns whether a policy is starting, or owes an answer that is not overdue.
    pub fn is_any_awaited(&self) -> bool {
        self.placement.is_awaited() || self.acquisition.is_awaited()
    }

    /// Returns how long the engine may wait, given the time at which the scheduler is next due.
    pub fn time_until_next_wake(&self, scheduler_wake: Option<Timestamp>) -> Option<Duration> {
        if self.placement.is_busy() || self.acquisition.is_busy() {
            return Some(UNANSWERED_WAKE_PERIOD);
        }
        let due = [scheduler_wake, self.placement.retry_at(), self.acquisition.retry_at()];
        due.into_iter().flatten().min().map(|due| due.since(now()))
    }

    /// Replaces the policy of this kind, and returns the name of the previous one.
    pub fn swap(&mut self, kind: PluginKind, policy: PluginRef) -> Result<String, EngineError> {
        match kind {
            PluginKind::Placement => self.placement.replace(policy),
            PluginKind::Acquisition => self.acquisition.replace(policy),
            PluginKind::Launcher | PluginKind::Cloud => Err(EngineError::NotAPolicy(policy.name)),
        }
    }
}
