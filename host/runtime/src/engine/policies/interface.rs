//! The interface that placement and acquisition policies share.

use anyhow::{Result, anyhow};
use schedhost_core::{
    AcquisitionChange, AcquisitionDecision, Change, Decision, PluginRef, RemainingBudget, Scheduler,
};
use schedhost_sandbox::{
    AcquisitionPlugin, DEFAULT_ACQUISITION, DEFAULT_PLACEMENT, PlacementPlugin, Plugin,
};
use schedhost_store::settings::{self, Setting};

use crate::{debug_log, now};

/// The most exchanges in a row with a policy whose answers keep causing further changes.
pub(super) const MAX_EXCHANGES: usize = 1000;

pub trait Policy: Sized + Send + 'static {
    type Changes: Send;
    type Answer: Send;

    const KIND: &str;
    /// The stored setting that says which plugin is in use.
    const SETTING: Setting<PluginRef>;
    const DEFAULT: &str;

    /// Starts a new instance, and makes the scheduler report its whole state to that instance.
    fn start(code: &Plugin, plugin: &PluginRef, scheduler: &mut Scheduler) -> Result<Self> {
        Self::resync(scheduler);
        Self::instantiate(code, plugin)
    }

    fn instantiate(code: &Plugin, plugin: &PluginRef) -> Result<Self>;

    /// Makes the scheduler's next changes describe its whole state.
    fn resync(scheduler: &mut Scheduler);

    fn is_needed(scheduler: &Scheduler) -> bool;

    /// Lets the scheduler go on while no policy is running to receive its changes.
    fn proceed_without_policy(scheduler: &mut Scheduler);

    /// Takes the changes that have not yet been reported to the policy, if there are any.
    fn take_changes(scheduler: &mut Scheduler) -> Option<Self::Changes>;

    fn answer(&mut self, changes: Self::Changes) -> Result<Self::Answer>;

    /// Applies the decisions of an answer, as far as they are valid.
    fn apply(answer: Self::Answer, scheduler: &mut Scheduler) -> Result<()>;

    /// Reports changes to the policy and applies its answers, until no changes are left.
    fn exchange_until_idle(&mut self, name: &str, scheduler: &mut Scheduler) -> Result<()> {
        for _ in 0..MAX_EXCHANGES {
            let Some(changes) = Self::take_changes(scheduler) else { return Ok(()) };
            Self::apply(self.answer(changes)?, scheduler)
                .map_err(|why| invalid_answer_error(name, why))?;
        }
        Err(too_many_exchanges_error(name))
    }
}

impl Policy for PlacementPlugin {
    type Changes = Vec<Change>;
    type Answer = Vec<Decision>;

    const KIND: &str = "placement";
    const SETTING: Setting<PluginRef> = settings::PLACEMENT_POLICY;
    const DEFAULT: &str = DEFAULT_PLACEMENT;

    fn instantiate(code: &Plugin, plugin: &PluginRef) -> Result<Self> {
        Ok(Self::start(code, &plugin.settings)?)
    }

    fn resync(scheduler: &mut Scheduler) {
        scheduler.resync_placement();
    }

    fn is_needed(scheduler: &Scheduler) -> bool {
        scheduler.jobs().any(|job| job.ending.is_none())
    }

    fn proceed_without_policy(scheduler: &mut Scheduler) {
        scheduler.take_changes();
    }

    fn take_changes(scheduler: &mut Scheduler) -> Option<Self::Changes> {
        scheduler.take_changes()
    }

    fn answer(&mut self, changes: Self::Changes) -> Result<Self::Answer> {
        Ok(self.decide(now(), &changes)?)
    }

    fn apply(decisions: Self::Answer, scheduler: &mut Scheduler) -> Result<()> {
        debug_log::placement_answer(&decisions);
        Ok(decisions.into_iter().try_for_each(|decision| scheduler.decide(decision))?)
    }
}

impl Policy for AcquisitionPlugin {
    type Changes = (RemainingBudget, Vec<AcquisitionChange>);
    type Answer = Vec<AcquisitionDecision>;

    const KIND: &str = "acquisition";
    const SETTING: Setting<PluginRef> = settings::ACQUISITION_POLICY;
    const DEFAULT: &str = DEFAULT_ACQUISITION;

    fn instantiate(code: &Plugin, plugin: &PluginRef) -> Result<Self> {
        Ok(Self::start(code, &plugin.settings)?)
    }

    fn resync(scheduler: &mut Scheduler) {
        scheduler.resync_acquisition();
    }

    fn is_needed(scheduler: &Scheduler) -> bool {
        scheduler.needs_acquisition_policy()
    }

    fn proceed_without_policy(scheduler: &mut Scheduler) {
        scheduler.proceed_without_acquisition_policy();
    }

    fn take_changes(scheduler: &mut Scheduler) -> Option<Self::Changes> {
        scheduler.take_acquisition_changes()
    }

    fn answer(&mut self, (budget, changes): Self::Changes) -> Result<Self::Answer> {
        Ok(self.decide(now(), budget, &changes)?)
    }

    fn apply(decisions: Self::Answer, scheduler: &mut Scheduler) -> Result<()> {
        debug_log::acquisition_answer(&decisions);
        Ok(scheduler.acquire(decisions)?)
    }
}

pub(super) fn too_many_exchanges_error(name: &str) -> anyhow::Error {
    invalid_answer_error(name, "it keeps changing its decisions")
}

pub(super) fn invalid_answer_error(name: &str, why: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("plugin {name} was overruled: {why}")
}
