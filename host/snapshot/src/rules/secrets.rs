//! Finds private keys and credentials in a file as it is read.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read},
};

use memchr::memmem;

use super::private_keys;

/// Raise this when the checks change, so that files which passed the old ones are read again.
const VERSION: u8 = 1;
/// A shorter credential would also match ordinary text.
const MIN_CREDENTIAL_BYTES: usize = 8;
const CHUNK_BYTES: usize = 256 << 10;
/// Each chunk is searched along with this much of the one before, for a secret that spans both.
const OVERLAP_BYTES: usize = 8 << 10;
/// A value that is assigned to a credential's variable counts as real from this length.
const MIN_TOKEN_BYTES: usize = 32;

const PRIVATE_KEY: &str = "a private key";

/// The secrets that must not be sent.
pub struct Secrets<'a> {
    /// Each value comes with its description.
    credentials: Vec<(&'a str, &'a str)>,
    variables: Vec<&'a str>,
}

impl<'a> Secrets<'a> {
    pub(super) fn new(
        credentials: &'a BTreeMap<String, String>,
        variables: &'a BTreeSet<String>,
    ) -> Self {
        let credentials = credentials.iter().map(|(value, what)| (&**value, &**what));
        Self {
            credentials: credentials
                .filter(|(value, _)| value.len() >= MIN_CREDENTIAL_BYTES)
                .collect(),
            variables: variables.iter().map(String::as_str).collect(),
        }
    }

    /// Returns a hash that identifies what is searched for. A file that was found clean need not be
    /// read again while both the file and this hash are unchanged.
    pub fn fingerprint(&self) -> [u8; 32] {
        let mut hasher = blake3::Hasher::new_derive_key("schedhost secret scan");
        hasher.update(&[VERSION]);
        for (value, _) in &self.credentials {
            hasher.update(b"\0value ").update(value.as_bytes());
        }
        for name in &self.variables {
            hasher.update(b"\0variable ").update(name.as_bytes());
        }
        hasher.finalize().into()
    }

    pub fn scan<R: Read>(&self, reader: R) -> Scan<'_, R> {
        Scan { secrets: self, reader, window: Vec::new(), is_start: true, found: None }
    }

    /// Describes the first secret in a piece of a file.
    fn find(&self, bytes: &[u8], is_start: bool) -> Option<String> {
        let has = |text: &str| memmem::find(bytes, text.as_bytes()).is_some();
        if let Some((_, what)) = self.credentials.iter().find(|(value, _)| has(value)) {
            return Some((*what).to_owned());
        }
        if private_keys::has_armoured_key(bytes) {
            return Some(PRIVATE_KEY.to_owned());
        }
        if !is_start {
            return None;
        }
        if private_keys::starts_key_file(bytes) {
            return Some(PRIVATE_KEY.to_owned());
        }
        if let Some(name) = self.variables.iter().find(|name| assigns_token(bytes, name)) {
            return Some(format!("a value for {name}"));
        }
        // PowerShell writes `.env` files in UTF-16.
        let (encoding, _) = encoding_rs::Encoding::for_bom(bytes)?;
        let is_utf16 = encoding != encoding_rs::UTF_8;
        is_utf16.then(|| self.find(encoding.decode(bytes).0.as_bytes(), true))?
    }
}

/// A reader that searches the bytes that are read through it for secrets.
pub struct Scan<'a, R> {
    secrets: &'a Secrets<'a>,
    reader: R,
    window: Vec<u8>,
    is_start: bool,
    found: Option<String>,
}

impl<R> Scan<'_, R> {
    /// Describes the secret that was found, such as "a private key".
    pub fn finish(mut self) -> Option<String> {
        self.search();
        self.found
    }

    fn search(&mut self) {
        if self.found.is_none() {
            self.found = self.secrets.find(&self.window, self.is_start);
        }
        self.is_start = false;
        self.window.drain(..self.window.len().saturating_sub(OVERLAP_BYTES));
    }
}

impl<R: Read> Read for Scan<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.window.extend_from_slice(&buffer[..count]);
        if self.window.len() >= CHUNK_BYTES {
            self.search();
        }
        Ok(count)
    }
}

/// Finds `NAME=TOKEN` in a `.env` file that this terminal has not loaded. A placeholder such as
/// `your_key_here` or `xxxx` is not a token.
fn assigns_token(bytes: &[u8], name: &str) -> bool {
    memmem::find_iter(bytes, name).any(|start| {
        let rest = &bytes[start + name.len()..];
        let gap = rest.iter().take_while(|byte| b" \t=:\"']".contains(byte)).count();
        let length = rest[gap..].iter().take_while(|byte| byte.is_ascii_alphanumeric()).count();
        let token = &rest[gap..gap + length];
        gap > 0
            && length >= MIN_TOKEN_BYTES
            && token.iter().any(u8::is_ascii_digit)
            && token.iter().any(u8::is_ascii_alphabetic)
    })
}
