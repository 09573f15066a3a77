//! Joins a cloud adapter plugin to the cloud I/O that it was granted.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Result, anyhow};
use schedhost_core::{CloudCall, CloudReply, CloudSpec, Fault, PluginRef, access::CloudIo};
use schedhost_fleet::Variables;
use schedhost_provision::{Consent, CredentialExposure, Gateway, Grant, HostPlaceholders};
use schedhost_sandbox::{CallParams, Cloud, CloudTerms, Plugin};

use crate::{Plugins, tasks::spawn_thread};

/// Identifies the state folder on whose behalf machines are rented.
#[derive(Clone, Debug)]
pub struct RenterIdentity {
    /// The value of `{project}`: `schedhost-`, then lower-case letters, digits and hyphens.
    pub project: String,
    /// The folder in which the folder for `{files}` is created, if the adapter has any files.
    pub scratch: PathBuf,
    pub public_key: String,
}

#[derive(Clone)]
pub struct Adapter(Arc<AdapterInner>);

struct AdapterInner {
    plugin: Plugin,
    reference: PluginRef,
    gateway: Arc<Gateway>,
    public_key: String,
    peers: bool,
}

impl Adapter {
    /// Loads the adapter, and checks its settings and its grant. This needs no network access, and
    /// no credential yet.
    pub fn open(
        plugins: &Plugins,
        spec: &CloudSpec,
        RenterIdentity { project, scratch, public_key }: RenterIdentity,
        environment: Arc<Variables>,
    ) -> Result<Self> {
        let reference = spec.plugin.clone();
        let plugin = plugins.load(&reference)?;
        let CloudTerms { access, peers } = Cloud::start(&plugin, &reference.settings)?.terms()?;
        // The folder is named after its contents, so that adapters never overwrite each other's
        // files.
        let digest = blake3::hash(&serde_json::to_vec(&access.files)?).to_hex();
        let files = scratch.join(format!("files-{}", &digest[..16]));
        let consent = Consent {
            is_builtin: reference.blob.is_none(),
            allow: &spec.allow,
            credential: spec.credential.as_ref(),
        };
        let grant = Grant::new(access, consent)
            .map_err(|refusal| anyhow!("plugin {} {refusal}", reference.name))?;
        let places = HostPlaceholders { project, files, folder: spec.folder.clone() };
        let gateway = Arc::new(Gateway::new(grant, places, environment));
        Ok(Self(Arc::new(AdapterInner { plugin, reference, gateway, public_key, peers })))
    }

    /// Returns the adapter's access to the provider, for a caller that runs the plugin itself.
    pub fn cloud_io(&self) -> Arc<dyn CloudIo> {
        self.0.gateway.clone()
    }

    /// Returns whether this cloud's machines can reach each other.
    pub fn peers(&self) -> bool {
        self.0.peers
    }

    /// Offers a later command's variables, which are used from now on if they yield a credential.
    pub fn offer_environment(&self, environment: Arc<Variables>) {
        self.0.gateway.offer_environment(environment);
    }

    /// Returns those of the adapter's credential files that exist.
    pub fn credential_files(&self) -> Vec<PathBuf> {
        self.0.gateway.credential_files()
    }

    /// Returns the things that would reveal the adapter's credential.
    pub fn exposure(&self) -> CredentialExposure {
        self.0.gateway.exposure()
    }

    pub fn credential_variables(&self) -> Vec<String> {
        self.0.gateway.credential_variables()
    }

    /// Makes the call on a new instance of the plugin. Dropping the future does not stop the call.
    pub async fn call(&self, call: CloudCall) -> Result<CloudReply, Fault> {
        let inner = self.0.clone();
        let name = &self.0.reference.name;
        // The call gets its own thread, because tokio would wait for one of its own at shutdown.
        let answer = spawn_thread("cloud", move || inner.call(&call))
            .map_err(|error| Fault::Busy(format!("cannot start plugin {name}: {error}")))?;
        answer.await.map_err(|panic| {
            Fault::Unknown(format!("the call to plugin {name} was aborted: {panic}"))
        })?
    }
}

impl AdapterInner {
    fn call(&self, call: &CloudCall) -> Result<CloudReply, Fault> {
        let mut params = CallParams {
            now: crate::now(),
            public_key: self.public_key.clone(),
            ..CallParams::default()
        };
        if let CloudCall::Create(purchase) = call {
            params.request_id = request_id(&purchase.label);
            params.watchdog = schedhost_fleet::watchdog(purchase.expiry, purchase.unattended);
        }
        let cloud = Cloud::start(&self.plugin, &self.reference.settings)
            .map_err(|error| Fault::Busy(error.to_string()))?;
        cloud.call(self.gateway.clone(), call, &params)?
    }
}

/// Returns an id that is the same each time one order is sent, even after a restart.
fn request_id(label: &str) -> String {
    let mut bytes = [0; 16];
    blake3::Hasher::new().update(label.as_bytes()).finalize_xof().fill(&mut bytes);
    uuid::Builder::from_random_bytes(bytes).into_uuid().to_string()
}
