//! The keys that a hop may be offered, in `ssh`'s order, and who signs for each.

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

/// An agent that says nothing, such as one forwarded over a dead link, must not block key files.
const AGENT_TIMEOUT: Duration = Duration::from_secs(5);

type Agent = AgentClient<UnixStream>;

/// The keys not yet offered.
pub struct Keyring {
    pub offers: VecDeque<Offer>,
    pub agent: Option<Agent>,
    /// Why a key could not be used. Some of these are questions.
    pub obstacles: Vec<Error>,
}

/// A public key or a certificate to show the server.
#[derive(Clone)]
pub struct Offer {
    pub shown: AgentIdentity,
    holder: Holder,
}

#[derive(Clone)]
enum Holder {
    Agent(Box<AgentIdentity>),
    File(Box<KeyFile>),
}

impl Keyring {
    /// Configured keys that the agent holds, then the agent's other keys, then the other files.
    pub async fn gather(
        hop: &Hop,
        answers: &Answers,
        session: Option<&AgentSessionBinding>,
    ) -> Self {
        let listing = timeout(AGENT_TIMEOUT, list(hop.agent.as_deref(), session)).await;
        let (agent, held) = listing.ok().flatten().unzip();
        let held = held.unwrap_or_default();

        let (mut files, mut obstacles) = (Vec::new(), Vec::new());
        for path in &hop.keys {
            let (path, answers) = (path.clone(), answers.clone());
            match blocking(move || KeyFile::load(&path, &answers)).await {
                Ok(file) => files.extend(file),
                Err(obstacle) => obstacles.push(obstacle),
            }
        }

        let from_agent = |identity: &AgentIdentity| Offer {
            shown: identity.clone(),
            holder: Holder::Agent(Box::new(identity.clone())),
        };
        let configured = |identity: &&AgentIdentity| {
            files.iter().any(|file| file.public.key_data() == identity.public_key().key_data())
        };
        let (configured, others): (Vec<_>, Vec<_>) = held.iter().partition(configured);
        let others = others.into_iter().filter(|_| !hop.identities_only);
        let mut plain = Vec::from_iter(configured.into_iter().chain(others).map(from_agent));
        plain.extend(files.into_iter().map(|file| Offer {
            shown: file.public.clone().into(),
            holder: Holder::File(Box::new(file)),
        }));

        let beside_keys = hop.keys.iter().map(|key| {
            let mut name = key.clone().into_os_string();
            name.push("-cert.pub");
            name.into()
        });
        let certificates = hop.certificates.iter().cloned().chain(beside_keys);
        let certificates = certificates.filter_map(|file| load_openssh_certificate(file).ok());
        let certificates = Vec::from_iter(certificates.map(AgentIdentity::from));
        // A key that only a `CertificateFile` names is not configured, so look at all of them.
        let signers = Vec::from_iter(held.iter().map(from_agent).chain(plain.iter().cloned()));
        let certified = certificates.into_iter().filter_map(|shown| {
            let signer = signers.iter().find(|signer| same_key(&signer.shown, &shown))?;
            Some(Offer { shown, holder: signer.holder.clone() })
        });

        // The server allows few tries, so none is spent on the same key twice.
        let mut offers = VecDeque::<Offer>::new();
        for offer in certified.chain(plain) {
            if !offers.iter().any(|earlier| same(&earlier.shown, &offer.shown)) {
                offers.push_back(offer);
            }
        }
        Self { offers, agent, obstacles }
    }
}

impl Offer {
    /// What to call it in a message.
    pub fn name(&self) -> String {
        let key = match &self.holder {
            Holder::File(file) => file.path.display().to_string(),
            Holder::Agent(identity) => {
                format!("the agent's key {}", identity.public_key().fingerprint(HashAlg::Sha256))
            }
        };
        match self.shown {
            AgentIdentity::PublicKey { .. } => key,
            AgentIdentity::Certificate { .. } => format!("the certificate for {key}"),
        }
    }
}

/// Signs for an offer. russh calls it only once the server has said that it wants the key.
pub struct Prover<'a> {
    pub offer: &'a Offer,
    pub agent: Option<&'a mut Agent>,
}

impl Signer for Prover<'_> {
    type Error = Error;

    async fn auth_sign(
        &mut self,
        _: &AgentIdentity,
        hash: Option<HashAlg>,
        data: Vec<u8>,
    ) -> Result<Vec<u8>, Error> {
        let declined = || Error::permanent(format!("{} would not sign", self.offer.name()));
        match self.offer.holder.clone() {
            Holder::File(file) => blocking(move || file.sign(hash, data)).await,
            Holder::Agent(identity) => {
                let agent = self.agent.as_mut().ok_or_else(declined)?;
                agent.sign_request(&identity, hash, data).await.map_err(|_| declined())
            }
        }
    }
}

impl From<SendError> for Error {
    fn from(_: SendError) -> Self {
        Self::hung_up()
    }
}

async fn list(
    socket: Option<&Path>,
    session: Option<&AgentSessionBinding>,
) -> Option<(Agent, Vec<AgentIdentity>)> {
    let mut agent = Agent::connect_uds(socket?).await.ok()?;
    if let Some(session) = session {
        // Unlocks keys added with `ssh-add -h`. Agents other than OpenSSH's decline it.
        let _ = agent.bind_session(session, false).await;
    }
    let identities = agent.request_identities().await.ok()?;
    Some((agent, identities))
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    spawn_blocking(work).await.map_err(|_| Error::permanent("a key file is damaged"))?
}

fn same_key(a: &AgentIdentity, b: &AgentIdentity) -> bool {
    a.public_key().key_data() == b.public_key().key_data()
}

fn same(a: &AgentIdentity, b: &AgentIdentity) -> bool {
    use AgentIdentity::{Certificate, PublicKey};
    match (a, b) {
        (PublicKey { .. }, PublicKey { .. }) => same_key(a, b),
        (Certificate { certificate: a, .. }, Certificate { certificate: b, .. }) => a == b,
        _ => false,
    }
}
