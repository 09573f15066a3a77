//! Keeps keys, credentials and passwords out of the snapshot that is sent to machines.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use indexmap::IndexMap;
use schedhost_fleet::{Access, MachineSpec};
use schedhost_provision::{CredentialExposure, builtin_credentials};
use schedhost_runtime::current_environment;
use schedhost_snapshot::IgnoreRules;

/// A shorter password may well be a word that ordinary source files contain.
const MIN_PASSWORD_BYTES: usize = 12;

pub struct Secrets {
    /// The project's folder. Only a secret file below it could get into a snapshot.
    folder: PathBuf,
    /// The SSH passwords, by machine.
    passwords: BTreeMap<String, String>,
    /// The credentials of the clouds whose adapters are open, by cloud.
    credentials: RefCell<BTreeMap<String, CredentialExposure>>,
}

impl Secrets {
    pub fn new(folder: PathBuf, passwords: BTreeMap<String, String>) -> Self {
        Self { folder, passwords, credentials: RefCell::default() }
    }

    pub fn passwords(&self) -> &BTreeMap<String, String> {
        &self.passwords
    }

    pub fn record_credential(&self, cloud: &str, exposure: CredentialExposure) {
        self.credentials.borrow_mut().insert(cloud.to_owned(), exposure);
    }

    /// Adds every known secret to `rules`. The built-in clouds' credentials count even if this
    /// project never rents, because a job on a shared machine would expose them just as well.
    pub fn add_to(&self, rules: &mut IgnoreRules, machines: &IndexMap<String, MachineSpec>) {
        let environment = current_environment();
        for (cloud, credential) in builtin_credentials() {
            self.add_credential(
                rules,
                cloud,
                &CredentialExposure::of(&credential, &environment, &self.folder),
            );
        }
        for (cloud, exposure) in self.credentials.borrow().iter() {
            self.add_credential(rules, cloud, exposure);
        }
        for (name, machine) in machines {
            // `key` may name a public key, which picks the private one from the agent.
            if let Access::Ssh(target) = &machine.access
                && let Some(key) = &target.key
                && key.extension().is_none_or(|extension| extension != "pub")
            {
                self.add_secret_file(rules, key, &format!("the private key of machine {name}"));
            }
        }
        for (name, password) in &self.passwords {
            if password.len() >= MIN_PASSWORD_BYTES {
                rules
                    .credentials
                    .insert(password.clone(), format!("the password of machine {name}"));
            }
        }
    }

    fn add_credential(&self, rules: &mut IgnoreRules, cloud: &str, exposure: &CredentialExposure) {
        let what = format!("the credential of cloud {cloud}");
        for file in &exposure.files {
            self.add_secret_file(rules, file, &what);
        }
        for value in &exposure.values {
            rules.credentials.insert(value.clone(), what.clone());
        }
        rules.credential_variables.extend(exposure.variables.iter().cloned());
    }

    fn add_secret_file(&self, rules: &mut IgnoreRules, file: &Path, what: &str) {
        if let Ok(file) = fs::canonicalize(file)
            && let Ok(inside) = file.strip_prefix(&self.folder)
        {
            rules.secret_files.insert(inside.to_owned(), what.to_owned());
        }
    }
}
