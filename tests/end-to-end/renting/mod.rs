//! Tests renting from the fake clouds, checked against their own ledgers, and from real Docker.

/// Defines a test for each fake cloud, from a function that takes a [`Rig`].
macro_rules! on_both_clouds {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use crate::renting::{Provider, Rig};

            #[test]
            fn vast() {
                if let Some(rig) = Rig::new(Provider::Vast) {
                    super::$name(rig);
                }
            }

            #[test]
            fn gce() {
                if let Some(rig) = Rig::new(Provider::Gce) {
                    super::$name(rig);
                }
            }
        }
    )*};
}

/// Returns a [`Rig`] for the provider, or skips the test if a prerequisite is missing.
macro_rules! rig {
    ($provider:ident) => {
        match crate::renting::Rig::new(crate::renting::Provider::$provider) {
            Some(rig) => rig,
            None => return,
        }
    };
}

mod absence;
mod admission;
mod choosing;
mod compose;
mod crashes;
mod doctor;
mod google;
mod hardware;
mod money;
mod orders;
mod projects;
mod revocations;
mod tensorflow;
mod threads;
mod tls;
mod vast;

use std::{env, ops::Deref, path::Path};

use schedhost_test_support::{cloud::FakeCloud, suite, wait};
use serde_json::{Value, json};

use crate::world::World;

/// The price of a machine in dollars an hour, which comes to a cent a second.
pub const PRICE: f64 = 36.0;
/// A budget in dollars that is enough for any test at [`PRICE`].
pub const TOTAL: f64 = 50.0;

/// The machine shapes that the GCE adapter knows. The tests give them all the fake cloud's price.
const GCE_SHAPES: [(&str, &str); 7] = [
    ("e2-standard", "2 4 8 16 32"),
    ("n1-standard", "4+t4 8+t4 8+2t4 16+4t4"),
    ("g2-standard", "4 8 12 16 24 32 48 96"),
    ("a2-highgpu", "1g 2g 4g 8g"),
    ("a2-ultragpu", "1g 2g 4g 8g"),
    ("a3-highgpu", "1g 2g 4g 8g"),
    ("g4-standard", "48 96 192 384"),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Provider {
    Vast,
    Gce,
}

/// A project that may rent from a fake cloud, which it calls `sky`.
pub struct Rig {
    world: World,
    pub cloud: FakeCloud,
    pub provider: Provider,
}

impl Deref for Rig {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Rig {
    /// Creates a rig. Without OpenSSH or the tests' Python, this records the suite as skipped and
    /// returns `None`.
    pub fn new(provider: Provider) -> Option<Self> {
        Self::within(World::new(), provider)
    }

    pub fn within(world: World, provider: Provider) -> Option<Self> {
        let python =
            env::var_os("SCHEDHOST_TEST_PYTHON").filter(|_| suite::program("sshd").is_some());
        let Some(python) = python.map(|folder| Path::new(&folder).join("bin")) else {
            suite::skip("renting", "sshd, and `cargo xtask test` for Python packages");
            return None;
        };
        let world = world.with_programs(&python);
        let (world, cloud) = match provider {
            Provider::Vast => {
                let cloud = FakeCloud::vast();
                let offer =
                    |id: u32| json!({ "id": id, "dph_base": PRICE + f64::from(id) / 100.0 });
                cloud.set(json!({ "offers": (1..=12).map(offer).collect::<Value>() }));
                (world.with_variable("VAST_API_KEY", cloud.key()), cloud)
            }
            Provider::Gce => {
                let cloud = FakeCloud::gce();
                cloud.set(json!({ "default_price": PRICE, "shortest_run": 1 }));
                let file = cloud.service_account_file().to_str().unwrap().to_owned();
                (world.with_variable("GOOGLE_APPLICATION_CREDENTIALS", &file), cloud)
            }
        };
        // A VM has no `onstart` script to put an image's Python on the PATH, and the tests need
        // that Python's packages.
        if provider == Provider::Gce {
            cloud.set(json!({ "path_prefix": python }));
        }
        Some(Self { world, cloud, provider })
    }

    pub fn with_programs(self, folder: &Path) -> Self {
        Self { world: self.world.with_programs(folder), ..self }
    }

    /// Adds the cloud's table to the config, where `keys` override the defaults. If `total` is
    /// given, this also adds a budget.
    pub fn add_cloud(&self, keys: &str, total: Option<f64>) {
        self.add_cloud_as("sky", keys, total);
    }

    pub fn add_cloud_as(&self, name: &str, keys: &str, total: Option<f64>) {
        let endpoint = self.cloud.endpoint();
        let user = self.cloud.user();
        let defaults = ["poll = '400ms'", "settle = '3s'", "boot = '90s'"].into_iter();
        let defaults = defaults.filter(|line| !keys.contains(line.split(' ').next().unwrap()));
        let (plugin, settings) = match self.provider {
            Provider::Vast => ("vast", String::new()),
            Provider::Gce => {
                let shapes = GCE_SHAPES.iter().flat_map(|(family, sizes)| {
                    sizes.split(' ').map(move |size| format!("'{family}-{size}'"))
                });
                let prices = shapes.map(|shape| {
                    format!("prices.{shape} = {{ spot = {PRICE}, on_demand = {} }}", PRICE + 0.5)
                });
                let port = self.cloud.ssh_port();
                (
                    "gce",
                    format!(
                        "ssh_port = {port}\nshortest_run = 1\n{}",
                        prices.collect::<Vec<_>>().join("\n")
                    ),
                )
            }
        };
        self.configure(&format!(
            "[clouds.{name}]\nplugin = 'clouds/{plugin}.wasm'\nendpoint = '{endpoint}'\n{keys}\n{}\n\
             [clouds.{name}.settings]\nuser = '{user}'\npace = 0.03\n{settings}",
            defaults.collect::<Vec<_>>().join("\n"),
        ));
        if let Some(total) = total {
            self.configure(&format!("[budget]\ntotal = {total}"));
        }
    }

    /// Adds the default cloud table and budget, and the job `work` with these keys.
    pub fn with_job(self, keys: &str) -> Self {
        self.add_cloud("", Some(TOTAL));
        self.add_job(keys);
        self
    }

    pub fn add_job(&self, keys: &str) {
        self.configure(&format!("[jobs.work]\ncloud = 'sky'\n{keys}"));
    }

    /// Returns whichever of the two names this rig's fake cloud uses for an API call.
    pub fn call_name(&self, vast: &'static str, gce: &'static str) -> &'static str {
        if self.provider == Provider::Vast { vast } else { gce }
    }

    pub fn create_call(&self) -> &'static str {
        self.call_name("create", "insert")
    }

    pub fn destroy_call(&self) -> &'static str {
        self.call_name("destroy", "delete")
    }

    /// Returns every instance that the host ordered, leaving out those that the test planted.
    pub fn instances(&self) -> Vec<Value> {
        let all = self.cloud.ledger()["instances"].as_array().unwrap().clone();
        all.into_iter().filter(|instance| instance["planted"] != true).collect()
    }

    #[track_caller]
    pub fn await_instance(&self, state: &str) -> Value {
        wait::for_value(&format!("an instance is {state}"), || {
            self.instances().into_iter().find(|instance| instance["state"] == state)
        })
    }

    pub fn request_count(&self, call: &str) -> usize {
        let ledger = self.cloud.ledger();
        ledger["requests"].as_array().unwrap().iter().filter(|r| r["call"] == call).count()
    }

    /// Asserts that no process or instance is left, that the bill is within `total`, and that the
    /// fake cloud saw no violation of its rules.
    #[track_caller]
    pub fn assert_cleaned_up(&self, total: f64) {
        self.assert_nothing_left();
        let ledger = self.cloud.ledger();
        let left: Vec<_> = self.instances().into_iter().filter(|i| i["state"] != "gone").collect();
        assert!(left.is_empty(), "{left:#?}");
        assert!(ledger["bill"].as_f64().unwrap() <= total, "the bill is {}", ledger["bill"]);
        assert_eq!(ledger["violations"], json!([]));
    }
}
