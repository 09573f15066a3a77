//! A test harness that connects an adapter to its fake provider, and makes the host's calls.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, LazyLock},
    thread,
    time::Duration,
};

use futures::executor::block_on;
use schedhost_core::{
    CloudCall, CloudReply, CloudRules, CloudSpec, Fault, Instance, InstanceStatus, Listing, Offer,
    PluginRef, Purchase, Query, Route, Timestamp,
};
use schedhost_fleet::Variables;
use schedhost_runtime::{Adapter, Plugins, RenterIdentity};
use schedhost_snapshot::BlobStore;
use schedhost_test_support::{cloud::FakeCloud, sshd, wait};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const SUITE: &str = "cloud adapters";
pub const HOUR: Duration = Duration::from_secs(3600);

/// The plugins are shared, so that each adapter is compiled once.
pub static PLUGINS: LazyLock<Plugins> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("adapters-vault");
    Plugins::new(BlobStore::open(&folder).unwrap()).unwrap()
});

/// An adapter and its fake provider. Dropping it asserts that the fake has seen no violation.
pub struct Harness {
    pub fake: FakeCloud,
    adapter: Adapter,
    folder: TempDir,
}

impl Harness {
    pub fn new(fake: FakeCloud, name: &str, settings: &[Value], variable: (&str, &str)) -> Self {
        let folder = TempDir::new().unwrap();
        sshd::keygen(&folder.path().join("key"), &[]);
        let usual = json!({ "endpoint": fake.endpoint(), "user": fake.user(), "pace": 0.02 });
        let mut plugin = PluginRef::builtin(name);
        for settings in [&usual].into_iter().chain(settings) {
            plugin.settings.extend(settings.as_object().unwrap().clone());
        }
        let public_key = sshd::public_key(&folder.path().join("key"));
        let environment = Variables::from([(variable.0.into(), variable.1.into())]);
        let adapter = open(&spec(plugin, folder.path()), public_key, environment).unwrap();
        Self { fake, adapter, folder }
    }

    /// Makes a call, and repeats it while the answer is `busy`, as the host does.
    pub fn call(&self, call: &CloudCall) -> Result<CloudReply, Fault> {
        wait::for_value("the provider is no longer busy", || {
            Some(self.call_once(call)).filter(|answer| !matches!(answer, Err(Fault::Busy(_))))
        })
    }

    pub fn call_once(&self, call: &CloudCall) -> Result<CloudReply, Fault> {
        block_on(self.adapter.call(call.clone()))
    }

    /// Returns all of the adapter's offers, whether or not they satisfy the query.
    pub fn offers(&self, query: &Query) -> Result<Vec<Offer>, Fault> {
        let CloudReply::Offers(offers) = self.call(&CloudCall::Offers(query.clone()))? else {
            panic!("no offers");
        };
        Ok(offers)
    }

    /// Returns an order to rent the offer with this id for an hour.
    pub fn purchase(&self, id: &str, label: &str) -> Purchase {
        let mut query = Query::default();
        query.requirements.spot = true;
        let offer = self.offers(&query).unwrap().into_iter().find(|offer| offer.id == id).unwrap();
        let label = format!("schedhost-{label}");
        let expiry = Some(from_now(HOUR));
        Purchase { price: offer.price, offer, label, image: None, expiry, unattended: HOUR }
    }

    pub fn create(&self, purchase: &Purchase) -> Result<Instance, Fault> {
        self.instance(&CloudCall::Create(Box::new(purchase.clone())))
    }

    /// Polls the instance, and updates it so that it has the latest handle.
    pub fn poll(&self, instance: &mut Instance) -> Result<InstanceStatus, Fault> {
        let latest = self.instance(&CloudCall::Poll { handle: instance.handle.clone() })?;
        assert_eq!((&latest.id, &latest.label), (&instance.id, &instance.label));
        *instance = latest;
        Ok(instance.status.clone())
    }

    /// Polls the instance until its status is no longer `status`, and returns the new status.
    pub fn wait_for_change(
        &self,
        status: &InstanceStatus,
        instance: &mut Instance,
    ) -> InstanceStatus {
        wait::for_value(&format!("it is no longer {status:?}"), || {
            Some(self.poll(instance).unwrap()).filter(|latest| latest != status)
        })
    }

    pub fn wait_for_status(&self, status: &InstanceStatus, instance: &mut Instance) {
        wait::until(&format!("it is {status:?}"), || self.poll(instance).unwrap() == *status);
    }

    pub fn boot(&self, purchase: &Purchase) -> Instance {
        let mut instance = self.create(purchase).unwrap();
        assert_eq!(
            self.wait_for_change(&InstanceStatus::Starting, &mut instance),
            InstanceStatus::Running
        );
        instance
    }

    pub fn list(&self) -> Result<Listing, Fault> {
        let CloudReply::Listing(listing) = self.call(&CloudCall::List)? else { panic!("no list") };
        Ok(listing)
    }

    pub fn start(&self, instance: &Instance, expiry: Timestamp) -> Result<CloudReply, Fault> {
        self.call(&CloudCall::Start { handle: instance.handle.clone(), expiry: Some(expiry) })
    }

    pub fn destroy(&self, instance: &Instance) -> Result<CloudReply, Fault> {
        self.call(&CloudCall::Destroy { handle: instance.handle.clone() })
    }

    /// Destroys the instance until the adapter says that it is gone, and checks that the fake
    /// agrees.
    pub fn release(&self, instance: &mut Instance) {
        wait::until("it is gone", || {
            self.destroy(instance).ok();
            self.poll(instance) == Ok(InstanceStatus::Gone)
        });
        let record = self.record(instance);
        assert!(record.is_null() || record["state"] == "gone", "{record}");
    }

    /// Returns the fake's own record of the instance, or null if it has none.
    pub fn record(&self, instance: &Instance) -> Value {
        let ledger = self.fake.ledger();
        let mut records = ledger["instances"].as_array().unwrap().iter();
        records.rfind(|record| record["label"] == instance.label).cloned().unwrap_or_default()
    }

    pub fn requests(&self, call: &str) -> usize {
        let ledger = self.fake.ledger();
        ledger["requests"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|request| request["call"] == call)
            .count()
    }

    /// Makes the next request for `call` fail with the fake's error of this name.
    pub fn refuse(&self, call: &str, error: &str) {
        self.fake.fault(json!({ "call": call, "kind": "error", "error": error }));
    }

    pub fn control(&self, name: &str, instance: &Instance) {
        self.fake.post(name, json!({ "id": instance.label }));
    }

    /// Logs in with OpenSSH, trusting only the host key that the fake made for this instance.
    pub fn assert_login_works(&self, instance: &Instance, Route { user, host, port }: &Route) {
        let record = self.record(instance);
        let known = self.folder.path().join("known_hosts");
        fs::write(&known, format!("rental {}\n", record["host_key"].as_str().unwrap())).unwrap();
        let mut ssh = Command::new("ssh");
        ssh.args(["-F", "none", "-p", &port.to_string(), "-l", user, "-i"]).arg(self.key());
        ssh.args(["-oBatchMode=yes", "-oIdentitiesOnly=yes", "-oHostKeyAlias=rental"]);
        ssh.arg(format!("-oUserKnownHostsFile={}", known.display())).args([host, "echo $HOME"]);
        let output = wait::for_value("it lets us in", || {
            Some(ssh.output().unwrap()).filter(|output| output.status.success())
        });
        assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), record["home"]);
    }

    fn key(&self) -> PathBuf {
        self.folder.path().join("key")
    }

    fn instance(&self, call: &CloudCall) -> Result<Instance, Fault> {
        let CloudReply::Instance(instance) = self.call(call)? else { panic!("no instance") };
        Ok(*instance)
    }
}

impl Drop for Harness {
    fn drop(&mut self) {
        if !thread::panicking() {
            let ledger = self.fake.ledger();
            assert_eq!((&ledger["violations"], &ledger["faults"]), (&json!([]), &json!([])));
        }
    }
}

pub fn spec(plugin: PluginRef, folder: &Path) -> CloudSpec {
    let rules = CloudRules::default();
    CloudSpec { plugin, allow: Vec::new(), credential: None, folder: folder.into(), rules }
}

pub fn open(
    spec: &CloudSpec,
    public_key: String,
    environment: Variables,
) -> anyhow::Result<Adapter> {
    let renter = RenterIdentity {
        project: "schedhost-test".into(),
        scratch: spec.folder.clone(),
        public_key,
    };
    Adapter::open(&PLUGINS, spec, renter, Arc::new(environment))
}

pub fn from_now(span: Duration) -> Timestamp {
    schedhost_runtime::now() + span
}

/// Returns the kind of the answer's fault, as `wit/cloud.wit` names it, or `ok` if it has none.
pub fn fault_kind<T>(answer: Result<T, Fault>) -> &'static str {
    match answer {
        Ok(_) => "ok",
        Err(Fault::Unavailable(_)) => "unavailable",
        Err(Fault::Busy(_)) => "busy",
        Err(Fault::Denied(_)) => "denied",
        Err(Fault::Invalid(_)) => "invalid",
        Err(Fault::Unknown(_)) => "unknown",
    }
}

/// Returns the kind of fault that made an instance fail, or `ok` if it has not failed.
pub fn failure_kind(status: InstanceStatus) -> &'static str {
    fault_kind(if let InstanceStatus::Failed(fault) = status { Err(fault) } else { Ok(()) })
}
