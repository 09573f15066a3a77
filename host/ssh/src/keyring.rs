//! Collects the keys to offer to a hop, in the order that `ssh` uses, and signs with them.

use std::{collections::VecDeque, path::Path, time::Duration};

use russh::{
    SendError, Signer,
    keys::{
        HashAlg,
        agent::{AgentIdentity, AgentSessionBinding, client::AgentClient},
        load_openssh_certificate,
    },
};
use tokio::{net::UnixStream, task::spawn_blocking, time::timeout};

use crate::{Answers, Error, hop::Hop, key_file::KeyFile};

/// An unresponsive agent, such as one forwarded over a dead link, must not block the key files.
const AGENT_TIMEOUT: Duration = Duration::from_secs(5);

type Agent = AgentClient<UnixStream>;

/// The keys that have not been offered yet.
pub struct Keyring {
    pub candidates: VecDeque<CandidateKey>,
    pub agent: Option<Agent>,
    /// The errors from keys that could not be used. Some of them carry a question.
    pub key_errors: Vec<Error>,
}

/// A public key or a certificate to show the server.
#[derive(Clone)]
pub struct CandidateKey {
    pub presented: AgentIdentity,
    source: KeySource,
}

#[derive(Clone)]
enum KeySource {
    Agent(Box<AgentIdentity>),
    File(Box<KeyFile>),
}

impl Keyring {
    /// Collects the keys in this order: certificates, configured keys that the agent holds, the
    /// agent's other keys, and the remaining key files.
    pub async fn gather(
        hop: &Hop,
        answers: &Answers,
        session: Option<&AgentSessionBinding>,
    ) -> Self {
        let listing = timeout(AGENT_TIMEOUT, list_agent_keys(hop.agent.as_deref(), session)).await;
        let (agent, agent_keys) = listing.ok().flatten().unzip();
        let agent_keys = agent_keys.unwrap_or_default();

        let mut files = Vec::new();
        let mut key_errors = Vec::new();
        for path in &hop.keys {
            let path = path.clone();
            let answers = answers.clone();
            match run_blocking(move || KeyFile::load(&path, &answers)).await {
                Ok(file) => files.extend(file),
                Err(key_error) => key_errors.push(key_error),
            }
        }

        let from_agent = |identity: &AgentIdentity| CandidateKey {
            presented: identity.clone(),
            source: KeySource::Agent(Box::new(identity.clone())),
        };
        let configured = |identity: &&AgentIdentity| {
            files.iter().any(|file| file.public.key_data() == identity.public_key().key_data())
        };
        let (configured, others): (Vec<_>, Vec<_>) = agent_keys.iter().partition(configured);
        let others = others.into_iter().filter(|_| !hop.identities_only);
        let mut plain_keys = Vec::from_iter(configured.into_iter().chain(others).map(from_agent));
        plain_keys.extend(files.into_iter().map(|file| CandidateKey {
            presented: file.public.clone().into(),
            source: KeySource::File(Box::new(file)),
        }));

        let beside_keys = hop.keys.iter().map(|key| {
            let mut name = key.clone().into_os_string();
            name.push("-cert.pub");
            name.into()
        });
        let certificates = hop.certificates.iter().cloned().chain(beside_keys);
        let certificates = certificates.filter_map(|file| load_openssh_certificate(file).ok());
        let certificates = Vec::from_iter(certificates.map(AgentIdentity::from));
        // The key of a `CertificateFile` may not be a configured key, so all agent keys are
        // searched.
        let signers =
            Vec::from_iter(agent_keys.iter().map(from_agent).chain(plain_keys.iter().cloned()));
        let certified = certificates.into_iter().filter_map(|presented| {
            let signer = signers.iter().find(|signer| same_key(&signer.presented, &presented))?;
            Some(CandidateKey { presented, source: signer.source.clone() })
        });

        // The server allows few tries, so none is spent on the same key twice.
        let mut candidates = VecDeque::<CandidateKey>::new();
        for candidate in certified.chain(plain_keys) {
            if !candidates
                .iter()
                .any(|earlier| same_identity(&earlier.presented, &candidate.presented))
            {
                candidates.push_back(candidate);
            }
        }
        Self { candidates, agent, key_errors }
    }
}

impl CandidateKey {
    /// Returns the key's name for use in messages.
    pub fn name(&self) -> String {
        let key = match &self.source {
            KeySource::File(file) => file.path.display().to_string(),
            KeySource::Agent(identity) => {
                format!("the agent's key {}", identity.public_key().fingerprint(HashAlg::Sha256))
            }
        };
        match self.presented {
            AgentIdentity::PublicKey { .. } => key,
            AgentIdentity::Certificate { .. } => format!("the certificate for {key}"),
        }
    }
}

/// Signs for an offer. russh calls it only once the server has said that it wants the key.
pub struct KeySigner<'a> {
    pub candidate: &'a CandidateKey,
    pub agent: Option<&'a mut Agent>,
}

impl Signer for KeySigner<'_> {
    type Error = Error;

    async fn auth_sign(
        &mut self,
        _: &AgentIdentity,
        hash: Option<HashAlg>,
        data: Vec<u8>,
    ) -> Result<Vec<u8>, Error> {
        let declined = || Error::permanent(format!("{} would not sign", self.candidate.name()));
        match self.candidate.source.clone() {
            KeySource::File(file) => run_blocking(move || file.sign(hash, data)).await,
            KeySource::Agent(identity) => {
                let agent = self.agent.as_mut().ok_or_else(declined)?;
                agent.sign_request(&identity, hash, data).await.map_err(|_| declined())
            }
        }
    }
}

impl From<SendError> for Error {
    fn from(_: SendError) -> Self {
        Self::connection_closed()
    }
}

async fn list_agent_keys(
    socket: Option<&Path>,
    session: Option<&AgentSessionBinding>,
) -> Option<(Agent, Vec<AgentIdentity>)> {
    let mut agent = Agent::connect_uds(socket?).await.ok()?;
    if let Some(session) = session {
        // Binding unlocks keys that were added with `ssh-add -h`. Only OpenSSH's agent supports it.
        let _ = agent.bind_session(session, false).await;
    }
    let identities = agent.request_identities().await.ok()?;
    Some((agent, identities))
}

async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    spawn_blocking(work).await.map_err(|_| Error::permanent("a key file is damaged"))?
}

fn same_key(a: &AgentIdentity, b: &AgentIdentity) -> bool {
    a.public_key().key_data() == b.public_key().key_data()
}

fn same_identity(a: &AgentIdentity, b: &AgentIdentity) -> bool {
    use AgentIdentity::{Certificate, PublicKey};
    match (a, b) {
        (PublicKey { .. }, PublicKey { .. }) => same_key(a, b),
        (Certificate { certificate: a, .. }, Certificate { certificate: b, .. }) => a == b,
        _ => false,
    }
}
