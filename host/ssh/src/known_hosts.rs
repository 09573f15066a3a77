//! Deciding whether a server is the one it claims to be.

use std::{
    borrow::Cow,
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::OnceLock,
    time::UNIX_EPOCH,
};

use hmac::{Hmac, KeyInit, Mac};
use russh::{
    Preferred,
    keys::{
        Algorithm, Certificate, HashAlg, PublicKey, PublicKeyBase64, PublicKeyOrCertificate,
        ssh_key::{
            known_hosts::{Entry, HostPatterns, Marker},
            public::KeyData,
        },
    },
};
use sha1::Sha1;
use wildmatch::WildMatch;

use crate::{
    Answers, Error, Question,
    hop::{Hop, NewHosts},
    rented::unwritable,
};

/// What the known_hosts files say about one hop.
pub struct KnownHosts {
    hop: Hop,
    /// The name that the hop is filed under.
    name: String,
    /// The same without its port.
    host: String,
    lines: Vec<Line>,
    /// The key to [`pin`](Self::pin).
    met: OnceLock<PublicKey>,
}

struct Line {
    entry: Entry,
    file: PathBuf,
    number: usize,
    /// As in `ssh`, a line for the host without its port can vouch for a key but not rule one out.
    names_port: bool,
}

impl KnownHosts {
    /// Reads the hop's files. A missing file and a line that makes no sense are passed over.
    pub fn load(hop: Hop) -> Self {
        let name = hop.host_key_alias.clone().unwrap_or_else(|| hop.address()).to_lowercase();
        let host = hop.host_key_alias.as_ref().unwrap_or(&hop.host).to_lowercase();
        let mut lines = Vec::new();
        for file in hop.known_hosts.iter().chain(&hop.global_known_hosts) {
            let bytes = fs::read(file).unwrap_or_default();
            for (number, text) in (1..).zip(String::from_utf8_lossy(&bytes).lines()) {
                let entry = text.parse::<Entry>().ok();
                let Some(entry) = entry.filter(|_| !text.trim_start().starts_with('#')) else {
                    continue;
                };
                let names_port = matches(entry.host_patterns(), &name);
                if names_port || matches(entry.host_patterns(), &host) {
                    lines.push(Line { entry, file: file.clone(), number, names_port });
                }
            }
        }
        Self { hop, name, host, lines, met: OnceLock::new() }
    }

    /// Host-key algorithms, so ordered that a server with several keys shows one that is known.
    pub fn preferences(&self) -> Preferred {
        let rank = |algorithm: &Algorithm| {
            let known =
                self.marked(None).filter(|line| match line.entry.public_key().algorithm() {
                    Algorithm::Rsa { .. } => algorithm.clone().is_rsa(),
                    other => other == *algorithm,
                });
            std::cmp::Reverse(known.map(|line| line.names_port).max())
        };
        let mut key = Preferred::DEFAULT.key.into_owned();
        key.sort_by_key(rank);
        let certified = self.marked(Some(Marker::CertAuthority)).next().is_some();
        let host_key_certificates = Cow::Owned(if certified { key.clone() } else { Vec::new() });
        Preferred { key: key.into(), host_key_certificates, ..Preferred::DEFAULT }
    }

    /// Accepts what the server showed, recording it if it is new, or says why not.
    pub fn check(&self, shown: &PublicKeyOrCertificate, answers: &Answers) -> Result<(), Error> {
        let (key, certificate) = (shown.public_key(), shown.certificate());
        let (name, fingerprint) = (&self.name, key.fingerprint(HashAlg::Sha256).to_string());

        let mut involved =
            certificate.map(Certificate::signature_key).into_iter().chain([key.key_data()]);
        if let Some(line) = involved.find_map(|key| self.find(Some(Marker::Revoked), key)) {
            return Err(Error::permanent(format!(
                "the host key {fingerprint} is revoked in {} line {}; give the machine a new one",
                line.file.display(),
                line.number
            )));
        }
        if certificate.is_some_and(|certificate| self.vouches_for(certificate)) {
            return Ok(());
        }
        let listed = self.marked(None).find(|line| line.names_port);
        let mut candidates = self.marked(None).filter(|line| line.names_port || listed.is_none());
        if candidates.any(|line| line.entry.public_key().key_data() == key.key_data()) {
            return Ok(());
        }
        if listed.is_some() && self.hop.is_rented() {
            return Err(Error::permanent(format!(
                "the host key has changed to {fingerprint}, which is not this rental's; \
                 another machine may have its address"
            )));
        }
        if let Some(Line { file, number, .. }) = listed {
            let file = file.display();
            return Err(Error::permanent(format!(
                "the host key has changed to {fingerprint}, which is not the one in {file} line \
                 {number}; if the machine was reinstalled, run `ssh-keygen -f '{file}' -R '{name}'`"
            )));
        }

        let unknown = format!("the host key {fingerprint} is not known");
        let question = Question::TrustHost { host: name.clone(), fingerprint };
        match self.hop.new_hosts {
            NewHosts::Refuse => Err(Error::permanent(format!(
                "{unknown} and StrictHostKeyChecking is on; add the key of {name} to known_hosts"
            ))),
            NewHosts::Pin => {
                self.met.get_or_init(|| key.clone());
                Ok(())
            }
            NewHosts::Ask if answers.get(&question).is_none() => {
                Err(Error::asking(question, unknown))
            }
            NewHosts::Ask | NewHosts::Accept => {
                if let Some(file) = self.hop.known_hosts.first()
                    && let Err(cause) = self.record(&key, file)
                {
                    tracing::warn!(
                        "cannot record the key of {name} in {}: {cause}",
                        file.display()
                    );
                }
                Ok(())
            }
        }
    }

    /// Records the key of a rented machine that has let us in for the first time.
    pub fn pin(&self) -> Result<(), Error> {
        let first_meeting = self.met.get().zip(self.hop.known_hosts.first());
        first_meeting.map_or(Ok(()), |(key, file)| self.record(key, file).map_err(unwritable(file)))
    }

    fn marked(&self, marker: Option<Marker>) -> impl Iterator<Item = &Line> {
        self.lines.iter().filter(move |line| line.entry.marker() == marker.as_ref())
    }

    fn find(&self, marker: Option<Marker>, key: &KeyData) -> Option<&Line> {
        self.marked(marker).find(|line| line.entry.public_key().key_data() == key)
    }

    fn vouches_for(&self, certificate: &Certificate) -> bool {
        let authority = certificate.signature_key();
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let principals = certificate.valid_principals();
        self.find(Some(Marker::CertAuthority), authority).is_some()
            && certificate.validate_at(now, [&authority.fingerprint(HashAlg::Sha256)]).is_ok()
            && certificate.cert_type().is_host()
            && certificate.critical_options().is_empty()
            && (principals.is_empty()
                || principals.iter().any(|name| WildMatch::new(name).matches(&self.host)))
    }

    fn record(&self, key: &PublicKey, file: &Path) -> io::Result<()> {
        let mut name = self.name.clone();
        if self.hop.hash_known_hosts {
            let salt = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(20));
            let hash = hash(&salt, &name).ok_or(io::ErrorKind::InvalidInput)?;
            name = HostPatterns::HashedName { salt, hash }.to_string();
        }
        if let Some(folder) = file.parent() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        let unfinished =
            fs::read(file).is_ok_and(|old| old.last().is_some_and(|&end| end != b'\n'));
        let gap = if unfinished { "\n" } else { "" };
        // One write, so that lines recorded at the same moment stay whole.
        let line = format!("{gap}{name} {} {}\n", key.algorithm(), key.public_key_base64());
        File::options().create(true).append(true).open(file)?.write_all(line.as_bytes())
    }
}

fn matches(patterns: &HostPatterns, name: &str) -> bool {
    match patterns {
        HostPatterns::HashedName { salt, hash: expected } => hash(salt, name) == Some(*expected),
        HostPatterns::Patterns(patterns) => {
            let fits = |pattern: &str| WildMatch::new(&pattern.to_lowercase()).matches(name);
            patterns.iter().any(|pattern| fits(pattern))
                && !patterns.iter().filter_map(|pattern| pattern.strip_prefix('!')).any(fits)
        }
    }
}

fn hash(salt: &[u8], name: &str) -> Option<[u8; 20]> {
    Some(Hmac::<Sha1>::new_from_slice(salt).ok()?.chain_update(name).finalize().into_bytes().into())
}

#[cfg(test)]
mod tests {
    use schedhost_test_support::fuzz;

    use super::*;
    use crate::{Environment, destination::Destination};

    const KEY: &str =
        "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4f";

    #[test]
    fn fuzz_known_hosts_and_destinations() {
        let home = tempfile::tempdir().unwrap();
        let env = Environment { home: home.path().into(), ..Environment::current() };
        let (key, file) = (PublicKey::from_openssh(KEY).unwrap(), home.path().join("known"));
        let other = KEY.replace("HR4f", "HR4e");
        let sample = format!(
            "me@lab:2222\n# note\n[l?b]:*,!x* {KEY} c\n@revoked * {other}\n@cert-authority *.org {other}\n\
             |1|AAAAAAAAAAAAAAAAAAAAAAAAAAA=|AAAAAAAAAAAAAAAAAAAAAAAAAAA= {other}\n"
        );
        fuzz::run(1000, &[sample], |input| {
            let text = String::from_utf8_lossy(input);
            let Some(Ok(destination)) = text.lines().next().map(str::parse::<Destination>) else {
                return false;
            };
            assert!(!destination.host.starts_with('-'));
            let hop = Hop::new(&destination, Err(io::ErrorKind::NotFound.into()), &env).unwrap();
            let (known_hosts, global_known_hosts) = (vec![file.clone()], Vec::new());
            fs::write(&file, input).unwrap();
            let known = KnownHosts::load(Hop {
                known_hosts,
                global_known_hosts,
                new_hosts: NewHosts::Refuse,
                ..hop
            });
            known.preferences();
            let is_trusted = known.check(&key.clone().into(), &Answers::default()).is_ok();
            assert!(!is_trusted || text.contains(&key.public_key_base64()));
            is_trusted
        });
    }
}
