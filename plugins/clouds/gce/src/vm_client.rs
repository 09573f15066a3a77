//! The requests about one VM.

use schedhost_sdk::cloud::{Fault, Status, http::Request};
use serde_json::Value;

use crate::{
    api::{self, Api},
    instance::{Handle, Vm},
    operation::Operation,
};

/// The accepted host key algorithms. SSH clients prefer the first.
pub const HOST_KEY_ALGORITHMS: [&str; 5] =
    ["ssh-ed25519", "ecdsa-sha2-nistp256", "ecdsa-sha2-nistp384", "ecdsa-sha2-nistp521", "ssh-rsa"];
/// One wait lasts up to two minutes, but may end early.
const MAX_WAITS: u32 = 2;

pub struct VmClient<'a> {
    api: Api<'a>,
    handle: &'a Handle,
}

impl<'a> VmClient<'a> {
    pub fn new(api: Api<'a>, handle: &'a Handle) -> Self {
        Self { api, handle }
    }

    pub fn get(&self) -> Result<Option<Vm>, Fault> {
        api::send(self.api.request("GET", &self.handle.path()))?.read_if_found(&self.handle.name)
    }

    /// Returns the VM's host keys. The guest wrote them and is not trusted, so each key is cut down
    /// to a known algorithm and one word.
    pub fn host_keys(&self) -> Result<Vec<String>, Fault> {
        let request =
            self.api.request("GET", &format!("{}/getGuestAttributes", self.handle.path()));
        let attributes: Value = api::send(request.query("queryPath", "hostkeys/"))?.read()?;
        let items = attributes["queryValue"]["items"].as_array().into_iter().flatten();
        let keys = items.filter_map(|item| {
            let algorithm =
                item["key"].as_str().filter(|name| HOST_KEY_ALGORITHMS.contains(name))?;
            Some(format!("{algorithm} {}", item["value"].as_str()?.split_whitespace().next()?))
        });
        Ok(keys.collect())
    }

    /// Returns how the VM's insert operation ended, or `None` while it is running. An operation
    /// that Google has forgotten ended long ago.
    pub fn insert_outcome(&self) -> Result<Option<Result<(), Fault>>, Fault> {
        let Some(name) = &self.handle.insert else { return Ok(Some(Ok(()))) };
        let reply = api::send(self.api.request("GET", &self.handle.operation_path(name)))?;
        Ok(reply.read_if_found::<Operation>(name)?.map_or(Some(Ok(())), |found| found.outcome()))
    }

    pub fn restart(&self, termination_time: Option<String>) -> Result<(), Fault> {
        let vm = self.get()?;
        let vm = vm.ok_or_else(|| Fault::Unavailable("the VM no longer exists".into()))?;
        if matches!(vm.status(), Status::Starting | Status::Running) {
            return Ok(());
        }
        if !vm.is_halted() {
            return Err(Fault::Busy("the VM has not stopped yet".into()));
        }
        // The limit can change only while the VM is halted, and an expired limit prevents a start.
        let scheduling = vm.scheduling.with_termination_time(termination_time);
        let request = self.api.request("POST", &format!("{}/setScheduling", self.handle.path()));
        if !self.send_and_wait(request.json(&scheduling))? {
            return Err(Fault::Busy("the VM's new run limit is not set yet".into()));
        }
        // Only the operation reports a lack of stock. If it takes long, the VM is booting.
        self.send_and_wait(self.api.request("POST", &format!("{}/start", self.handle.path())))
            .map(drop)
    }

    pub fn delete(&self) -> Result<(), Fault> {
        let reply = api::send(self.api.request("DELETE", &self.handle.path()))?;
        match reply.read_if_found::<Operation>(&self.handle.name)? {
            Some(operation) => operation.outcome().unwrap_or(Ok(())),
            None if self.insert_outcome()?.is_some() => Ok(()),
            None => Err(Fault::Busy("the VM may yet appear, as its insert has not ended".into())),
        }
    }

    /// Sends a request about the VM, waits a while, and returns whether the operation is done.
    fn send_and_wait(&self, request: Request) -> Result<bool, Fault> {
        let mut operation: Operation = api::send(request)?.read()?;
        let wait = self
            .api
            .request("POST", &format!("{}/wait", self.handle.operation_path(&operation.name)));
        for _ in 0..MAX_WAITS {
            if operation.outcome().is_some() {
                break;
            }
            // The host's request timeout may be shorter than Google's wait.
            let Ok(later) = api::send(wait.clone()).and_then(|reply| reply.read()) else { break };
            operation = later;
        }
        Ok(operation.outcome().transpose()?.is_some())
    }
}
