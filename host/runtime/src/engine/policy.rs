//! Keeps a policy running. A policy that misbehaves is restarted, with exponential backoff.

use std::time::Duration;

use anyhow::{Result, anyhow};
use schedhost_core::{
    AcquisitionChange, AcquisitionDecision, Change, Decision, PluginRef, RemainingBudget,
    Scheduler, Timestamp,
};
use schedhost_sandbox::{
    AcquisitionPlugin, DEFAULT_ACQUISITION, DEFAULT_PLACEMENT, PlacementPlugin, Plugin,
};
use schedhost_store::settings::{self, Setting};

use super::{
    Services,
    policy_thread::{PolicyThread, StaleAnswer},
};
use crate::{Plugins, now};

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// The most exchanges in a row with a policy whose answers keep causing further changes.
pub(super) const MAX_EXCHANGES: usize = 1000;

/// The interface that placement and acquisition policies share.
pub(crate) trait Policy: Sized + Send + 'static {
    type Changes: Send;
    type Answer: Send;

    const KIND: &str;
    /// The stored setting that says which plugin is in use.
    const SETTING: Setting<PluginRef>;
    const DEFAULT: &str;

    /// Starts a new instance, and makes the scheduler report its whole state to that instance.
    fn start(code: &Plugin, plugin: &PluginRef, scheduler: &mut Scheduler) -> Result<Self>;

    fn is_needed(scheduler: &Scheduler) -> bool;

    /// Discards the pending changes, for when no policy is running to receive them.
    fn discard_changes(scheduler: &mut Scheduler);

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

    fn start(code: &Plugin, plugin: &PluginRef, scheduler: &mut Scheduler) -> Result<Self> {
        scheduler.resync_placement();
        Ok(Self::start(code, &plugin.settings)?)
    }

    fn is_needed(scheduler: &Scheduler) -> bool {
        scheduler.jobs().any(|job| job.ending.is_none())
    }

    fn discard_changes(scheduler: &mut Scheduler) {
        scheduler.take_changes();
    }

    fn take_changes(scheduler: &mut Scheduler) -> Option<Self::Changes> {
        scheduler.take_changes()
    }

    fn answer(&mut self, changes: Self::Changes) -> Result<Self::Answer> {
        Ok(self.decide(now(), &changes)?)
    }

    fn apply(decisions: Self::Answer, scheduler: &mut Scheduler) -> Result<()> {
        Ok(decisions.into_iter().try_for_each(|decision| scheduler.decide(decision))?)
    }
}

impl Policy for AcquisitionPlugin {
    type Changes = (RemainingBudget, Vec<AcquisitionChange>);
    type Answer = Vec<AcquisitionDecision>;

    const KIND: &str = "acquisition";
    const SETTING: Setting<PluginRef> = settings::ACQUISITION_POLICY;
    const DEFAULT: &str = DEFAULT_ACQUISITION;

    fn start(code: &Plugin, plugin: &PluginRef, scheduler: &mut Scheduler) -> Result<Self> {
        scheduler.resync_acquisition();
        Ok(Self::start(code, &plugin.settings)?)
    }

    fn is_needed(scheduler: &Scheduler) -> bool {
        scheduler.needs_acquisition_policy()
    }

    fn discard_changes(scheduler: &mut Scheduler) {
        scheduler.release_rentals("is released, as no policy wants it", |rental| {
            rental.current_assignments().next().is_none()
        });
        scheduler.take_acquisition_changes();
    }

    fn take_changes(scheduler: &mut Scheduler) -> Option<Self::Changes> {
        scheduler.take_acquisition_changes()
    }

    fn answer(&mut self, (budget, changes): Self::Changes) -> Result<Self::Answer> {
        Ok(self.decide(now(), budget, &changes)?)
    }

    fn apply(decisions: Self::Answer, scheduler: &mut Scheduler) -> Result<()> {
        Ok(scheduler.acquire(decisions)?)
    }
}

pub(super) fn too_many_exchanges_error(name: &str) -> anyhow::Error {
    invalid_answer_error(name, "it keeps changing its decisions")
}

pub(super) fn invalid_answer_error(name: &str, why: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("plugin {name} was overruled: {why}")
}

pub(super) struct PolicySupervisor<A: Policy> {
    pub plugin: PluginRef,
    /// The policy's thread, which is started when it is first needed.
    running: Option<PolicyThread<A>>,
    failure: Option<Failure>,
}

struct Failure {
    message: String,
    backoff: Duration,
    retry_at: Timestamp,
}

impl<A: Policy> PolicySupervisor<A> {
    pub fn load(services: &Services) -> Result<Self> {
        let plugin = services.store.setting(A::SETTING)?;
        let plugin = plugin.unwrap_or_else(|| PluginRef::builtin(A::DEFAULT));
        Ok(Self { plugin, running: None, failure: None })
    }

    /// Switches to `plugin`, and returns the name of the previous plugin.
    pub fn replace(&mut self, plugin: PluginRef, services: &Services) -> Result<String> {
        let former = self.plugin.name.clone();
        if plugin != self.plugin {
            services.store.put_setting(A::SETTING, &plugin)?;
            *self = Self { plugin, running: None, failure: None };
        }
        Ok(former)
    }

    /// Switches to a project's choice of plugin if `may_replace` is set. Otherwise it returns a
    /// warning, unless the choice is the current plugin or the default one.
    pub fn propose(
        &mut self,
        plugin: PluginRef,
        may_replace: bool,
        services: &Services,
    ) -> Result<Option<String>> {
        if may_replace {
            return self.replace(plugin, services).map(|_| None);
        }
        let kind = A::KIND;
        let kept = &self.plugin.name;
        Ok((self.plugin != plugin && plugin != PluginRef::builtin(A::DEFAULT)).then(|| {
            format!("the running scheduler keeps its {kind} policy, {kept}; --plugin replaces it")
        }))
    }

    pub fn retry_at(&self) -> Option<Timestamp> {
        self.failure.as_ref().map(|failure| failure.retry_at).filter(|_| self.running.is_none())
    }

    /// Returns whether the policy has missed its timeout, and has still not answered.
    pub fn is_late(&self) -> bool {
        self.running.as_ref().is_some_and(|policy_thread| policy_thread.is_late)
    }

    /// Returns the policy's last error, if the policy is currently making no decisions.
    pub fn failure_message(&self) -> Option<&str> {
        let is_unavailable = self.running.is_none() || self.is_late();
        self.failure.as_ref().filter(|_| is_unavailable).map(|failure| failure.message.as_str())
    }

    /// Reports the pending changes to the policy, and applies its answers. Returns whether the
    /// policy answered or failed, in which case it may have changed the scheduler's state.
    pub fn consult(&mut self, scheduler: &mut Scheduler, plugins: &Plugins) -> bool {
        if self.retry_at().is_some_and(|due| due > now()) {
            A::discard_changes(scheduler);
            return false;
        }
        if self.running.is_none() && !A::is_needed(scheduler) {
            self.failure = None;
            A::discard_changes(scheduler);
            return false;
        }
        match self.exchange_until_idle(scheduler, plugins) {
            Ok(has_answered) => {
                self.failure.take_if(|failure| now() > failure.retry_at + MAX_BACKOFF);
                has_answered
            }
            Err(error) if error.is::<StaleAnswer>() => self.consult(scheduler, plugins),
            Err(error) => {
                let last = self.failure.as_ref().map(|failure| failure.backoff);
                let backoff = last.map_or(FIRST_BACKOFF, |last| (last * 2).min(MAX_BACKOFF));
                let message = format!("{error:#}");
                tracing::warn!("{message}; it is restarted in {backoff:?}");
                self.failure = Some(Failure { message, backoff, retry_at: now() + backoff });
                true
            }
        }
    }

    fn exchange_until_idle(
        &mut self,
        scheduler: &mut Scheduler,
        plugins: &Plugins,
    ) -> Result<bool> {
        let mut policy = match self.running.take() {
            Some(policy) => policy,
            None => PolicyThread::spawn(A::start(
                &plugins.load(&self.plugin)?,
                &self.plugin,
                scheduler,
            )?)?,
        };
        let has_answered = policy.exchange_until_idle(&self.plugin.name, scheduler)?;
        self.running = Some(policy);
        Ok(has_answered)
    }
}
