//! A cloud adapter whose machines are local containers, which it starts with Docker Compose.

mod container;
mod docker;
mod grant;

use schedhost_sdk::{
    Offer, Timestamp,
    cloud::{Cloud, Fault, Instance, LABEL_PREFIX, Listing, Order, Query, Status, Terms, unpack},
};
use serde::Deserialize;

use crate::{
    container::Handle,
    docker::{Compose, Values},
};

const SERVICE_PREFIX: &str = "worker-";

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Containers {
    /// The image for orders that name none.
    image: String,
    /// Whether to look for workers in the project's own Compose file.
    project_file: bool,
}

impl Default for Containers {
    fn default() -> Self {
        Self { image: "python:3.12-slim".into(), project_file: true }
    }
}

impl Cloud for Containers {
    fn terms(&self) -> Terms {
        Terms { access: grant::access(), peers: true }
    }

    /// Offers whatever the query asks for except GPUs, because the containers share this machine.
    fn offers(&self, query: &Query) -> Result<Vec<Offer>, Fault> {
        if query.gpus > 0 {
            return Ok(Vec::new());
        }
        let offer = |unit: Option<String>| Offer {
            cpus: query.cpus.max(1000),
            memory_mib: query.memory_mib,
            disk_gb: query.disk_gb.unwrap_or(0),
            unit: unit.clone(),
            ..Offer::new(unit.unwrap_or_else(|| "container".into()), 0.0)
        };
        let compose = Compose::find()?;
        let workers = if self.project_file { workers(&compose)? } else { Vec::new() };
        if workers.is_empty() {
            return Ok(vec![offer(None)]);
        }
        Ok(workers.into_iter().map(Some).map(offer).collect())
    }

    fn create(&self, order: &Order) -> Result<Instance, Fault> {
        let compose = Compose::find().map_err(retryable)?;
        let label = ("label", &*order.label);
        let key = ("key", order.public_key.trim());
        if let Some(number) = order.offer.id.strip_prefix(SERVICE_PREFIX) {
            let built = compose.try_run("build service", &[("number", number)]);
            let cannot_build =
                |why| Fault::Invalid(format!("cannot build {}: {why}", order.offer.id));
            built.map_err(retryable)?.map_err(cannot_build)?;
            launch(&compose, "run service", &order.label, &[label, key, ("number", number)])
        } else {
            let image = order.image.as_ref().unwrap_or(&self.image);
            let tag = docker::image_with_sshd(image).map_err(retryable)?;
            launch(&compose, "run image", &order.label, &[label, key, ("tag", &tag)])
        }
    }

    fn poll(&self, handle: &str, _: &str) -> Result<Instance, Fault> {
        let Handle { id, label, project } = unpack(handle)?;
        if let Some(instance) = container::poll(&label)? {
            return Ok(instance);
        }
        // Somebody else may have removed the container, and then no `destroy` call follows.
        container::clean_up_project(&project)?;
        Ok(Instance::new(id, handle, label, Status::Gone))
    }

    fn list(&self) -> Result<Listing, Fault> {
        let names = docker::run("list", &[])?;
        let labels = names.lines().filter(|name| name.starts_with(LABEL_PREFIX));
        let instances = labels.filter_map(|label| container::describe(label).transpose());
        Ok(Listing { instances: instances.collect::<Result<_, _>>()?, gaps: Vec::new() })
    }

    fn start(&self, handle: &str, _: Timestamp, _: Option<Timestamp>) -> Result<(), Fault> {
        let Handle { label, .. } = unpack(handle)?;
        docker::try_run("start", &[("label", &label)])?.map(drop).map_err(Fault::Unavailable)
    }

    fn destroy(&self, handle: &str) -> Result<(), Fault> {
        let Handle { label, project, .. } = unpack(handle)?;
        container::remove(&label)?;
        container::clean_up_project(&project)
    }
}

/// Returns the services `worker-0`, `worker-1` and so on of the project's own file, in that order.
fn workers(compose: &Compose) -> Result<Vec<String>, Fault> {
    const NO_FILE: [&str; 2] = ["no configuration file", "find a suitable configuration file"];
    let services = match compose.try_run("services", &[])? {
        Ok(services) => services,
        Err(message) if NO_FILE.iter().any(|words| message.contains(words)) => String::new(),
        Err(message) => {
            return Err(Fault::Invalid(format!(
                "Compose cannot read the project's file ({message}); correct it, or set \
                 project_file = false in this cloud's settings"
            )));
        }
    };
    let number = |name: &str| name.strip_prefix(SERVICE_PREFIX)?.parse::<u32>().ok();
    let mut workers: Vec<_> = services.lines().filter(|name| number(name).is_some()).collect();
    workers.sort_by_key(|name| number(name));
    Ok(workers.into_iter().map(String::from).collect())
}

fn launch(
    compose: &Compose,
    command: &str,
    label: &str,
    values: Values,
) -> Result<Instance, Fault> {
    let run = || {
        let message = compose.try_run(command, values)?.err();
        Ok::<_, Fault>((message, container::describe(label)?))
    };
    // Once Compose has been called, a container may exist whatever the fault says.
    let unknown_outcome = |fault: Fault| Fault::Unknown(fault.message().into());
    let mut outcome = run().map_err(unknown_outcome)?;
    // The network may have been removed with the project's last container just as this one started.
    if outcome.0.as_deref().is_some_and(container::is_absent) {
        outcome = container::remove(label).and_then(|()| run()).map_err(unknown_outcome)?;
    }
    match outcome {
        // The name is taken if this order has been received before.
        (Some(message), Some(instance)) if !message.contains("already in use") => {
            Ok(Instance { status: container::failed(message), ..instance })
        }
        (_, Some(instance)) => Ok(instance),
        (Some(message), None) => {
            // Compose creates the network before the container, so a network may be left behind.
            _ = container::clean_up_own_project();
            Err(Fault::Invalid(format!("Compose says: {message}")))
        }
        (None, None) => Err(Fault::Unavailable("the container was removed at once".into())),
    }
}

/// Makes an unknown outcome retryable, for the steps that come before any container is created.
fn retryable(fault: Fault) -> Fault {
    match fault {
        Fault::Unknown(why) => Fault::Busy(why),
        fault => fault,
    }
}

schedhost_sdk::export_cloud!(Containers);
