//! Finds a credential where its vendor's tools keep it.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use itertools::Itertools;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use schedhost_core::{
    Fault,
    access::{Credential, Scheme, Source},
};

use crate::{Variables, google::Identity, secrets::Secrets, variable};

const MAX_FILE_BYTES: u64 = 64 << 10;

pub enum Key {
    /// Headers that are the same for every request.
    Fixed(HeaderMap),
    Google(Identity),
}

/// Looks in the sources of one credential.
pub struct Finder<'a> {
    pub credential: &'a Credential,
    pub environment: &'a Variables,
    /// What relative paths start from.
    pub folder: &'a Path,
}

impl Finder<'_> {
    /// Read afresh each time, so that a mended or rotated key counts at once.
    pub fn key(&self, secrets: &Secrets) -> Result<Key, Fault> {
        let (text, place) = self.find()?;
        let unusable = |why| Fault::Denied(format!("the credential in {place} {why}"));
        secrets.add(&text);
        let (name, value) = match &self.credential.scheme {
            Scheme::GoogleOauth(scope) => {
                return Identity::parse(&text, scope, secrets).map(Key::Google).map_err(unusable);
            }
            _ if !text.chars().all(|c| c.is_ascii_graphic() || c == ' ') => {
                return Err(unusable("is not one line of ASCII; put the key there alone".into()));
            }
            Scheme::Bearer => (AUTHORIZATION.as_str(), format!("Bearer {text}")),
            Scheme::Header(name) => (name.as_str(), text),
            Scheme::Basic => {
                let (user, password) = text.split_once(':').unwrap_or((&text, ""));
                let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
                secrets.add(password);
                secrets.add(&encoded);
                (AUTHORIZATION.as_str(), format!("Basic {encoded}"))
            }
        };
        let header =
            secret_header(name, &value).ok_or_else(|| unusable("fits no header".into()))?;
        Ok(Key::Fixed(HeaderMap::from_iter([header])))
    }

    /// Every file that is there, and not only the one that counts.
    pub fn files(&self) -> Vec<PathBuf> {
        let path = |source: &Source| match source {
            Source::File(path) => self.expand(path).filter(|path| path.is_file()),
            Source::Env(_) => None,
        };
        self.credential.sources.iter().filter_map(path).unique().collect()
    }

    /// The trimmed text, and where it was.
    fn find(&self) -> Result<(String, String), Fault> {
        let mut tried = Vec::new();
        for source in &self.credential.sources {
            let (text, place) = match source {
                Source::Env(name) => (self.environment.get(name).cloned(), source.to_string()),
                Source::File(pattern) => match self.expand(pattern) {
                    Some(path) => {
                        let place = format!("the file {}", path.display());
                        let text = read(&path).map_err(|error| {
                            Fault::Denied(format!("cannot read the credential in {place}: {error}"))
                        })?;
                        // Going on to the next could bill an account that the user did not mean.
                        if text.is_none() && is_one_variable(pattern) {
                            let why = format!("{pattern} names {place}, which does not exist");
                            return Err(Fault::Denied(format!("{why}; mend or unset it")));
                        }
                        (text, place)
                    }
                    None => (None, source.to_string()),
                },
            };
            match text.as_deref().map(str::trim) {
                None | Some("") => tried.push(place),
                Some(text) => return Ok((text.to_owned(), place)),
            }
        }
        let remedy = match self.credential.scheme {
            Scheme::GoogleOauth(_) => {
                "run `gcloud auth application-default login`, or put a service account's key file \
                 in one of those places"
            }
            _ => "put the provider's API key in one of those places",
        };
        let tried = tried.iter().unique().join(" or ");
        Err(Fault::Denied(format!("found no credential in {tried}; {remedy}")))
    }

    /// None if it begins with a variable that is not set.
    fn expand(&self, pattern: &str) -> Option<PathBuf> {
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

/// None if there is no such file. A byte-order mark tells the encoding.
pub fn read(path: &Path) -> io::Result<Option<String>> {
    match path.metadata() {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            return Ok(None);
        }
        Ok(metadata) if !metadata.is_file() => return Err(io::Error::other("it is no plain file")),
        _ => {}
    }
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is larger than {} KiB", MAX_FILE_BYTES >> 10)));
    }
    Ok(Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned()))
}

pub fn secret_header(name: &str, value: &str) -> Option<(HeaderName, HeaderValue)> {
    let mut value = HeaderValue::try_from(value).ok()?;
    value.set_sensitive(true);
    Some((name.try_into().ok()?, value))
}
