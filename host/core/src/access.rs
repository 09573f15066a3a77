//! The access that a cloud adapter asks for, and the trait through which it does all of its I/O.
//! `wit/cloud.wit` explains each field.

use std::{fmt, time::Duration};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Fault, format_duration};

pub type Pairs = Vec<(String, String)>;

/// All that an adapter asks for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Access {
    pub origins: Vec<String>,
    pub credential: Option<Credential>,
    pub rate_limits: Vec<RateLimit>,
    pub commands: Vec<Command>,
    /// The name and the contents of each file.
    pub files: Pairs,
}

/// Where a secret is kept and how it is sent. This type never holds the secret itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Credential {
    /// The places to look in. The first that exists is used.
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
    /// The secret is sent in the header of this name.
    Header(String),
    /// The secret is exchanged for a Google token with this scope.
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
    /// The headers, with their names in lower case.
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

/// The I/O that a cloud adapter can do. An implementation does it for real or replays a recording.
///
/// Each call blocks for `timeout` at most. A call that fails with any fault other than
/// [`Fault::Unknown`] has had no effect.
pub trait CloudIo: Send + Sync {
    fn send(&self, request: Request, timeout: Duration) -> Result<Response, Fault>;

    /// Returns the credential's details about its account that are not secret.
    fn account(&self) -> Result<Pairs, Fault>;

    /// Runs the declared command of this name.
    fn run(&self, command: &str, values: Pairs, timeout: Duration) -> Result<Output, Fault>;
}

/// Prints one line for each request. The text is a plugin's, so control characters are escaped.
impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origins =
            self.origins.iter().map(|origin| format!("connect to {}", quote_if_needed(origin)));
        let credential = self.credential.iter().map(|credential| format!("send {credential}"));
        let limits = self.rate_limits.iter().map(|RateLimit { method, path, gap }| {
            format!(
                "wait {} between requests to {} {}",
                format_duration(*gap),
                quote_if_needed(method),
                quote_if_needed(path)
            )
        });
        let commands = self.commands.iter().map(|command| format!("run {command}"));
        let files = self.files.iter().map(|(name, text)| {
            format!("write {}: {}", quote_if_needed(name), quote_if_needed(text))
        });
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
            Self::Env(name) => write!(f, "the variable {}", quote_if_needed(name)),
            Self::File(path) => write!(f, "the file {}", quote_if_needed(path)),
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bearer => f.write_str("as a bearer token"),
            Self::Basic => f.write_str("by basic authentication"),
            Self::Header(name) => write!(f, "in the header {}", quote_if_needed(name)),
            Self::GoogleOauth(scope) => {
                write!(f, "as a Google token for {}", quote_if_needed(scope))
            }
        }
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let env = self
            .env
            .iter()
            .map(|(name, value)| format!("{}={}", quote_if_needed(name), quote_if_needed(value)));
        env.chain(self.argv.iter().map(|text| quote_if_needed(text))).format(" ").fmt(f)
    }
}

/// Returns the text unchanged, or quoted if it is empty or has spaces or unusual characters.
fn quote_if_needed(text: &str) -> String {
    let is_plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic() && c != '"');
    if is_plain { text.to_owned() } else { format!("{text:?}") }
}
