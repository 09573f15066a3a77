//! Lists the files, variables and text that would leak a credential, so that no file which leaks
//! one is sent to a machine.

use std::path::{Path, PathBuf};

use schedhost_core::access::{Credential, Scheme, Source};
use serde_json::Value;

use crate::{Variables, credential::CredentialFinder};

/// The secret fields of Google's credential files. `client_secret` is not among them, because
/// gcloud's is public.
const GOOGLE_SECRETS: [&str; 2] = ["private_key", "refresh_token"];

/// The places where a credential is stored, and its secret text. This covers all of the
/// credential's sources, not only the first.
#[derive(Default)]
pub struct CredentialExposure {
    pub files: Vec<PathBuf>,
    pub variables: Vec<String>,
    pub values: Vec<String>,
}

impl CredentialExposure {
    /// Collects the files, variables and secrets of `credential`. Relative paths start at `folder`.
    pub fn of(credential: &Credential, environment: &Variables, folder: &Path) -> Self {
        let finder = CredentialFinder { credential, environment, folder };
        let mut exposure = Self { files: finder.files(), ..Self::default() };
        let mut texts = Vec::new();
        for source in &credential.sources {
            if let Source::Env(name) = source {
                exposure.variables.push(name.clone());
                texts.extend(environment.get(name).cloned());
            }
        }
        texts.extend(exposure.files.iter().filter_map(|file| crate::credential::read(file).ok()?));
        for text in texts {
            exposure.values.extend(secret_parts(text.trim(), &credential.scheme));
        }
        exposure
    }
}

fn secret_parts(text: &str, scheme: &Scheme) -> Vec<String> {
    match scheme {
        Scheme::GoogleOauth(_) => {
            let file: Value = serde_json::from_str(text).unwrap_or_default();
            // A file that impersonates a service account has its secrets one level down.
            let file = file.get("source_credentials").unwrap_or(&file);
            let fields = GOOGLE_SECRETS.iter().filter_map(|name| file[name].as_str());
            // Line breaks can be encoded in many ways, so one line represents the whole key. The
            // second line of the key's data is used, because the first is nearly the same in every
            // key.
            fields.map(|field| field.lines().nth(2).unwrap_or(field).to_owned()).collect()
        }
        Scheme::Basic => match text.split_once(':') {
            Some((key, "")) | Some((_, key)) => vec![key.to_owned()],
            None => vec![text.to_owned()],
        },
        Scheme::Bearer | Scheme::Header(_) => vec![text.to_owned()],
    }
}

/// Returns the credentials that the built-in adapters ask for, by cloud.
///
/// Every snapshot needs these, and asking the adapters would make each run load them. A test checks
/// that the two agree.
pub fn builtin_credentials() -> [(&'static str, Credential); 2] {
    let file = |path: &str| Source::File(path.to_owned());
    let vast = vec![
        Source::Env("VAST_API_KEY".into()),
        file("$XDG_CONFIG_HOME/vastai/vast_tfa_key"),
        file("$XDG_CONFIG_HOME/vastai/vast_api_key"),
        file("~/.config/vastai/vast_tfa_key"),
        file("~/.config/vastai/vast_api_key"),
        file("~/.vast_api_key"),
    ];
    let gce = vec![
        file("$GOOGLE_APPLICATION_CREDENTIALS"),
        file("$CLOUDSDK_CONFIG/application_default_credentials.json"),
        file("~/.config/gcloud/application_default_credentials.json"),
    ];
    let compute = Scheme::GoogleOauth("https://www.googleapis.com/auth/compute".into());
    [
        ("gce", Credential { sources: gce, scheme: compute }),
        ("vast", Credential { sources: vast, scheme: Scheme::Bearer }),
    ]
}
