//! Keeping a placement policy running: one that misbehaves is restarted, ever more slowly.

use std::time::Duration;

use anyhow::{Result, anyhow};
use schedhost_core::{PluginRef, Scheduler, Timestamp};
use schedhost_sandbox::{DEFAULT_PLACEMENT, Policy};

use super::Services;
use crate::{Plugins, now};

const SETTING: &str = "placement";
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct PolicySeat {
    pub plugin: PluginRef,
    /// Started when it is first needed.
    running: Option<Policy>,
    fault: Option<Fault>,
}

struct Fault {
    message: String,
    pause: Duration,
    retry_at: Timestamp,
}

impl PolicySeat {
    pub fn load(services: &Services) -> Result<Self> {
        let plugin = services
            .store
            .setting(SETTING)?
            .unwrap_or_else(|| PluginRef::builtin(DEFAULT_PLACEMENT));
        Ok(Self { plugin, running: None, fault: None })
    }

    pub fn replace(&mut self, plugin: PluginRef, services: &Services) -> Result<()> {
        if plugin != self.plugin {
            services.store.put_setting(SETTING, &plugin)?;
            *self = Self { plugin, running: None, fault: None };
        }
        Ok(())
    }

    pub fn retry_at(&self) -> Option<Timestamp> {
        self.fault.as_ref().map(|fault| fault.retry_at).filter(|_| self.running.is_none())
    }

    /// Why nothing is being placed, if that is so.
    pub fn complaint(&self) -> Option<&str> {
        self.fault.as_ref().filter(|_| self.running.is_none()).map(|fault| fault.message.as_str())
    }

    /// Tells the policy what changed, and applies its answers, until it has no more to say. Gives
    /// a new complaint, if there is one.
    pub fn consult(&mut self, scheduler: &mut Scheduler, plugins: &Plugins) -> Option<&str> {
        if self.retry_at().is_some_and(|due| due > now()) {
            scheduler.take_changes();
            return None;
        }
        if self.running.is_none() && scheduler.jobs().all(|job| job.ending.is_some()) {
            self.fault = None;
            scheduler.take_changes();
            return None;
        }
        let Err(error) = self.converse(scheduler, plugins) else {
            self.fault.take_if(|fault| now() > fault.retry_at + LONGEST_PAUSE);
            return None;
        };
        let pause =
            self.fault.as_ref().map_or(FIRST_PAUSE, |fault| (fault.pause * 2).min(LONGEST_PAUSE));
        self.fault = Some(Fault { message: format!("{error:#}"), pause, retry_at: now() + pause });
        self.complaint()
    }

    fn converse(&mut self, scheduler: &mut Scheduler, plugins: &Plugins) -> Result<()> {
        let mut policy = match self.running.take() {
            Some(policy) => policy,
            None => {
                scheduler.retell_everything();
                Policy::start(&plugins.load(&self.plugin)?, &self.plugin.settings)?
            }
        };
        while let Some(changes) = scheduler.take_changes() {
            for decision in policy.decide(now(), &changes)? {
                let refused =
                    |refusal| anyhow!("plugin {} was overruled: {refusal}", self.plugin.name);
                scheduler.decide(decision).map_err(refused)?;
            }
        }
        self.running = Some(policy);
        Ok(())
    }
}
