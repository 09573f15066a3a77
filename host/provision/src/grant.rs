//! Checks the access that an adapter asks for against what the user allows.

use std::time::Duration;

use itertools::Itertools;
use reqwest::header::HeaderName;
use schedhost_core::{
    access::{Access, Command, Credential, RateLimit, Scheme, Source},
    is_variable_name,
};
use url::{Origin, Url};

use crate::{address, template};

const EXEC_PREFIX: &str = "exec:";
const MAX_GAP: Duration = Duration::from_secs(3600);

/// What the user's config allows for one cloud.
#[derive(Clone, Copy, Debug, Default)]
pub struct Consent<'a> {
    /// A built-in adapter gets the access and the credential that it asks for, except that plain
    /// HTTP to another machine still needs an `allow` entry.
    pub is_builtin: bool,
    /// The allowed origins, and the allowed programs in the form `exec:PROGRAM`.
    pub allow: &'a [String],
    /// The user's credential setting, which replaces the one that the adapter asks for.
    pub credential: Option<&'a Credential>,
}

/// Access that was both asked for and allowed.
#[derive(Clone, Debug)]
pub struct Grant {
    origins: Vec<Origin>,
    pub(crate) credential: Option<Credential>,
    pub(crate) rate_limits: Vec<RateLimit>,
    pub(crate) commands: Vec<Command>,
    pub(crate) files: Vec<(String, String)>,
}

/// The reason why access was not granted. Each message completes the sentence "plugin NAME ...".
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum GrantError {
    #[error(
        "asks for {missing}, which is not granted; if you trust it, put this in its cloud's \
         table: allow = {line}"
    )]
    NotAllowed { missing: String, line: String },
    #[error(
        "asks for {0}, but only you can give it one; if you trust it, put a line like this in its \
         cloud's table: credential = {1}"
    )]
    NoCredential(Credential, String),
    #[error(
        "cannot be granted {0:?}; `allow` takes origins like https://api.example.org, and exec:PROGRAM"
    )]
    BadAllow(String),
    #[error("asks for what cannot be granted: {0}")]
    Invalid(String),
}

impl Grant {
    pub fn new(requested: Access, consent: Consent<'_>) -> Result<Self, GrantError> {
        let Access { origins, credential, rate_limits, commands, files } = requested;
        let origins: Vec<_> =
            origins.iter().map(|text| origin(text)).try_collect().map_err(GrantError::Invalid)?;
        commands.iter().try_for_each(check_command).map_err(GrantError::Invalid)?;
        files
            .iter()
            .try_for_each(|(name, _)| check_file_name(name))
            .map_err(GrantError::Invalid)?;
        if rate_limits.iter().any(|limit| limit.gap > MAX_GAP) {
            return Err(GrantError::Invalid("more than an hour between requests".to_owned()));
        }

        let needs_consent = |url: &&Url| {
            !consent.is_builtin || url.scheme() == "http" && !address::is_loopback(url)
        };
        let programs =
            commands.iter().filter(|_| !consent.is_builtin).map(|command| &command.argv[0]);
        let needed = (origins.iter().filter(needs_consent))
            .map(|url| url.origin().ascii_serialization())
            .chain(programs.map(|program| format!("{EXEC_PREFIX}{program}")));
        check_allowed(needed, consent.allow)?;

        let credential = match (consent.credential, credential) {
            (Some(given), _) => Some(given.clone()),
            (None, Some(requested)) if !consent.is_builtin => {
                let setting = setting(&requested);
                return Err(GrantError::NoCredential(requested, setting));
            }
            (None, requested) => requested,
        };
        if let Some(Credential { scheme: Scheme::Header(name), .. }) = &credential {
            HeaderName::try_from(name)
                .map_err(|_| GrantError::Invalid(format!("{name:?} is not a valid header name")))?;
        }
        let origins = origins.iter().map(Url::origin).collect();
        Ok(Self { origins, credential, rate_limits, commands, files })
    }

    pub(crate) fn covers(&self, url: &Url) -> bool {
        let has_login = !url.username().is_empty() || url.password().is_some();
        matches!(url.scheme(), "http" | "https")
            && !has_login
            && self.origins.contains(&url.origin())
    }
}

fn check_allowed(needed: impl Iterator<Item = String>, allow: &[String]) -> Result<(), GrantError> {
    let normalize = |entry: &String| match entry.strip_prefix(EXEC_PREFIX) {
        Some(program) if !program.is_empty() => Ok(entry.clone()),
        _ => (origin(entry).ok().filter(|url| url.path() == "/"))
            .map(|url| url.origin().ascii_serialization())
            .ok_or_else(|| GrantError::BadAllow(entry.clone())),
    };
    let allowed: Vec<_> = allow.iter().map(normalize).try_collect()?;
    let missing = needed.unique().filter(|entry| !allowed.contains(entry)).collect_vec();
    if missing.is_empty() {
        return Ok(());
    }
    let line = format!("[{}]", allow.iter().chain(&missing).map(|entry| quoted(entry)).join(", "));
    Err(GrantError::NotAllowed { missing: missing.join(" and "), line })
}

fn origin(text: &str) -> Result<Url, String> {
    let url = (Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https")))
        .ok_or_else(|| format!("{text:?} is not an origin like https://api.example.org"))?;
    address::check(&url).map_err(|why| why.to_string())?;
    Ok(url)
}

fn check_command(Command { name, argv, env }: &Command) -> Result<(), String> {
    let is_fixed = |program: &String| {
        !program.is_empty()
            && !program.contains(char::is_control)
            && template::placeholders(program).next().is_none()
    };
    if !argv.first().is_some_and(is_fixed) {
        return Err(format!("the command {name:?} does not begin with a fixed program"));
    }
    // These variables could run other code in place of the program that the user allowed.
    let is_forbidden = |name: &&String| {
        !is_variable_name(name)
            || *name == "PATH"
            || name.starts_with("LD_")
            || name.starts_with("DYLD_")
    };
    match env.iter().map(|(name, _)| name).find(is_forbidden) {
        Some(variable) => Err(format!("the command {name:?} sets {variable:?}")),
        None => Ok(()),
    }
}

fn check_file_name(name: &str) -> Result<(), String> {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    if is_plain && !matches!(name, "" | "." | "..") {
        return Ok(());
    }
    Err(format!("the file {name:?} has more than a plain name"))
}

/// Returns the `credential` setting that would give an adapter the credential that it asks for.
fn setting(Credential { sources, scheme }: &Credential) -> String {
    let source = match sources.first() {
        Some(Source::File(path)) => format!("file = {}", quoted(path)),
        Some(Source::Env(name)) => format!("env = {}", quoted(name)),
        None => r#"env = "MY_CLOUD_KEY""#.to_owned(),
    };
    let scheme = match scheme {
        Scheme::Bearer => quoted("bearer"),
        Scheme::Basic => quoted("basic"),
        Scheme::Header(name) => format!(r#""header", header = {}"#, quoted(name)),
        Scheme::GoogleOauth(_) => quoted("google-oauth"),
    };
    format!("{{ {source}, as = {scheme} }}")
}

/// Quotes `text` for TOML. JSON's quoting is used because a JSON string is also a TOML string.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
