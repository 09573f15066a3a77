//! Keeps a policy running. A policy that misbehaves is restarted, with exponential backoff.

use std::time::Duration;

use anyhow::Result;
use schedhost_api::PolicyChoice;
use schedhost_core::{PluginRef, Scheduler, Timestamp};
use schedhost_store::Store;

use super::{
    interface::Policy,
    thread::{PolicyThread, StaleAnswer},
};
use crate::{
    Plugins, debug_log,
    engine::error::EngineError,
    now,
    reports::{Report, ReportSender},
};

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

pub(in crate::engine) struct PolicySupervisor<P: Policy> {
    store: Store,
    plugins: Plugins,
    reports: ReportSender,
    plugin: PluginRef,
    /// The policy's thread, which is started when it is first needed.
    running: Option<PolicyThread<P>>,
    failure: Option<Failure>,
}

struct Failure {
    message: String,
    backoff: Duration,
    retry_at: Timestamp,
}

impl<P: Policy> PolicySupervisor<P> {
    pub fn load(store: Store, plugins: Plugins, reports: ReportSender) -> Result<Self> {
        let plugin = store.setting(P::SETTING)?.unwrap_or_else(|| PluginRef::builtin(P::DEFAULT));
        Ok(Self { store, plugins, reports, plugin, running: None, failure: None })
    }

    pub fn plugin(&self) -> &PluginRef {
        &self.plugin
    }

    /// Switches to `plugin`, and returns the name of the previous plugin.
    pub fn replace(&mut self, plugin: PluginRef) -> Result<String, EngineError> {
        let previous = self.plugin.name.clone();
        if plugin != self.plugin {
            self.store.put_setting(P::SETTING, &plugin)?;
            self.plugin = plugin;
            self.running = None;
            self.failure = None;
        }
        Ok(previous)
    }

    /// Switches to a project's choice of plugin if that is forced. Otherwise it returns a warning,
    /// unless the choice is the current plugin or the default one.
    pub fn propose(&mut self, choice: PolicyChoice) -> Result<Option<String>, EngineError> {
        let PolicyChoice { plugin, force } = choice;
        if force {
            return self.replace(plugin).map(|_| None);
        }
        let kind = P::KIND;
        let kept = &self.plugin.name;
        Ok((self.plugin != plugin && plugin != PluginRef::builtin(P::DEFAULT)).then(|| {
            format!("the running scheduler keeps its {kind} policy, {kept}; --plugin replaces it")
        }))
    }

    pub fn retry_at(&self) -> Option<Timestamp> {
        self.failure.as_ref().map(|failure| failure.retry_at).filter(|_| self.running.is_none())
    }

    /// Returns whether the policy is starting, or owes an answer.
    pub fn is_busy(&self) -> bool {
        self.running.as_ref().is_some_and(PolicyThread::is_busy)
    }

    /// Returns whether the policy is starting, or owes an answer that is not overdue.
    pub fn is_awaited(&self) -> bool {
        self.running.as_ref().is_some_and(PolicyThread::is_awaited)
    }

    /// Returns the policy's last error, if the policy is currently making no decisions.
    pub fn failure_message(&self) -> Option<&str> {
        let is_unavailable = self.running.is_none() || self.is_busy();
        self.failure.as_ref().filter(|_| is_unavailable).map(|failure| failure.message.as_str())
    }

    /// Reports the pending changes to the policy, and applies its answers. Returns whether the
    /// policy answered or failed, in which case it may have changed the scheduler's state.
    pub fn consult(&mut self, scheduler: &mut Scheduler) -> bool {
        if self.retry_at().is_some_and(|due| due > now()) {
            P::proceed_without_policy(scheduler);
            return false;
        }
        if self.running.is_none() && !P::is_needed(scheduler) {
            self.failure = None;
            P::proceed_without_policy(scheduler);
            return false;
        }
        match self.exchange_until_idle(scheduler) {
            Ok(has_answered) => {
                self.failure.take_if(|failure| now() > failure.retry_at + MAX_BACKOFF);
                has_answered
            }
            Err(error) if error.is::<StaleAnswer>() => {
                self.consult(scheduler);
                true
            }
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

    fn exchange_until_idle(&mut self, scheduler: &mut Scheduler) -> Result<bool> {
        let _span = debug_log::policy_span(P::KIND, &self.plugin.name).entered();
        let mut thread = match self.running.take() {
            Some(thread) => thread,
            None => self.spawn_thread()?,
        };
        let has_answered = thread.exchange_until_idle(&self.plugin.name, scheduler)?;
        self.running = Some(thread);
        Ok(has_answered)
    }

    fn spawn_thread(&self) -> Result<PolicyThread<P>> {
        let plugins = self.plugins.clone();
        let plugin = self.plugin.clone();
        let reports = self.reports.clone();
        PolicyThread::spawn(
            move || P::instantiate(&plugins.load(&plugin)?, &plugin),
            move || reports.send(Report::PolicyReplied),
        )
    }
}
