//! Keeping a policy running: one that misbehaves is restarted, ever more slowly.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use schedhost_core::{PluginRef, Scheduler, Timestamp};
use schedhost_sandbox::{Buyer, DEFAULT_ACQUISITION, DEFAULT_PLACEMENT, Plugin, Policy};

use super::Services;
use crate::{Plugins, now};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How often in a row an acquisition policy may answer the results of its own moves with more.
const MAX_EXCHANGES: usize = 1000;

/// One kind of policy.
pub(crate) trait Adviser: Sized {
    /// Names the kind, and the record of which plugin it is.
    const KIND: &str;
    const DEFAULT: &str;

    /// A fresh instance, which is to be told everything.
    fn start(code: &Plugin, plugin: &PluginRef, scheduler: &mut Scheduler) -> Result<Self>;

    fn is_needed(scheduler: &Scheduler) -> bool;

    /// Lets the news go unheard.
    fn ignore(scheduler: &mut Scheduler);

    /// Tells it what changed, and applies its answers, until there is no more to tell. Says whether
    /// there was anything.
    fn converse(&mut self, name: &str, scheduler: &mut Scheduler) -> Result<bool>;
}

impl Adviser for Policy {
    const KIND: &str = "placement";
    const DEFAULT: &str = DEFAULT_PLACEMENT;

    fn start(code: &Plugin, plugin: &PluginRef, scheduler: &mut Scheduler) -> Result<Self> {
        scheduler.retell_everything();
        Ok(Self::start(code, &plugin.settings)?)
    }

    fn is_needed(scheduler: &Scheduler) -> bool {
        scheduler.jobs().any(|job| job.ending.is_none())
    }

    fn ignore(scheduler: &mut Scheduler) {
        scheduler.take_changes();
    }

    fn converse(&mut self, name: &str, scheduler: &mut Scheduler) -> Result<bool> {
        let mut has_spoken = false;
        while let Some(changes) = scheduler.take_changes() {
            has_spoken = true;
            for decision in self.decide(now(), &changes)? {
                scheduler.decide(decision).map_err(|why| overruled(name, why))?;
            }
        }
        Ok(has_spoken)
    }
}

impl Adviser for Buyer {
    const KIND: &str = "acquisition";
    const DEFAULT: &str = DEFAULT_ACQUISITION;

    fn start(code: &Plugin, plugin: &PluginRef, scheduler: &mut Scheduler) -> Result<Self> {
        scheduler.retell_buyer();
        Ok(Self::start(code, &plugin.settings)?)
    }

    fn is_needed(scheduler: &Scheduler) -> bool {
        scheduler.needs_buyer()
    }

    fn ignore(scheduler: &mut Scheduler) {
        scheduler.release_rentals("is given back, as no policy wants it", |rental| {
            rental.tenants().next().is_none()
        });
        scheduler.take_tidings();
    }

    fn converse(&mut self, name: &str, scheduler: &mut Scheduler) -> Result<bool> {
        let mut exchanges = 0;
        while let Some((funds, tidings)) = scheduler.take_tidings() {
            exchanges += 1;
            ensure!(exchanges < MAX_EXCHANGES, overruled(name, "it never stops changing its mind"));
            let moves = self.decide(now(), funds, &tidings)?;
            scheduler.acquire(moves).map_err(|why| overruled(name, why))?;
        }
        Ok(exchanges > 0)
    }
}

fn overruled(name: &str, why: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("plugin {name} was overruled: {why}")
}

pub(super) struct Seat<A> {
    pub plugin: PluginRef,
    /// Started when it is first needed.
    running: Option<A>,
    fault: Option<Fault>,
}

struct Fault {
    message: String,
    pause: Duration,
    retry_at: Timestamp,
}

impl<A: Adviser> Seat<A> {
    pub fn load(services: &Services) -> Result<Self> {
        let plugin = services.store.setting(A::KIND)?;
        let plugin = plugin.unwrap_or_else(|| PluginRef::builtin(A::DEFAULT));
        Ok(Self { plugin, running: None, fault: None })
    }

    /// Gives the name of the plugin that it had.
    pub fn replace(&mut self, plugin: PluginRef, services: &Services) -> Result<String> {
        let former = self.plugin.name.clone();
        if plugin != self.plugin {
            services.store.put_setting(A::KIND, &plugin)?;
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

    /// Why it is deciding nothing, if that is so.
    pub fn complaint(&self) -> Option<&str> {
        self.fault.as_ref().filter(|_| self.running.is_none()).map(|fault| fault.message.as_str())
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
            Err(error) => {
                let last = self.fault.as_ref().map(|fault| fault.pause);
                let pause = last.map_or(FIRST_PAUSE, |last| (last * 2).min(LONGEST_PAUSE));
                let message = format!("{error:#}");
                tracing::warn!("{message}");
                self.fault = Some(Fault { message, pause, retry_at: now() + pause });
                true
            }
        }
    }

    fn converse(&mut self, scheduler: &mut Scheduler, plugins: &Plugins) -> Result<bool> {
        let mut policy = match self.running.take() {
            Some(policy) => policy,
            None => A::start(&plugins.load(&self.plugin)?, &self.plugin, scheduler)?,
        };
        let has_spoken = policy.converse(&self.plugin.name, scheduler)?;
        self.running = Some(policy);
        Ok(has_spoken)
    }
}
