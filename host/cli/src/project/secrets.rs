//! Keeps keys, credentials and passwords out of the snapshot that is sent to machines.

use std::{fs, path::Path};

use anyhow::{Result, bail};
use schedhost_fleet::Access;
use schedhost_provision::{CredentialExposure, builtin_credentials};
use schedhost_runtime::current_environment;
use schedhost_snapshot::{IgnoreRules, Listing};

use super::Project;

/// A shorter password may well be a word that ordinary source files contain.
const MIN_PASSWORD_BYTES: usize = 12;

impl Project {
    /// Keeps a cloud's credential out of snapshots. The credential is known only once the cloud's
    /// adapter is open.
    pub fn protect_credential(&self, cloud: &str, exposure: CredentialExposure) {
        self.credentials.borrow_mut().insert(cloud.to_owned(), exposure);
    }

    /// Fails if a data set holds a secret, because no file can be left out of a data set.
    pub fn refuse_secrets_in_data(
        &self,
        link: &Path,
        source: &Path,
        listing: &Listing,
    ) -> Result<()> {
        if let Some(file) = self.rules().find_secret_in_data(&self.folder, link, source, listing)? {
            bail!(
                "the data set {} would send {:?} ({}); move that file out of it, or to send it, {}",
                source.display(),
                file.path,
                file.rule,
                file.remedy()
            );
        }
        Ok(())
    }

    /// Adds every known secret to `rules`. The built-in clouds' credentials count even if this
    /// project never rents, because a job on a shared machine would expose them just as well.
    pub(super) fn add_secrets(&self, rules: &mut IgnoreRules) {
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
        for (name, machine) in &self.machines {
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
