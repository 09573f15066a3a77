//! What an adapter asks for, held against what its user allows.

use std::time::Duration;

use itertools::Itertools;
use reqwest::header::HeaderName;
use schedhost_core::{
    access::{Access, Command, Credential, RateLimit, Scheme, Source},
    is_variable_name,
};
use url::{Origin, Url};

use crate::{address, template};

const EXEC: &str = "exec:";
const MAX_GAP: Duration = Duration::from_secs(3600);

/// What the user's config says of one cloud.
#[derive(Clone, Copy, Debug, Default)]
pub struct Consent<'a> {
    /// A built-in comes with its grant.
    pub is_builtin: bool,
    /// Origins, and `exec:PROGRAM`.
    pub allow: &'a [String],
    /// It takes the place of the adapter's own.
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

/// Each finishes the sentence "plugin NAME ...".
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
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
    Unsound(String),
}

impl Grant {
    pub fn new(asked: Access, consent: Consent<'_>) -> Result<Self, Refusal> {
        let Access { origins, credential, rate_limits, commands, files } = asked;
        let origins: Vec<_> =
            origins.iter().map(|text| origin(text)).try_collect().map_err(Refusal::Unsound)?;
        commands.iter().try_for_each(check_command).map_err(Refusal::Unsound)?;
        files.iter().try_for_each(|(name, _)| check_file_name(name)).map_err(Refusal::Unsound)?;
        if rate_limits.iter().any(|limit| limit.gap > MAX_GAP) {
            return Err(Refusal::Unsound("more than an hour between requests".to_owned()));
        }

        let needs_consent = |url: &&Url| {
            !consent.is_builtin || url.scheme() == "http" && !address::is_loopback(url)
        };
        let programs =
            commands.iter().filter(|_| !consent.is_builtin).map(|command| &command.argv[0]);
        let needed = (origins.iter().filter(needs_consent))
            .map(|url| url.origin().ascii_serialization())
            .chain(programs.map(|program| format!("{EXEC}{program}")));
        check_allowed(needed, consent.allow)?;

        let credential = match (consent.credential, credential) {
            (Some(given), _) => Some(given.clone()),
            (None, Some(asked)) if !consent.is_builtin => {
                let setting = setting(&asked);
                return Err(Refusal::NoCredential(asked, setting));
            }
            (None, asked) => asked,
        };
        if let Some(Credential { scheme: Scheme::Header(name), .. }) = &credential {
            HeaderName::try_from(name)
                .map_err(|_| Refusal::Unsound(format!("{name:?} is no name for a header")))?;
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

fn check_allowed(needed: impl Iterator<Item = String>, allow: &[String]) -> Result<(), Refusal> {
    let normal = |entry: &String| match entry.strip_prefix(EXEC) {
        Some(program) if !program.is_empty() => Ok(entry.clone()),
        _ => (origin(entry).ok().filter(|url| url.path() == "/"))
            .map(|url| url.origin().ascii_serialization())
            .ok_or_else(|| Refusal::BadAllow(entry.clone())),
    };
    let allowed: Vec<_> = allow.iter().map(normal).try_collect()?;
    let missing = needed.unique().filter(|entry| !allowed.contains(entry)).collect_vec();
    if missing.is_empty() {
        return Ok(());
    }
    let line = format!("[{}]", allow.iter().chain(&missing).map(|entry| quoted(entry)).join(", "));
    Err(Refusal::NotAllowed { missing: missing.join(" and "), line })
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
    // These would put other code in the place of the program that the user allowed.
    let is_unfit = |name: &&String| {
        !is_variable_name(name)
            || *name == "PATH"
            || name.starts_with("LD_")
            || name.starts_with("DYLD_")
    };
    match env.iter().map(|(name, _)| name).find(is_unfit) {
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

/// The `credential` setting that gives an adapter what it asks for.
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

/// JSON's strings are TOML's too.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
