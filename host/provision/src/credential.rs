//! Finds a credential where its vendor's tools keep it.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use itertools::Itertools;
use reqwest::header::{AUTHORIZATION, HeaderMap};
use schedhost_core::{
    Fault,
    access::{Credential, Scheme, Source},
};

use crate::{Variables, google::Identity, http_client::secret_header, secrets::Secrets, variable};

const MAX_FILE_BYTES: u64 = 64 << 10;

pub enum AuthKey {
    /// Headers that are the same for every request.
    Fixed {
        first: HeaderMap,
        /// The keys to try if the first is refused.
        fallbacks: Vec<HeaderMap>,
    },
    Google(Box<Identity>),
}

struct FoundCredential {
    /// The credential, with surrounding whitespace removed.
    text: String,
    /// A description of where the credential was found, for error messages.
    place: String,
    file: Option<PathBuf>,
}

/// Looks in the sources of one credential.
pub struct CredentialFinder<'a> {
    pub credential: &'a Credential,
    pub environment: &'a Variables,
    /// The folder at which relative paths start.
    pub folder: &'a Path,
}

impl CredentialFinder<'_> {
    /// Reads the key. Nothing is cached, so a corrected or rotated key takes effect immediately.
    pub fn key(&self, secrets: &Secrets) -> Result<AuthKey, Fault> {
        let FoundCredential { text, place, file } = self.find()?;
        let unusable = |why| Fault::Denied(format!("the credential in {place} {why}"));
        if let Scheme::GoogleOauth(scope) = &self.credential.scheme {
            secrets.add(&text);
            let identity = Identity::parse(&text, scope, secrets).map_err(unusable)?;
            return Ok(AuthKey::Google(Box::new(identity)));
        }
        let first = self.headers(&text, secrets).map_err(unusable)?;
        let fallbacks = file.map(|file| self.fallbacks(&file, secrets)).unwrap_or_default();
        Ok(AuthKey::Fixed { first, fallbacks })
    }

    /// Returns the keys of the other sources in the same folder as `file`, because a vendor's tool
    /// stores a session key next to the account's key. A key from anywhere else may belong to
    /// another account, which would be billed without consent and would not list the running
    /// machines.
    fn fallbacks(&self, file: &Path, secrets: &Secrets) -> Vec<HeaderMap> {
        let is_sibling = |other: &PathBuf| other != file && other.parent() == file.parent();
        let texts =
            self.files().into_iter().filter(is_sibling).filter_map(|path| read(&path).ok()?);
        let texts = texts.filter(|text| !text.trim().is_empty());
        texts.filter_map(|text| self.headers(text.trim(), secrets).ok()).collect()
    }

    /// Returns the header that carries a key. An error completes the sentence "the credential ...".
    fn headers(&self, text: &str, secrets: &Secrets) -> Result<HeaderMap, String> {
        secrets.add(text);
        if !text.chars().all(|c| c.is_ascii_graphic() || c == ' ') {
            return Err("is not one line of ASCII; put the key there alone".into());
        }
        let (name, value) = match &self.credential.scheme {
            Scheme::Bearer | Scheme::GoogleOauth(_) => {
                (AUTHORIZATION.as_str(), format!("Bearer {text}"))
            }
            Scheme::Header(name) => (name.as_str(), text.to_owned()),
            Scheme::Basic => {
                let (user, password) = text.split_once(':').unwrap_or((text, ""));
                let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
                secrets.add(password);
                secrets.add(&encoded);
                (AUTHORIZATION.as_str(), format!("Basic {encoded}"))
            }
        };
        let header = secret_header(name, &value).ok_or("is not a valid HTTP header value")?;
        Ok(HeaderMap::from_iter([header]))
    }

    /// Returns every source file that exists, not only the one that is used.
    pub fn files(&self) -> Vec<PathBuf> {
        let path = |source: &Source| match source {
            Source::File(path) => self.expand(path).filter(|path| path.is_file()),
            Source::Env(_) => None,
        };
        self.credential.sources.iter().filter_map(path).unique().collect()
    }

    fn find(&self) -> Result<FoundCredential, Fault> {
        let mut tried = Vec::new();
        for source in &self.credential.sources {
            let (text, place, file) = match source {
                Source::Env(name) => {
                    (self.environment.get(name).cloned(), source.to_string(), None)
                }
                Source::File(pattern) => match self.expand(pattern) {
                    Some(path) => {
                        let place = format!("the file {}", path.display());
                        let text = read(&path).map_err(|error| {
                            Fault::Denied(format!("cannot read the credential in {place}: {error}"))
                        })?;
                        // Trying the next source could bill an account that the user did not
                        // intend.
                        if text.is_none() && is_one_variable(pattern) {
                            let why = format!("{pattern} names {place}, which does not exist");
                            return Err(Fault::Denied(format!("{why}; correct or unset it")));
                        }
                        (text, place, Some(path))
                    }
                    None => (None, source.to_string(), None),
                },
            };
            match text.as_deref().map(str::trim) {
                None | Some("") => tried.push(place),
                Some(text) => return Ok(FoundCredential { text: text.to_owned(), place, file }),
            }
        }
        let remedy = match self.credential.scheme {
            Scheme::GoogleOauth(_) => {
                "run `gcloud auth application-default login`, or put a service account's key file \
                 in one of those places (a VM's own identity is not used)"
            }
            _ => "put the provider's API key in one of those places",
        };
        let tried = tried.iter().unique().join(" or ");
        Err(Fault::Denied(format!("found no credential in {tried}; {remedy}")))
    }

    /// Resolves a path that may begin with `~` or `$VARIABLE`. Returns `None` if that variable is
    /// not set.
    pub fn expand(&self, pattern: &str) -> Option<PathBuf> {
        let (first, rest) = pattern.split_once('/').unwrap_or((pattern, ""));
        let Some(name) = first.strip_prefix('$').or((first == "~").then_some("HOME")) else {
            return Some(self.folder.join(pattern));
        };
        let base = self.folder.join(variable(self.environment, name)?);
        Some(if rest.is_empty() { base } else { base.join(rest) })
    }
}

fn is_one_variable(pattern: &str) -> bool {
    pattern.starts_with('$') && !pattern.contains('/')
}

/// Reads a text file, or returns `None` if it does not exist. A byte-order mark selects the
/// encoding.
pub fn read(path: &Path) -> io::Result<Option<String>> {
    match path.metadata() {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            return Ok(None);
        }
        Ok(metadata) if !metadata.is_file() => {
            return Err(io::Error::other("it is not a regular file"));
        }
        _ => {}
    }
    let mut bytes = Vec::new();
    let length = File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if length as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is larger than {} KiB", MAX_FILE_BYTES >> 10)));
    }
    Ok(Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned()))
}
