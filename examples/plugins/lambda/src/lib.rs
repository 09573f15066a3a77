//! A schedhost adapter for Lambda Cloud.

mod api;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use schedhost_sdk::{
    Offer, Timestamp,
    cloud::{
        Access, Cloud, Credential, Endpoint, Fault, Instance, LABEL_PREFIX, Listing, Order, Pace,
        Query, Route, Scheme, Source, Status, Terms, http::Request, pack, unpack,
    },
};
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::json;

use crate::api::{Key, Launched, Stock, Vm};

/// How many polls may miss a new instance before it counts as gone.
const FIRST_LOOKS: u32 = 10;
const MOST_PAGES: usize = 100;
/// Lambda has moved its API before, and any of these addresses may redirect to another.
const ORIGINS: [&str; 3] =
    ["https://cloud.lambda.ai", "https://cloud.lambda.com", "https://cloud.lambdalabs.com"];

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Lambda {
    endpoint: Endpoint,
    pace: Pace,
    /// The regions to rent in. If none is given, any region will do.
    regions: Vec<String>,
}

impl Default for Lambda {
    fn default() -> Self {
        let endpoint = Endpoint::new(ORIGINS[0]);
        Self { endpoint, pace: Pace::default(), regions: Vec::new() }
    }
}

#[derive(Deserialize, Serialize)]
struct Handle {
    id: String,
    label: String,
    /// How many more polls may miss the instance before it counts as gone.
    looks: u32,
}

impl Cloud for Lambda {
    fn terms(&self) -> Terms {
        let sources = vec![Source::Env("LAMBDA_API_KEY".into())];
        let endpoint = self.endpoint.to_string();
        let is_lambdas = ORIGINS.contains(&endpoint.as_str());
        let access = Access {
            origins: if is_lambdas { ORIGINS.map(String::from).into() } else { vec![endpoint] },
            credential: Some(Credential { sources, scheme: Scheme::Bearer }),
            rate_limits: vec![
                self.pace.limit("POST", "/api/v1/instance-operations/launch", 12.0),
                self.pace.limit("*", "/", 1.0),
            ],
            ..Access::default()
        };
        Terms { access, peers: false }
    }

    /// Returns all offers, since they are few. The host picks those that suit the query.
    fn offers(&self, query: &Query) -> Result<Vec<Offer>, Fault> {
        let stock: BTreeMap<String, Stock> =
            api::fetch(&self.request("GET", "instance-types"))?.data;
        let mut offers = Vec::new();
        for Stock { instance_type: kind, regions_with_capacity_available } in stock.into_values() {
            // Many packages have no build for Arm, so a job must ask for such a GPU by name.
            if kind.is_arm() && query.gpu_model.is_none() {
                continue;
            }
            let regions = regions_with_capacity_available.into_iter().map(|region| region.name);
            let wanted =
                regions.filter(|name| self.regions.is_empty() || self.regions.contains(name));
            let specs = &kind.specs;
            offers.extend(wanted.map(|region| Offer {
                cpus: specs.vcpus.saturating_mul(1000),
                memory_mib: u64::from(specs.memory_gib) * 1024,
                gpus: specs.gpus,
                gpu_model: if specs.gpus > 0 {
                    kind.gpu_description.clone()
                } else {
                    String::new()
                },
                vram_mib: u64::from(kind.vram_gb().unwrap_or(0)) * 1024,
                disk_gb: specs.storage_gib.into(),
                minimum: 60_000,
                zone: region.clone(),
                ..Offer::new(format!("{region}/{}", kind.name), kind.price())
            }));
        }
        Ok(offers)
    }

    /// Launches an instance. It has no watchdog, since nothing on the machine could end its bill.
    fn create(&self, order: &Order) -> Result<Instance, Fault> {
        let (region, kind) = (order.offer.id.split_once('/'))
            .ok_or_else(|| Fault::Invalid(format!("`{}` is not Lambda's", order.offer.id)))?;
        // Even if adding the key had an unknown outcome, nothing has been rented yet.
        let key = self.key_name(order).map_err(|fault| match fault {
            Fault::Unknown(message) => Fault::Busy(message),
            fault => fault,
        })?;
        let mut body = json!({
            "region_name": region,
            "instance_type_name": kind,
            "ssh_key_names": [key],
            "name": order.label,
        });
        if let Some(family) = &order.image {
            body["image"] = json!({ "family": family });
        }
        let request = self.request("POST", "instance-operations/launch").json(&body);
        let Launched { instance_ids: [id] } = api::fetch(&request)?.data;
        Ok(Handle { id, label: order.label.clone(), looks: FIRST_LOOKS }.instance(Status::Starting))
    }

    fn poll(&self, handle: &str, _: &str) -> Result<Instance, Fault> {
        let handle: Handle = unpack(handle)?;
        Ok(match api::find(&self.request("GET", &format!("instances/{}", handle.id)))? {
            Some(vm) => describe(vm, handle.label),
            None if handle.looks == 0 => handle.instance(Status::Gone),
            None => Handle { looks: handle.looks - 1, ..handle }.instance(Status::Starting),
        })
    }

    fn list(&self) -> Result<Listing, Fault> {
        let (mut instances, mut request) = (Vec::new(), self.request("GET", "instances"));
        for _ in 0..MOST_PAGES {
            let page = api::fetch::<Vec<Vm>>(&request)?;
            instances.extend(page.data.into_iter().filter_map(|vm| {
                let label = vm.name.clone().filter(|name| name.starts_with(LABEL_PREFIX))?;
                Some(describe(vm, label)).filter(|instance| instance.status != Status::Gone)
            }));
            match page.page_token.filter(|token| !token.is_empty()) {
                Some(token) => {
                    request = self.request("GET", "instances").query("page_token", token)
                }
                None => return Ok(Listing { instances, gaps: Vec::new() }),
            }
        }
        Err(Fault::Unknown(format!("Lambda's list goes on past {MOST_PAGES} pages")))
    }

    fn start(&self, _: &str, _: Timestamp, _: Option<Timestamp>) -> Result<(), Fault> {
        Err(Fault::Unavailable("an instance on Lambda cannot be started again".into()))
    }

    fn destroy(&self, handle: &str) -> Result<(), Fault> {
        let Handle { id, .. } = unpack(handle)?;
        let request = self.request("POST", "instance-operations/terminate");
        api::find::<IgnoredAny>(&request.json(&json!({ "instance_ids": [id] }))).map(drop)
    }
}

impl Lambda {
    fn request(&self, method: &str, path: &str) -> Request {
        Request::new(method, format!("{}/api/v1/{path}", self.endpoint))
    }

    /// A launch takes the name of one of the account's keys, so ours is added if it is not there.
    fn key_name(&self, order: &Order) -> Result<String, Fault> {
        let words = |line: &str| Vec::from_iter(line.split_whitespace().take(2).map(String::from));
        let keys: Vec<Key> = api::fetch(&self.request("GET", "ssh-keys"))?.data;
        let ours = words(&order.public_key);
        if let Some(key) = keys.into_iter().find(|key| words(&key.public_key) == ours) {
            return Ok(key.name);
        }
        let key = json!({ "name": order.label, "public_key": order.public_key });
        Ok(api::fetch::<Key>(&self.request("POST", "ssh-keys").json(&key))?.data.name)
    }
}

impl Handle {
    fn instance(&self, status: Status) -> Instance {
        Instance::new(&self.id, pack(self), &self.label, status)
    }
}

fn describe(vm: Vm, label: String) -> Instance {
    let status = match vm.status.as_str() {
        "booting" => Status::Starting,
        "active" if vm.ip.is_none() => Status::Starting,
        "active" => Status::Running,
        "terminating" | "preempted" => Status::Stopped,
        "terminated" => Status::Gone,
        _ => Status::Unreachable,
    };
    let host = vm.ip.filter(|_| status == Status::Running);
    Instance {
        routes: Vec::from_iter(host.map(|host| Route { user: "ubuntu".into(), host, port: 22 })),
        price: Some(vm.instance_type.price()),
        spot: Some(false),
        ..Handle { id: vm.id, label, looks: 0 }.instance(status)
    }
}

schedhost_sdk::export_cloud!(Lambda);
