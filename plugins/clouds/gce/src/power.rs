//! Sets a VM's run limit, and starts and deletes VMs.

use chrono::{DateTime, SecondsFormat, Utc};
use schedhost_sdk::{
    Timestamp,
    cloud::{Fault, Status},
};
use serde::{Deserialize, Serialize};

use crate::{api, instance::Handle, operation::Operation, settings::Gce};

/// The longest run limit in milliseconds, which is a day short of Google's maximum.
pub const MAX_RUN: u64 = 119 * 24 * 3_600_000;
/// How long an expired VM waits to be deleted. Its run limit may come two minutes after the
/// watchdog's expiry, and Google may act up to 30 seconds after that.
pub const DELETION_WAIT_SECONDS: u64 = 240;

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Scheduling {
    provisioning_model: String,
    on_host_maintenance: String,
    automatic_restart: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    instance_termination_action: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    termination_time: Option<String>,
}

impl Scheduling {
    /// Builds the options. A VM that can migrate is set to, because E2 refuses anything else.
    pub fn new(spot: bool, has_gpus: bool, termination_time: Option<String>) -> Self {
        let can_end = spot || termination_time.is_some();
        Self {
            provisioning_model: if spot { "SPOT" } else { "STANDARD" }.into(),
            on_host_maintenance: if spot || has_gpus { "TERMINATE" } else { "MIGRATE" }.into(),
            automatic_restart: false,
            // The default is to stop, which leaves the disk to be billed. The action applies to
            // preemption too, where a kept disk could make a program's shutdown look like success.
            instance_termination_action: can_end.then(|| "DELETE".into()),
            termination_time,
        }
    }

    pub fn is_spot(&self) -> bool {
        self.provisioning_model == "SPOT"
    }

    fn until(&self, termination_time: Option<String>) -> Self {
        Self::new(self.is_spot(), self.on_host_maintenance != "MIGRATE", termination_time)
    }
}

impl Gce {
    /// Returns the run limit as a point in time, because a restart might reset a duration's clock.
    pub fn termination_time(&self, now: Timestamp, expiry: Option<Timestamp>) -> Option<String> {
        let run = expiry?.saturating_sub(now).max(self.shortest_run.saturating_mul(1000));
        let seconds = now.saturating_add(run.min(MAX_RUN)).div_ceil(1000);
        let time = DateTime::from_timestamp(seconds as i64, 0).unwrap_or(DateTime::<Utc>::MAX_UTC);
        Some(time.to_rfc3339_opts(SecondsFormat::Secs, true))
    }

    pub fn restart(
        &self,
        handle: &Handle,
        now: Timestamp,
        expiry: Option<Timestamp>,
    ) -> Result<(), Fault> {
        let vm = self.vm(handle)?;
        let vm = vm.ok_or_else(|| Fault::Unavailable("the VM no longer exists".into()))?;
        if matches!(vm.status(), Status::Starting | Status::Running) {
            return Ok(());
        }
        if !vm.is_halted() {
            return Err(Fault::Busy("the VM has not stopped yet".into()));
        }
        // The limit can change only while the VM is halted, and an expired limit prevents a start.
        let scheduling = vm.scheduling.until(self.termination_time(now, expiry));
        let request = self.request("POST", &format!("{}/setScheduling", handle.path()));
        if !self.send_and_wait(handle, request.json(&scheduling))? {
            return Err(Fault::Busy("the VM's new run limit is not set yet".into()));
        }
        // Only the operation reports a lack of stock. If it takes long, the VM is booting.
        self.send_and_wait(handle, self.request("POST", &format!("{}/start", handle.path())))
            .map(drop)
    }

    pub fn delete(&self, handle: &Handle) -> Result<(), Fault> {
        let reply = api::send(self.request("DELETE", &handle.path()))?;
        match reply.read_if_found::<Operation>(&handle.name)? {
            Some(operation) => operation.outcome().unwrap_or(Ok(())),
            None if self.insert_outcome(handle)?.is_some() => Ok(()),
            None => Err(Fault::Busy("the VM may yet appear, as its insert has not ended".into())),
        }
    }
}
