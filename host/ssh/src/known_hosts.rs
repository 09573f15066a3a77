//! Verifies a server's host key against the known_hosts files, and records new keys.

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
    hop::{Hop, UnknownHostPolicy},
    rented::write_error,
};

/// What the known_hosts files say about one hop.
pub struct KnownHosts {
    hop: Hop,
    /// The hop's name in the known_hosts files.
    name: String,
    /// The same name without the port.
    host: String,
    lines: Vec<KnownHostLine>,
    /// The key to [`pin`](Self::pin).
    key_to_pin: OnceLock<PublicKey>,
}

struct KnownHostLine {
    entry: Entry,
    file: PathBuf,
    number: usize,
    /// Whether the line matches the name with its port. As in `ssh`, a line that matches only the
    /// host can accept a key, but cannot rule one out.
    matches_port: bool,
}

impl KnownHosts {
    /// Reads the hop's known_hosts files. Missing files and invalid lines are skipped.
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
                let matches_port = matches(entry.host_patterns(), &name);
                if matches_port || matches(entry.host_patterns(), &host) {
                    lines.push(KnownHostLine { entry, file: file.clone(), number, matches_port });
                }
            }
        }
        Self { hop, name, host, lines, key_to_pin: OnceLock::new() }
    }

    /// Returns the host key algorithms, ordered so that a server with several keys presents a known
    /// one.
    pub fn preferences(&self) -> Preferred {
        let rank = |algorithm: &Algorithm| {
            let known = self.lines_with_marker(None).filter(|line| {
                match line.entry.public_key().algorithm() {
                    Algorithm::Rsa { .. } => algorithm.clone().is_rsa(),
                    other => other == *algorithm,
                }
            });
            std::cmp::Reverse(known.map(|line| line.matches_port).max())
        };
        let mut key = Preferred::DEFAULT.key.into_owned();
        key.sort_by_key(rank);
        let certified = self.lines_with_marker(Some(Marker::CertAuthority)).next().is_some();
        let host_key_certificates = Cow::Owned(if certified { key.clone() } else { Vec::new() });
        Preferred { key: key.into(), host_key_certificates, ..Preferred::DEFAULT }
    }

    /// Verifies the key or certificate that the server presented, and records a new key if it is
    /// trusted.
    pub fn check(
        &self,
        presented: &PublicKeyOrCertificate,
        answers: &Answers,
    ) -> Result<(), Error> {
        let key = presented.public_key();
        let certificate = presented.certificate();
        let name = &self.name;
        let fingerprint = key.fingerprint(HashAlg::Sha256).to_string();

        let mut involved =
            certificate.map(Certificate::signature_key).into_iter().chain([key.key_data()]);
        if let Some(line) = involved.find_map(|key| self.find(Some(Marker::Revoked), key)) {
            return Err(Error::permanent(format!(
                "the host key {fingerprint} is revoked in {} line {}; give the machine a new one",
                line.file.display(),
                line.number
            )));
        }
        if certificate.is_some_and(|certificate| self.trusts_certificate(certificate)) {
            return Ok(());
        }
        let listed = self.lines_with_marker(None).find(|line| line.matches_port);
        let mut candidates =
            self.lines_with_marker(None).filter(|line| line.matches_port || listed.is_none());
        if candidates.any(|line| line.entry.public_key().key_data() == key.key_data()) {
            return Ok(());
        }
        if listed.is_some() && self.hop.is_rented() {
            return Err(Error::permanent(format!(
                "the host key has changed to {fingerprint}, which is not this rental's; \
                 another machine may have its address"
            )));
        }
        if let Some(KnownHostLine { file, number, .. }) = listed {
            let file = file.display();
            return Err(Error::permanent(format!(
                "the host key has changed to {fingerprint}, which is not the one in {file} line \
                 {number}; if the machine was reinstalled, run `ssh-keygen -f '{file}' -R '{name}'`"
            )));
        }

        let unknown = format!("the host key {fingerprint} is not known");
        let question = Question::TrustHost { host: name.clone(), fingerprint };
        match self.hop.unknown_hosts {
            UnknownHostPolicy::Refuse => Err(Error::permanent(format!(
                "{unknown} and StrictHostKeyChecking is on; add the key of {name} to known_hosts"
            ))),
            UnknownHostPolicy::Pin => {
                self.key_to_pin.get_or_init(|| key.clone());
                Ok(())
            }
            UnknownHostPolicy::Ask if answers.get(&question).is_none() => {
                Err(Error::with_question(question, unknown))
            }
            UnknownHostPolicy::Ask | UnknownHostPolicy::Accept => {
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

    /// Records the key of a rented machine that has accepted a login for the first time.
    pub fn pin(&self) -> Result<(), Error> {
        let unpinned = self.key_to_pin.get().zip(self.hop.known_hosts.first());
        unpinned.map_or(Ok(()), |(key, file)| self.record(key, file).map_err(write_error(file)))
    }

    fn lines_with_marker(&self, marker: Option<Marker>) -> impl Iterator<Item = &KnownHostLine> {
        self.lines.iter().filter(move |line| line.entry.marker() == marker.as_ref())
    }

    fn find(&self, marker: Option<Marker>, key: &KeyData) -> Option<&KnownHostLine> {
        self.lines_with_marker(marker).find(|line| line.entry.public_key().key_data() == key)
    }

    fn trusts_certificate(&self, certificate: &Certificate) -> bool {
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
        let separator = if unfinished { "\n" } else { "" };
        // The line is written in one call, so that concurrent writers do not interleave.
        let line = format!("{separator}{name} {} {}\n", key.algorithm(), key.public_key_base64());
        File::options().create(true).append(true).open(file)?.write_all(line.as_bytes())
    }
}

fn matches(patterns: &HostPatterns, name: &str) -> bool {
    match patterns {
        HostPatterns::HashedName { salt, hash: expected } => hash(salt, name) == Some(*expected),
        HostPatterns::Patterns(patterns) => {
            let is_match = |pattern: &str| WildMatch::new(&pattern.to_lowercase()).matches(name);
            patterns.iter().any(|pattern| is_match(pattern))
                && !patterns.iter().filter_map(|pattern| pattern.strip_prefix('!')).any(is_match)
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
        let key = PublicKey::from_openssh(KEY).unwrap();
        let file = home.path().join("known");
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
            let known_hosts = vec![file.clone()];
            let global_known_hosts = Vec::new();
            fs::write(&file, input).unwrap();
            let known = KnownHosts::load(Hop {
                known_hosts,
                global_known_hosts,
                unknown_hosts: UnknownHostPolicy::Refuse,
                ..hop
            });
            known.preferences();
            let is_trusted = known.check(&key.clone().into(), &Answers::default()).is_ok();
            assert!(!is_trusted || text.contains(&key.public_key_base64()));
            is_trusted
        });
    }
}
