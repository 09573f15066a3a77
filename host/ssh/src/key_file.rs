//! Loads a private key file, which may be encrypted, and signs with it.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use russh::keys::{
    self, HashAlg, PrivateKey, PublicKey, decode_secret_key, load_public_key,
    signature::Signer,
    ssh_encoding::Encode,
    ssh_key::{Signature, private::KeypairData},
};

use crate::{Answers, Error, Question};

/// An `IdentityFile`. Its methods block, some for as long as a key takes to decrypt.
#[derive(Clone)]
pub struct KeyFile {
    pub path: PathBuf,
    /// The public key, which lets the server say whether it wants the key before the user is asked
    /// for a passphrase.
    pub public: PublicKey,
    text: String,
    passphrase: Option<String>,
}

impl KeyFile {
    /// Loads a key file, or returns `None` if it does not exist.
    pub fn load(path: &Path, answers: &Answers) -> Result<Option<Self>, Error> {
        let text = match fs::read_to_string(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => String::new(),
            read => read.map_err(|cause| unusable(path, cause.kind()))?,
        };
        // The file may hold only a public key, which selects one of an agent's keys.
        let public = (PrivateKey::from_openssh(&text).ok().map(|key| key.public_key().clone()))
            .or_else(|| decode_secret_key(&text, None).ok().map(|key| key.public_key().clone()))
            .or_else(|| PublicKey::from_openssh(text.trim()).ok())
            .or_else(|| load_public_key(path.with_added_extension("pub")).ok());
        let passphrase = answers.get(&question(path)).map(str::to_owned);
        let public = match public {
            Some(public) => public,
            None if !path.exists() => return Ok(None),
            None => unlock(path, &text, passphrase.as_deref())?.public_key().clone(),
        };
        Ok(Some(Self { path: path.to_owned(), public, text, passphrase }))
    }

    /// Returns `data` with its signature appended, as russh expects. Only RSA keys use `hash`.
    pub fn sign(&self, hash: Option<HashAlg>, mut data: Vec<u8>) -> Result<Vec<u8>, Error> {
        let key = unlock(&self.path, &self.text, self.passphrase.as_deref())?;
        let signature: Result<Signature, _> = match key.key_data() {
            KeypairData::Rsa(pair) => (pair, hash).try_sign(&data),
            pair => pair.try_sign(&data),
        };
        let signature = signature.map_err(|_| unusable(&self.path, "its kind needs ssh-agent"))?;
        signature.encode_prefixed(&mut data).map_err(|cause| unusable(&self.path, cause))?;
        Ok(data)
    }
}

fn unlock(path: &Path, text: &str, passphrase: Option<&str>) -> Result<PrivateKey, Error> {
    match decode_secret_key(text, None) {
        Ok(key) => return Ok(key),
        // russh decrypts the old PEM format only for RSA, so no passphrase would unlock an EC key.
        Err(keys::Error::KeyIsEncrypted) if !text.contains("BEGIN EC PRIVATE KEY") => {}
        Err(_) if text.contains("BEGIN ENCRYPTED PRIVATE KEY") => {}
        Err(_) => return Err(unusable(path, "not a private key in a supported format")),
    }
    let ask = |cause| Error::with_question(question(path), cause);
    match passphrase {
        None => Err(ask(format!("the key {} needs a passphrase", path.display()))),
        Some("") => Err(unusable(path, "no passphrase was given")),
        given => decode_secret_key(text, given)
            .map_err(|_| ask(format!("the passphrase for {} is wrong", path.display()))),
    }
}

fn question(path: &Path) -> Question {
    Question::Passphrase { key: path.to_owned() }
}

fn unusable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::permanent(format!("cannot use {} ({cause})", path.display()))
}
