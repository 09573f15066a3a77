//! Runs launchers, and checks the plans that they return.

use schedhost_core::{Allocation, Plan, PlannedProcess};
use serde_json::{Map, Value};

use crate::{
    DelegationPlugin, Error, Plugin, Problem,
    bindings::launcher as wit,
    guest::Guest,
    plans::{wit_launch, wit_plan},
    text::sanitize,
};

/// A configured launcher.
pub struct Launcher(Guest<wit::LauncherPlugin>);

impl Launcher {
    pub fn start(plugin: &Plugin, settings: &Map<String, Value>) -> Result<Self, Error> {
        if plugin.delegates() {
            let why = "it hands jobs to an external scheduler, and cannot be used here";
            return Err(plugin.error(Problem::Refused(why.into())));
        }
        plugin.start(settings).map(Self)
    }

    /// Checks that a launcher accepts these settings, whether or not it delegates.
    pub fn check(plugin: &Plugin, settings: &Map<String, Value>) -> Result<(), Error> {
        if plugin.delegates() {
            DelegationPlugin::start(plugin, settings).map(drop)
        } else {
            Self::start(plugin, settings).map(drop)
        }
    }

    /// Asks the launcher to revise `plan`, and validates the result. One instance serves one
    /// launch.
    pub fn revise(
        mut self,
        allocation: &Allocation,
        run_id: &str,
        plan: Plan,
    ) -> Result<Plan, Error> {
        let launch = wit_launch(allocation, run_id);
        let plan = wit_plan(plan);
        let answer = (self.0).call(|world, store| {
            world.schedhost_plugin_launcher().call_revise(store, &launch, &plan)
        })?;
        let plan = answer.map_err(|why| self.0.error(Problem::Refused(sanitize(&why))))?;

        let processes = plan.processes.into_iter().map(PlannedProcess::from);
        let plan = Plan { processes: processes.collect(), needs_peers: plan.needs_peers };
        plan.check(allocation)
            .map_err(|why| self.0.error(Problem::InvalidReply(sanitize(&why.to_string()))))?;
        Ok(plan)
    }
}
