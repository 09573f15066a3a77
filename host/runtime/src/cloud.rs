//! A cloud adapter, joined to the outside that it was granted.

use std::{path::PathBuf, sync::Arc, thread};

use anyhow::{Result, anyhow};
use schedhost_core::{CloudCall, CloudReply, CloudSpec, Fault, PluginRef, access::CloudIo};
use schedhost_fleet::Variables;
use schedhost_provision::{Consent, Exposure, Gateway, Grant, Places};
use schedhost_sandbox::{CallParams, Cloud, Plugin, Terms};
use tokio::sync::oneshot;

use crate::Plugins;

/// Who rents: one state folder.
#[derive(Clone, Debug)]
pub struct RenterIdentity {
    /// For `{project}`: `schedhost-`, then lower-case letters, digits and hyphens.
    pub project: String,
    /// Where the folder for `{files}` is made, if the adapter has any.
    pub scratch: PathBuf,
    pub public_key: String,
}

#[derive(Clone)]
pub struct Adapter(Arc<Parts>);

struct Parts {
    plugin: Plugin,
    reference: PluginRef,
    gateway: Arc<Gateway>,
    public_key: String,
    peers: bool,
}

impl Adapter {
    /// Checks the settings and the grant. It needs no network, and no credential yet.
    pub fn open(
        plugins: &Plugins,
        spec: &CloudSpec,
        RenterIdentity { project, scratch, public_key }: RenterIdentity,
        environment: Arc<Variables>,
    ) -> Result<Self> {
        let reference = spec.plugin.clone();
        let plugin = plugins.load(&reference)?;
        let Terms { access, peers } = Cloud::start(&plugin, &reference.settings)?.terms()?;
        // Named by their contents, so that two adapters never write over each other's.
        let digest = blake3::hash(&serde_json::to_vec(&access.files)?).to_hex();
        let files = scratch.join(format!("files-{}", &digest[..16]));
        let consent = Consent {
            is_builtin: reference.blob.is_none(),
            allow: &spec.allow,
            credential: spec.credential.as_ref(),
        };
        let grant = Grant::new(access, consent)
            .map_err(|refusal| anyhow!("plugin {} {refusal}", reference.name))?;
        let places = Places { project, files, folder: spec.folder.clone() };
        let gateway = Arc::new(Gateway::new(grant, places, environment));
        Ok(Self(Arc::new(Parts { plugin, reference, gateway, public_key, peers })))
    }

    /// Its access to the provider, for a caller that runs the plugin itself.
    pub fn cloud_io(&self) -> Arc<dyn CloudIo> {
        self.0.gateway.clone()
    }

    /// Whether its machines can reach each other.
    pub fn peers(&self) -> bool {
        self.0.peers
    }

    /// A later command's variables, which are used from now on if they yield a credential.
    pub fn offer_environment(&self, environment: Arc<Variables>) {
        self.0.gateway.offer_environment(environment);
    }

    /// Those that exist.
    pub fn credential_files(&self) -> Vec<PathBuf> {
        self.0.gateway.credential_files()
    }

    /// Says what would give its credential away.
    pub fn exposure(&self) -> Exposure {
        self.0.gateway.exposure()
    }

    pub fn credential_variables(&self) -> Vec<String> {
        self.0.gateway.credential_variables()
    }

    /// Asks a fresh instance. Dropping the future does not stop the call.
    pub async fn call(&self, call: CloudCall) -> Result<CloudReply, Fault> {
        let (parts, (answer, answered)) = (self.0.clone(), oneshot::channel());
        let name = &self.0.reference.name;
        // Not one of tokio's threads, which a runtime waits for when it shuts down.
        thread::Builder::new()
            .spawn(move || _ = answer.send(parts.call(&call)))
            .map_err(|error| Fault::Busy(format!("cannot start plugin {name}: {error}")))?;
        answered
            .await
            .map_err(|_| Fault::Unknown(format!("the call to plugin {name} broke off")))?
    }
}

impl Parts {
    fn call(&self, call: &CloudCall) -> Result<CloudReply, Fault> {
        let mut particulars = CallParams {
            now: crate::now(),
            public_key: self.public_key.clone(),
            ..CallParams::default()
        };
        if let CloudCall::Create(purchase) = call {
            particulars.request_id = request_id(&purchase.label);
            particulars.watchdog = schedhost_fleet::watchdog(purchase.expiry, purchase.unattended);
        }
        let cloud = Cloud::start(&self.plugin, &self.reference.settings)
            .map_err(|error| Fault::Busy(error.to_string()))?;
        cloud.call(self.gateway.clone(), call, &particulars)?
    }
}

/// The same for every sending of one order, even after a restart.
fn request_id(label: &str) -> String {
    let mut bytes = [0; 16];
    blake3::Hasher::new().update(label.as_bytes()).finalize_xof().fill(&mut bytes);
    uuid::Builder::from_random_bytes(bytes).into_uuid().to_string()
}
