//! Rents machines from a made-up provider, whose API you replace with a real one.

use schedhost_sdk::{
    Enforcer, Offer, Timestamp,
    cloud::{
        Access, Cloud, Credential, Endpoint, Fault, Instance, LABEL_PREFIX, Listing, Order, Query,
        Route, Scheme, Source, Status, Terms,
        http::{Request, Response},
    },
};
use serde::Deserialize;
use serde_json::json;

/// The fields are the plugin's settings. Any call may go to a fresh value, so it has no state.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Provider {
    endpoint: Endpoint,
}

impl Default for Provider {
    fn default() -> Self {
        Self { endpoint: Endpoint::new("https://api.example.org") }
    }
}

/// A machine type that the provider offers.
#[derive(Deserialize)]
struct Size {
    name: String,
    cpus: u32,
    memory_gib: u64,
    gpus: u32,
    gpu_model: String,
    vram_gib: u64,
    dollars_per_hour: f64,
}

/// A machine that is rented from the provider.
#[derive(Deserialize)]
struct Server {
    id: u64,
    name: String,
    state: String,
    ip: Option<String>,
}

#[derive(Deserialize)]
struct Page {
    servers: Vec<Server>,
    next: Option<String>,
}

impl Cloud for Provider {
    /// Declares the access that the user must grant. The host adds the key to each request, so the
    /// plugin never sees the key.
    fn terms(&self) -> Terms {
        let sources = vec![Source::Env("EXAMPLE_CLOUD_KEY".into())];
        let access = Access {
            origins: vec![self.endpoint.to_string()],
            credential: Some(Credential { sources, scheme: Scheme::Bearer }),
            ..Access::default()
        };
        Terms { access, peers: true }
    }

    /// Lists the offers. The host checks each against the query, so it is fine to return too many.
    fn offers(&self, _query: &Query) -> Result<Vec<Offer>, Fault> {
        let sizes: Vec<Size> = checked(self.request("GET", "sizes").send()?)?.json()?;
        Ok(sizes.into_iter().map(Offer::from).collect())
    }

    /// Rents a machine. Never retry here: after an unknown outcome, the host looks for the label in
    /// `list`.
    fn create(&self, order: &Order) -> Result<Instance, Fault> {
        // The watchdog ends the bill of a machine that is left idle while the user is away.
        let watchdog = order.watchdog_script(
            "stop_machine() { provider-cli stop --self; }
             destroy_machine() { provider-cli delete --self; }
             login_home() { echo /root; }",
        );
        let body = json!({
            "name": order.label,
            "size": order.offer.id,
            "ssh_key": order.public_key,
            "boot_script": format!("#!/bin/sh\n{watchdog}"),
            // A machine that was deleted at its expiry would take the job's results with it.
            "stop_at": order.expiry.map(|milliseconds| milliseconds / 1000),
        });
        match self.request("POST", "servers").json(&body).send()? {
            response if response.status == 409 => Err(Fault::Unavailable(response.excerpt())),
            response => Ok(checked(response)?.json::<Server>()?.into()),
        }
    }

    fn poll(&self, handle: &str, _public_key: &str) -> Result<Instance, Fault> {
        match self.request("GET", &format!("servers/{handle}")).send()? {
            response if response.status == 404 => {
                Ok(Instance::new(handle, handle, "", Status::Gone))
            }
            response => Ok(checked(response)?.json::<Server>()?.into()),
        }
    }

    fn list(&self) -> Result<Listing, Fault> {
        let mut instances = Vec::new();
        let mut request = self.request("GET", "servers");
        loop {
            let Page { servers, next } = checked(request.send()?)?.json()?;
            let ours = servers.into_iter().filter(|server| server.name.starts_with(LABEL_PREFIX));
            instances.extend(ours.map(Instance::from));
            let Some(next) = next else { return Ok(Listing { instances, gaps: Vec::new() }) };
            request = self.request("GET", "servers").query("page", next);
        }
    }

    fn start(&self, handle: &str, _now: Timestamp, expiry: Option<Timestamp>) -> Result<(), Fault> {
        let body = json!({ "stop_at": expiry.map(|milliseconds| milliseconds / 1000) });
        let request = self.request("POST", &format!("servers/{handle}/start")).json(&body);
        checked(request.send()?).map(drop)
    }

    fn destroy(&self, handle: &str) -> Result<(), Fault> {
        match self.request("DELETE", &format!("servers/{handle}")).send()? {
            response if response.status == 404 => Ok(()),
            response => checked(response).map(drop),
        }
    }
}

impl Provider {
    fn request(&self, method: &str, path: &str) -> Request {
        Request::new(method, format!("{}/v1/{path}", self.endpoint))
    }
}

/// Returns a successful response, or else the fault that its status usually means.
fn checked(response: Response) -> Result<Response, Fault> {
    if response.is_success() {
        return Ok(response);
    }
    Err(response.fault(format!("HTTP {}: {}", response.status, response.excerpt())))
}

impl From<Size> for Offer {
    fn from(size: Size) -> Self {
        Self {
            cpus: size.cpus * 1000,
            memory_mib: size.memory_gib * 1024,
            gpus: size.gpus,
            gpu_model: size.gpu_model,
            vram_mib: size.vram_gib * 1024,
            disk_gb: 100,
            // This provider has `stop_at`. For one with no time limit, use `Enforcer::Watchdog`.
            enforcer: Enforcer::Provider,
            // The budget relies on this price, so set it if a stopped machine's disk is billed.
            stopped_price: 0.0,
            ..Self::new(size.name, size.dollars_per_hour)
        }
    }
}

impl From<Server> for Instance {
    fn from(Server { id, name, state, ip }: Server) -> Self {
        let status = match (state.as_str(), &ip) {
            ("running", Some(_)) => Status::Running,
            ("booting" | "running", _) => Status::Starting,
            ("stopped", _) => Status::Stopped,
            _ => Status::Unreachable,
        };
        let host = ip.clone().filter(|_| status == Status::Running);
        Self {
            routes: Vec::from_iter(host.map(|host| Route { user: "root".into(), host, port: 22 })),
            address: ip,
            ..Self::new(id.to_string(), id.to_string(), name, status)
        }
    }
}

schedhost_sdk::export_cloud!(Provider);

#[cfg(test)]
mod tests {
    use schedhost_sdk::cloud::Script;
    use serde_json::Value;

    use super::*;

    fn server(id: u64, name: &str, state: &str) -> Value {
        json!({ "id": id, "name": name, "state": state, "ip": "192.0.2.7" })
    }

    #[test]
    fn a_machine_is_offered_rented_and_destroyed() -> Result<(), Fault> {
        let size = json!({
            "name": "g1", "cpus": 8, "memory_gib": 32, "gpus": 1, "gpu_model": "RTX 4090",
            "vram_gib": 24, "dollars_per_hour": 0.4,
        });
        // The script answers in the provider's place, and panics at any other request.
        let script = Script::new()
            .reply("GET /sizes", 200, json!([size]))
            .reply("POST /servers", 201, server(7, "schedhost-test", "booting"))
            .reply("GET /servers/7", 200, server(7, "schedhost-test", "running"))
            .reply("DELETE /servers/7", 204, "")
            .reply("GET /servers/7", 404, "no such server");

        let cloud = Provider::default();
        let order = Order::sample(cloud.offers(&Query::default())?.remove(0));
        let handle = cloud.create(&order)?.handle;
        let body = script.request(1).body_json();
        assert_eq!(body["stop_at"], 3600);
        assert!(body["boot_script"].to_string().contains("stop_machine()"));
        assert_eq!(cloud.poll(&handle, &order.public_key)?.routes[0].host, "192.0.2.7");
        cloud.destroy(&handle)?;
        assert_eq!(cloud.poll(&handle, &order.public_key)?.status, Status::Gone);
        Ok(())
    }

    #[test]
    fn a_listing_has_every_page_and_only_our_machines() -> Result<(), Fault> {
        let first = json!({ "servers": [server(1, "my-laptop", "running")], "next": "2" });
        let second = json!({ "servers": [server(2, "schedhost-a", "stopped")] });
        let _script =
            Script::new().reply("GET /servers", 200, first).reply("GET /servers", 200, second);
        let instances = Provider::default().list()?.instances;
        assert_eq!(Vec::from_iter(instances.iter().map(|instance| &instance.id)), ["2"]);
        Ok(())
    }
}
