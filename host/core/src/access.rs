//! What a cloud adapter asks to be allowed, and the one door through which it reaches the outside.
//! `wit/cloud.wit` explains each field.

use std::{fmt, time::Duration};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Fault, brief};

pub type Pairs = Vec<(String, String)>;

/// All that an adapter asks for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Access {
    pub origins: Vec<String>,
    pub credential: Option<Credential>,
    pub rate_limits: Vec<RateLimit>,
    pub commands: Vec<Command>,
    /// Names and contents.
    pub files: Pairs,
}

/// Where a secret is kept and how it is sent; never the secret itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Credential {
    /// The first that exists counts.
    pub sources: Vec<Source>,
    pub scheme: Scheme,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Env(String),
    /// The path may begin with `~` or `$VARIABLE`.
    File(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scheme {
    Bearer,
    Basic,
    /// With the header's name.
    Header(String),
    /// With the scope.
    GoogleOauth(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RateLimit {
    pub method: String,
    /// The beginning of the URL's path.
    pub path: String,
    pub gap: Duration,
}

/// A command line with `{placeholders}`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub name: String,
    pub argv: Vec<String>,
    pub env: Pairs,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub method: String,
    pub url: String,
    pub headers: Pairs,
    pub body: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Response {
    pub status: u16,
    /// With names in lower case.
    pub headers: Pairs,
    pub body: Vec<u8>,
}

/// How a program ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// The world as an adapter meets it: the real one, or a recording.
///
/// Each call blocks for `patience` at most. Of its faults, only [`Fault::Unknown`] may follow
/// something that took effect.
pub trait CloudIo: Send + Sync {
    fn send(&self, request: Request, patience: Duration) -> Result<Response, Fault>;

    /// What the credential says of its account that is no secret.
    fn account(&self) -> Result<Pairs, Fault>;

    /// Runs the declared command of this name.
    fn run(&self, command: &str, values: Pairs, patience: Duration) -> Result<Output, Fault>;
}

/// One line for each thing asked for. The text is a plugin's, so control characters are escaped.
impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origins = self.origins.iter().map(|origin| format!("connect to {}", word(origin)));
        let credential = self.credential.iter().map(|credential| format!("send {credential}"));
        let limits = self.rate_limits.iter().map(|RateLimit { method, path, gap }| {
            format!("wait {} between requests to {} {}", brief(*gap), word(method), word(path))
        });
        let commands = self.commands.iter().map(|command| format!("run {command}"));
        let files =
            self.files.iter().map(|(name, text)| format!("write {}: {}", word(name), word(text)));
        match origins.chain(credential).chain(limits).chain(commands).chain(files).join("\n") {
            lines if lines.is_empty() => f.write_str("nothing"),
            lines => f.write_str(&lines),
        }
    }
}

impl fmt::Display for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the credential in {}, {}", self.sources.iter().format(" or "), self.scheme)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Env(name) => write!(f, "the variable {}", word(name)),
            Self::File(path) => write!(f, "the file {}", word(path)),
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bearer => f.write_str("as a bearer token"),
            Self::Basic => f.write_str("by basic authentication"),
            Self::Header(name) => write!(f, "in the header {}", word(name)),
            Self::GoogleOauth(scope) => write!(f, "as a Google token for {}", word(scope)),
        }
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let env = self.env.iter().map(|(name, value)| format!("{}={}", word(name), word(value)));
        env.chain(self.argv.iter().map(|text| word(text))).format(" ").fmt(f)
    }
}

/// The text itself, or quoted where its ends would not be plain to see.
fn word(text: &str) -> String {
    let is_plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic() && c != '"');
    if is_plain { text.to_owned() } else { format!("{text:?}") }
}
