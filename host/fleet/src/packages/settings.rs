//! Reads a machine's Python version and installer settings, and translates pip's settings for uv,
//! which does not read them.

use std::collections::BTreeMap;

use configparser::ini::Ini;
use itertools::Itertools;
use schedhost_protocol::command;

use super::recipe::{Recipe, is_python_version};
use crate::{Error, Variables};

/// pip's settings, and the variables that tell uv the same.
const TRANSLATIONS: [(&str, &str); 8] = [
    ("extra-index-url", "UV_EXTRA_INDEX_URL"),
    ("trusted-host", "UV_INSECURE_HOST"),
    ("cert", "SSL_CERT_FILE"),
    ("client-cert", "SSL_CLIENT_CERT"),
    ("proxy", "ALL_PROXY"),
    ("constraint", "UV_CONSTRAINT"),
    ("keyring-provider", "UV_KEYRING_PROVIDER"),
    ("default-timeout", "UV_HTTP_TIMEOUT"),
];
/// pip's settings, and the options that tell uv the same.
const SWITCHES: [(&str, &str); 3] = [
    ("no-index", "--no-index"),
    ("pre", "--prerelease=allow"),
    ("require-hashes", "--require-hashes"),
];
const UV_INDEX_VARIABLES: [&str; 3] = ["UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX"];

pub(crate) struct InstallerSettings {
    /// Everything that the machine reported. An environment is rebuilt when this changes.
    pub fingerprint: String,
    python_version: String,
    is_pyenv: bool,
    /// The machine's and the job's variables that configure an installer.
    variables: Variables,
    pip: BTreeMap<String, String>,
    has_uv_index: bool,
}

impl InstallerSettings {
    pub fn new(report: command::InstallerSettings) -> Result<Self, Error> {
        let fingerprint = serde_json::to_string(&report).map_err(Error::invalid_reply)?;
        let command::InstallerSettings { variables, uv_config, pip_configs, .. } = report;
        let is_pyenv = report.python_path.contains("/shims/");
        let (_, version) = report.python_version.rsplit_once("Python ").unwrap_or_default();
        let python_version = version.trim().to_owned();
        let has_uv_index = uv_config.contains("index")
            || UV_INDEX_VARIABLES.iter().any(|name| variables.contains_key(*name));

        // A later file overrides an earlier one, `[install]` overrides `[global]`, and variables
        // override both. pip ignores an empty value.
        let files: Vec<_> = pip_configs.iter().map(|text| parse_pip_config(text)).try_collect()?;
        let mut pip = BTreeMap::new();
        let mut set = |key: &str, value: &str| {
            if !value.trim().is_empty() {
                pip.insert(setting_name(key), value.to_owned());
            }
        };
        for (section, file) in ["global", "install"].into_iter().cartesian_product(&files) {
            for (key, value) in file.get_map_ref().get(section).into_iter().flatten() {
                set(key, value.as_deref().unwrap_or_default());
            }
        }
        for (name, value) in &variables {
            if let Some(key) = name.strip_prefix("PIP_") {
                set(key, value);
            }
        }
        Ok(Self { fingerprint, python_version, is_pyenv, variables, pip, has_uv_index })
    }

    /// Returns whether the machine's `python3` is the one that a `.python-version` asks for. `pin`
    /// is a version such as `3.11` or `3.11.7`, or the name of one of pyenv's environments.
    pub fn has_python(&self, pin: &str) -> bool {
        if is_python_version(pin) {
            return format!("{}.", self.python_version).starts_with(&format!("{pin}."));
        }
        self.is_pyenv && is_python_version(&self.python_version)
    }

    pub fn has_variable(&self, name: &str) -> bool {
        self.variables.contains_key(name)
    }

    /// Returns the constraints files and wheel folders in the settings, which may be the project's.
    pub fn named_paths(&self) -> impl Iterator<Item = &str> {
        let of_pip = ["constraint", "find-links"].map(|setting| self.pip.get(setting));
        let of_uv = ["UV_BUILD_CONSTRAINT", "UV_CONSTRAINT", "UV_FIND_LINKS", "UV_OVERRIDE"];
        let values = of_pip.into_iter().chain(of_uv.map(|name| self.variables.get(name)));
        values.flatten().flat_map(|value| value.split([' ', '\n', ','])).filter(|it| !it.is_empty())
    }

    /// Returns the places that pip searches for wheels.
    pub fn find_links(&self) -> impl Iterator<Item = &str> {
        self.pip.get("find-links").into_iter().flat_map(|links| links.split_whitespace())
    }

    /// Returns the variables that make uv use pip's settings, except where the user has set uv's.
    /// `find_links` must hold only places that exist, since uv fails on a missing one, unlike pip.
    pub fn uv_variables(&self, recipe: &Recipe, find_links: &[&str]) -> Variables {
        let mut variables = Variables::new();
        let mut set = |name: &str, value: &str| {
            if !value.is_empty() && !self.variables.contains_key(name) {
                variables.insert(name.to_owned(), value.to_owned());
            }
        };
        for (setting, name) in TRANSLATIONS {
            set(
                name,
                &self.pip.get(setting).map_or(String::new(), |value| value.replace('\n', " ")),
            );
        }
        set("UV_FIND_LINKS", &find_links.join(","));
        if !self.has_uv_index && !recipe.has_uv_index {
            if let Some(index) = self.pip.get("index-url")
                && !recipe.requirements.has_index
            {
                set("UV_DEFAULT_INDEX", index.trim());
            }
            // pip takes the best version on any index, which PyTorch's `--extra-index-url` needs.
            set("UV_INDEX_STRATEGY", "unsafe-best-match");
        }
        // pip trusts the system's certificates and uses the machine's Python.
        set("UV_SYSTEM_CERTS", "1");
        if !self.variables.keys().any(|name| name.ends_with("MANAGED_PYTHON")) {
            set("UV_PYTHON_PREFERENCE", "system");
        }
        variables
    }

    pub fn uv_options(&self) -> impl Iterator<Item = &str> {
        let is_on = |setting: &str| {
            let value = self.pip.get(setting).map(|value| value.trim().to_lowercase());
            value
                .is_some_and(|value| ["1", "true", "t", "yes", "y", "on"].contains(&value.as_str()))
        };
        SWITCHES.into_iter().filter(move |(setting, _)| is_on(setting)).map(|(_, option)| option)
    }
}

fn parse_pip_config(text: &str) -> Result<Ini, Error> {
    let mut config = Ini::new();
    config.set_multiline(true);
    // A URL or a password may contain `#` or `;`.
    config.set_inline_comment_symbols(Some(&[]));
    match config.read(text.to_owned()) {
        Ok(_) => Ok(config),
        Err(problem) => {
            Err(Error::on_machine(format!("a pip.conf cannot be read: {problem}; correct it")))
        }
    }
}

fn setting_name(key: &str) -> String {
    match key.to_lowercase().replace('_', "-").as_str() {
        "timeout" => "default-timeout".into(),
        name => name.into(),
    }
}
