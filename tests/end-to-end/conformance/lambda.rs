//! A stand-in for the parts of Lambda Cloud's API that the example adapter uses. Each page of its
//! list has one instance.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
};

use schedhost_test_support::http::{ReceivedRequest, Server, reply};
use serde_json::{Value, json};

pub const KEY: &str = "the-accounts-own-key";
/// A secret of the kind that the API returns with each instance.
pub const TOKEN: &str = "an-instances-jupyter-token";

pub struct Lambda {
    pub server: Server,
    account: Arc<Mutex<Account>>,
}

#[derive(Default)]
pub struct Account {
    /// The name of each instance, by its id.
    pub instances: BTreeMap<String, String>,
    pub launches: u32,
    pub drops_launch_replies: bool,
    pub never_boots: bool,
    keys: Vec<Value>,
}

impl Lambda {
    pub fn start() -> Self {
        let account = Arc::new(Mutex::new(Account::default()));
        let shared = account.clone();
        Self {
            server: Server::start(move |received| shared.lock().unwrap().answer(received)),
            account,
        }
    }

    pub fn account(&self) -> MutexGuard<'_, Account> {
        self.account.lock().unwrap()
    }
}

impl Account {
    fn answer(
        &mut self,
        ReceivedRequest { method, path, headers, body, .. }: &ReceivedRequest,
    ) -> Vec<u8> {
        let data = |data: Value| reply(200, &[], &json!({ "data": data }).to_string());
        let missing = || error(404, "global/object-does-not-exist", "There is no such instance.");
        if headers.get("authorization") != Some(&format!("Bearer {KEY}")) {
            return error(401, "global/invalid-api-key", "The API key is not valid.");
        }
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        let (path, page) = path.split_once("?page_token=").unwrap_or((path, "0"));
        match (method.as_str(), path.trim_start_matches("/api/v1/")) {
            ("GET", "instance-types") => data(json!({ "gpu_1x_a10": {
                "instance_type": a10(),
                "regions_with_capacity_available": [{ "name": "us-east-1" }],
            }})),
            ("GET", "ssh-keys") => data(json!(self.keys)),
            ("POST", "ssh-keys") => {
                self.keys.push(body.clone());
                data(body)
            }
            ("POST", "instance-operations/launch") => {
                self.launches += 1;
                let id = format!("{:032x}", self.launches);
                self.instances.insert(id.clone(), body["name"].as_str().unwrap().into());
                if self.drops_launch_replies {
                    Vec::new()
                } else {
                    data(json!({ "instance_ids": [id] }))
                }
            }
            ("POST", "instance-operations/terminate") => {
                let mut ids = body["instance_ids"].as_array().unwrap().iter();
                let all_existed =
                    ids.all(|id| self.instances.remove(id.as_str().unwrap()).is_some());
                if all_existed { data(json!({ "terminated_instances": [] })) } else { missing() }
            }
            ("GET", "instances") => {
                let page: usize = page.parse().unwrap();
                let rows =
                    Vec::from_iter(self.instances.keys().nth(page).and_then(|id| self.row(id)));
                let next = (page + 1 < self.instances.len()).then(|| (page + 1).to_string());
                reply(200, &[], &json!({ "data": rows, "page_token": next }).to_string())
            }
            (_, path) => self.row(path.trim_start_matches("instances/")).map_or_else(missing, data),
        }
    }

    fn row(&self, id: &str) -> Option<Value> {
        Some(json!({
            "id": id,
            "name": self.instances.get(id)?,
            "status": if self.never_boots { "booting" } else { "active" },
            "ip": "192.0.2.1",
            "instance_type": a10(),
            "jupyter_token": TOKEN,
            "jupyter_url": format!("https://jupyter.invalid/?token={TOKEN}"),
        }))
    }
}

fn a10() -> Value {
    json!({
        "name": "gpu_1x_a10",
        "gpu_description": "A10 (24 GB PCIe)",
        "price_cents_per_hour": 75,
        "specs": { "vcpus": 30, "memory_gib": 200, "storage_gib": 1400, "gpus": 1 },
    })
}

fn error(status: u16, code: &str, message: &str) -> Vec<u8> {
    reply(status, &[], &json!({ "error": { "code": code, "message": message } }).to_string())
}
