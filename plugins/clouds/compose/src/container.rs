//! Containers that exist: how they are doing, and clearing them away.

use std::collections::BTreeMap;

use schedhost_sdk::cloud::{Fault, Instance, LABEL_PREFIX, Route, Status, exec, pack};
use serde::{Deserialize, Serialize};

use crate::docker;

#[derive(Serialize, Deserialize)]
pub struct Handle {
    pub id: String,
    /// The container's name too.
    pub label: String,
    /// It may be another state folder's.
    pub project: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Facts {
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

/// None if there is no such container.
pub fn describe(label: &str) -> Result<Option<Instance>, Fault> {
    let Facts { id, project, state, network } =
        match docker::attempt("inspect", &[("label", label)])? {
            Ok(json) => {
                serde_json::from_str(&json).map_err(|why| docker::unexpected(why.to_string()))?
            }
            Err(complaint) if is_absent(&complaint) => return Ok(None),
            Err(complaint) => return Err(docker::unexpected(complaint)),
        };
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
        // Any other code comes of a signal, or of the engine's going down.
        ("exited", 1..128) => failed(docker::last_words(&exec::run("logs", &[("label", label)])?)),
        ("exited" | "dead" | "removing", _) => Status::Stopped,
        _ => Status::Unreachable,
    };
    Ok(Some(instance))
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

/// Making it is the last step before sshd starts.
fn host_key(label: &str) -> Result<Option<String>, Fault> {
    let line = exec::run("host key", &[("label", label)])?.success().ok();
    Ok(line.filter(|line| line.ends_with('\n')).map(|line| line.trim().into()))
}

pub fn remove(label: &str) -> Result<(), Fault> {
    match docker::attempt("remove container", &[("label", label)])? {
        Err(complaint) if !is_absent(&complaint) => Err(docker::unexpected(complaint)),
        _ => Ok(()),
    }
}

/// Removes a project's networks and volumes, once it has no container.
pub fn tidy(project: &str) -> Result<(), Fault> {
    let list = |kind| docker::run(&format!("list {kind}"), &[("label", project)]);
    if !project.starts_with(LABEL_PREFIX) || !list("container")?.trim().is_empty() {
        return Ok(());
    }
    for kind in ["network", "volume"] {
        // One that the project's file names outright may be shared, and stays.
        for name in list(kind)?.lines().filter(|name| name.starts_with(project)) {
            match docker::attempt(&format!("remove {kind}"), &[("label", name)])? {
                Err(complaint) if !is_absent(&complaint) && !is_in_use(&complaint) => {
                    return Err(docker::unexpected(complaint));
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// The same for this state folder's project, whose name only the host knows.
pub fn tidy_own() -> Result<(), Fault> {
    docker::run("own project", &[])?.lines().next().map_or(Ok(()), tidy)
}

pub fn is_absent(complaint: &str) -> bool {
    let complaint = complaint.to_lowercase();
    let kinds = ["container", "object", "network", "volume"];
    kinds.iter().any(|kind| complaint.contains(&format!("no such {kind}")))
        || complaint.contains("network") && complaint.contains("not found")
}

/// A new container has come since we looked.
fn is_in_use(complaint: &str) -> bool {
    complaint.contains("active endpoints") || complaint.contains("in use")
}
