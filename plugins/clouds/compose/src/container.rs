//! Inspects and removes existing containers, and removes the networks and volumes that they leave.

use std::collections::BTreeMap;

use schedhost_sdk::cloud::{Fault, Instance, LABEL_PREFIX, Route, Status, exec, pack};
use serde::{Deserialize, Serialize};

use crate::docker;

#[derive(Serialize, Deserialize)]
pub struct Handle {
    pub id: String,
    /// The order's label, which is also the container's name.
    pub label: String,
    /// The Compose project, which may belong to another state folder.
    pub project: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Inspection {
    id: String,
    project: Option<String>,
    state: State,
    network: Network,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct State {
    status: String,
    exit_code: i32,
    #[serde(default)]
    error: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Network {
    ports: Option<BTreeMap<String, Option<Vec<Binding>>>>,
    networks: Option<BTreeMap<String, Attachment>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Binding {
    host_ip: String,
    host_port: String,
}

#[derive(Deserialize)]
struct Attachment {
    #[serde(rename = "IPAddress", default)]
    address: String,
}

/// Returns the container as an instance, or `None` if there is no such container.
pub fn describe(label: &str) -> Result<Option<Instance>, Fault> {
    inspect(label)?.map(|inspection| instance(label, inspection)).transpose()
}

/// Describes the container, and starts it if it has only been created. Compose leaves it in that
/// state when the scheduler is killed between the two steps.
pub fn poll(label: &str) -> Result<Option<Instance>, Fault> {
    let Some(inspection) = inspect(label)? else { return Ok(None) };
    if inspection.state.status == "created" && inspection.state.error.is_empty() {
        // Docker records a failure to start in the container's state, where the next poll finds it.
        _ = docker::try_run("start", &[("label", label)])?;
    }
    instance(label, inspection).map(Some)
}

fn inspect(label: &str) -> Result<Option<Inspection>, Fault> {
    match docker::try_run("inspect", &[("label", label)])? {
        Ok(json) => {
            serde_json::from_str(&json).map(Some).map_err(|why| docker::unexpected(why.to_string()))
        }
        Err(message) if is_absent(&message) => Ok(None),
        Err(message) => Err(docker::unexpected(message)),
    }
}

fn instance(label: &str, inspection: Inspection) -> Result<Instance, Fault> {
    let Inspection { id, project, state, network } = inspection;
    let handle = Handle { id, label: label.into(), project: project.unwrap_or_default() };
    let mut instance = Instance::new(&handle.id, pack(&handle), label, Status::Starting);
    instance.price = Some(0.0);
    instance.status = match (state.status.as_str(), state.exit_code) {
        ("created", _) if !state.error.is_empty() => failed(state.error),
        ("created" | "restarting", _) => Status::Starting,
        ("running", _) => match (network.route(), host_key(label)?) {
            (Some(route), Some(key)) => {
                instance.routes.push(route);
                instance.host_keys.push(key);
                instance.address = network.address();
                Status::Running
            }
            (Some(_), None) => Status::Starting,
            (None, _) => failed("it can publish no port; give it an ordinary network".into()),
        },
        // Any other exit code comes from a signal, or from a shutdown of Docker.
        ("exited", 1..128) => {
            failed(docker::error_summary(&exec::run("logs", &[("label", label)])?))
        }
        ("exited" | "dead" | "removing", _) => Status::Stopped,
        _ => Status::Unreachable,
    };
    Ok(instance)
}

pub fn failed(why: String) -> Status {
    Status::Failed(Fault::Invalid(format!("the container cannot run: {why}")))
}

impl Network {
    fn route(&self) -> Option<Route> {
        let bindings = self.ports.as_ref()?.get("22/tcp")?.as_ref()?;
        let Binding { host_ip, host_port } = bindings.iter().find(|b| b.host_ip == "127.0.0.1")?;
        Some(Route { user: "root".into(), host: host_ip.clone(), port: host_port.parse().ok()? })
    }

    fn address(&self) -> Option<String> {
        let mut addresses = self.networks.as_ref()?.values().map(|network| &network.address);
        addresses.find(|address| !address.is_empty()).cloned()
    }
}

/// Returns the container's host key, if it exists yet. The key is made just before sshd starts.
fn host_key(label: &str) -> Result<Option<String>, Fault> {
    let line = exec::run("host key", &[("label", label)])?.success().ok();
    Ok(line.filter(|line| line.ends_with('\n')).map(|line| line.trim().into()))
}

pub fn remove(label: &str) -> Result<(), Fault> {
    match docker::try_run("remove container", &[("label", label)])? {
        Err(message) if !is_absent(&message) => Err(docker::unexpected(message)),
        _ => Ok(()),
    }
}

/// Removes a project's networks and volumes, once it has no container.
pub fn clean_up_project(project: &str) -> Result<(), Fault> {
    let list = |kind| docker::run(&format!("list {kind}"), &[("label", project)]);
    if !project.starts_with(LABEL_PREFIX) || !list("container")?.trim().is_empty() {
        return Ok(());
    }
    for kind in ["network", "volume"] {
        // A network or volume that the Compose file names explicitly may be shared, so it stays.
        for name in list(kind)?.lines().filter(|name| name.starts_with(project)) {
            match docker::try_run(&format!("remove {kind}"), &[("label", name)])? {
                Err(message) if !is_absent(&message) && !is_in_use(&message) => {
                    return Err(docker::unexpected(message));
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// Cleans up this state folder's own project, whose name only the host knows.
pub fn clean_up_own_project() -> Result<(), Fault> {
    docker::run("own project", &[])?.lines().next().map_or(Ok(()), clean_up_project)
}

pub fn is_absent(message: &str) -> bool {
    let message = message.to_lowercase();
    let kinds = ["container", "object", "network", "volume"];
    kinds.iter().any(|kind| message.contains(&format!("no such {kind}")))
        || message.contains("network") && message.contains("not found")
}

/// Returns whether a removal failed because a new container has appeared since the listing.
fn is_in_use(message: &str) -> bool {
    message.contains("active endpoints") || message.contains("in use")
}

#[cfg(test)]
mod tests {
    use schedhost_sdk::cloud::Script;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_container_that_was_only_created_is_started() {
        let state = json!({ "Status": "created", "ExitCode": 0 });
        let inspection = json!({ "Id": "c1", "State": state, "Network": {} }).to_string();
        let script = Script::new().output("inspect", 0, &inspection, "").output("start", 0, "", "");
        assert_eq!(poll("schedhost-a").unwrap().unwrap().status, Status::Starting);
        assert_eq!(script.values(1), [("label".to_owned(), "schedhost-a".to_owned())]);
    }
}
