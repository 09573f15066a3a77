//! Keeping a policy running: one that misbehaves is restarted, ever more slowly.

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
    policy_thread::{Overtaken, PolicyThread},
};
use crate::{Plugins, now};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How often in a row a policy may answer the results of its own answers with more.
pub(super) const MAX_EXCHANGES: usize = 1000;

/// One kind of policy.
pub(crate) trait Policy: Sized + Send + 'static {
    type News: Send;
    type Answer: Send;

    const KIND: &str;
    /// The stored setting that says which plugin is in use.
    const SETTING: Setting<PluginRef>;
    const DEFAULT: &str;

    /// A fresh instance, which is to be told everything.
    fn start(code: &Plugin, plugin: &PluginRef, scheduler: &mut Scheduler) -> Result<Self>;

    fn is_needed(scheduler: &Scheduler) -> bool;

    /// Lets the news go unheard.
    fn ignore(scheduler: &mut Scheduler);

    /// What has changed since it was last told, if anything.
    fn news(scheduler: &mut Scheduler) -> Option<Self::News>;

    fn answer(&mut self, news: Self::News) -> Result<Self::Answer>;

    /// Acts on an answer, as far as it is sound.
    fn apply(answer: Self::Answer, scheduler: &mut Scheduler) -> Result<()>;

    /// Tells it what changed, and applies its answers, until there is no more to tell.
    fn converse(&mut self, name: &str, scheduler: &mut Scheduler) -> Result<()> {
        for _ in 0..MAX_EXCHANGES {
            let Some(news) = Self::news(scheduler) else { return Ok(()) };
            Self::apply(self.answer(news)?, scheduler).map_err(|why| overruled(name, why))?;
        }
        Err(restless(name))
    }
}

impl Policy for PlacementPlugin {
    type News = Vec<Change>;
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

    fn ignore(scheduler: &mut Scheduler) {
        scheduler.take_changes();
    }

    fn news(scheduler: &mut Scheduler) -> Option<Self::News> {
        scheduler.take_changes()
    }

    fn answer(&mut self, changes: Self::News) -> Result<Self::Answer> {
        Ok(self.decide(now(), &changes)?)
    }

    fn apply(decisions: Self::Answer, scheduler: &mut Scheduler) -> Result<()> {
        Ok(decisions.into_iter().try_for_each(|decision| scheduler.decide(decision))?)
    }
}

impl Policy for AcquisitionPlugin {
    type News = (RemainingBudget, Vec<AcquisitionChange>);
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

    fn ignore(scheduler: &mut Scheduler) {
        scheduler.release_rentals("is given back, as no policy wants it", |rental| {
            rental.current_assignments().next().is_none()
        });
        scheduler.take_acquisition_changes();
    }

    fn news(scheduler: &mut Scheduler) -> Option<Self::News> {
        scheduler.take_acquisition_changes()
    }

    fn answer(&mut self, (funds, tidings): Self::News) -> Result<Self::Answer> {
        Ok(self.decide(now(), funds, &tidings)?)
    }

    fn apply(moves: Self::Answer, scheduler: &mut Scheduler) -> Result<()> {
        Ok(scheduler.acquire(moves)?)
    }
}

pub(super) fn restless(name: &str) -> anyhow::Error {
    overruled(name, "it never stops changing its mind")
}

pub(super) fn overruled(name: &str, why: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("plugin {name} was overruled: {why}")
}

pub(super) struct PolicySupervisor<A: Policy> {
    pub plugin: PluginRef,
    /// Started when it is first needed.
    running: Option<PolicyThread<A>>,
    fault: Option<Fault>,
}

struct Fault {
    message: String,
    pause: Duration,
    retry_at: Timestamp,
}

impl<A: Policy> PolicySupervisor<A> {
    pub fn load(services: &Services) -> Result<Self> {
        let plugin = services.store.setting(A::SETTING)?;
        let plugin = plugin.unwrap_or_else(|| PluginRef::builtin(A::DEFAULT));
        Ok(Self { plugin, running: None, fault: None })
    }

    /// Gives the name of the plugin that it had.
    pub fn replace(&mut self, plugin: PluginRef, services: &Services) -> Result<String> {
        let former = self.plugin.name.clone();
        if plugin != self.plugin {
            services.store.put_setting(A::SETTING, &plugin)?;
            *self = Self { plugin, running: None, fault: None };
        }
        Ok(former)
    }

    /// Takes up a project's choice if it `may`, and otherwise gives a warning if that matters.
    pub fn offer(
        &mut self,
        plugin: PluginRef,
        may: bool,
        services: &Services,
    ) -> Result<Option<String>> {
        if may {
            return self.replace(plugin, services).map(|_| None);
        }
        let (kind, kept) = (A::KIND, &self.plugin.name);
        Ok((self.plugin != plugin && plugin != PluginRef::builtin(A::DEFAULT)).then(|| {
            format!("the running scheduler keeps its {kind} policy, {kept}; --plugin replaces it")
        }))
    }

    pub fn retry_at(&self) -> Option<Timestamp> {
        self.fault.as_ref().map(|fault| fault.retry_at).filter(|_| self.running.is_none())
    }

    /// Whether it owes an answer.
    pub fn is_late(&self) -> bool {
        self.running.as_ref().is_some_and(|policy_thread| policy_thread.is_late)
    }

    /// Why it is deciding nothing, if that is so.
    pub fn complaint(&self) -> Option<&str> {
        let is_out = self.running.is_none() || self.is_late();
        self.fault.as_ref().filter(|_| is_out).map(|fault| fault.message.as_str())
    }

    /// Says whether it was told anything, and so may have changed something.
    pub fn consult(&mut self, scheduler: &mut Scheduler, plugins: &Plugins) -> bool {
        if self.retry_at().is_some_and(|due| due > now()) {
            A::ignore(scheduler);
            return false;
        }
        if self.running.is_none() && !A::is_needed(scheduler) {
            self.fault = None;
            A::ignore(scheduler);
            return false;
        }
        match self.converse(scheduler, plugins) {
            Ok(has_spoken) => {
                self.fault.take_if(|fault| now() > fault.retry_at + LONGEST_PAUSE);
                has_spoken
            }
            Err(error) if error.is::<Overtaken>() => self.consult(scheduler, plugins),
            Err(error) => {
                let last = self.fault.as_ref().map(|fault| fault.pause);
                let pause = last.map_or(FIRST_PAUSE, |last| (last * 2).min(LONGEST_PAUSE));
                let message = format!("{error:#}");
                tracing::warn!("{message}; it is restarted in {pause:?}");
                self.fault = Some(Fault { message, pause, retry_at: now() + pause });
                true
            }
        }
    }

    fn converse(&mut self, scheduler: &mut Scheduler, plugins: &Plugins) -> Result<bool> {
        let mut policy = match self.running.take() {
            Some(policy) => policy,
            None => PolicyThread::open(A::start(
                &plugins.load(&self.plugin)?,
                &self.plugin,
                scheduler,
            )?)?,
        };
        let has_spoken = policy.converse(&self.plugin.name, scheduler)?;
        self.running = Some(policy);
        Ok(has_spoken)
    }
}
