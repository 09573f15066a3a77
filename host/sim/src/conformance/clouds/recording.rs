//! The file format that records a provider's replies during one lifecycle test or test rental.

use std::{collections::BTreeMap, fmt, time::Duration};

use itertools::Itertools;
use schedhost_core::{
    Fault, Query, Timestamp,
    access::{Output, Pairs, Request, Response},
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{anonymize::anonymize, scrub::scrub};

const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recording {
    pub(super) version: u32,
    /// The settings that the adapter had, which shape its requests.
    pub settings: Map<String, Value>,
    /// The tag in the middle of the recorded machines' labels.
    pub(super) tag: String,
    pub(super) now: Timestamp,
    pub(super) account: Pairs,
    /// The plan of the test rental. The recording of a lifecycle test has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) rental: Option<RentalPlan>,
    pub(super) calls: Vec<Call>,
}

/// What a replay needs to make the same calls as a test rental did.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RentalPlan {
    /// The prefix of the orders' labels.
    pub prefix: String,
    pub query: Query,
    /// The rental's public key, whose private half was discarded with the machine.
    pub public_key: String,
    /// The ids of the offers to order, in turn.
    pub offers: Vec<String>,
    /// The time from the order to the machine's expiry.
    pub life: Duration,
    /// The outcome of each step, for whoever reads the bug report.
    pub findings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Call {
    /// The step's name, such as `create 1`. A step that waits for something has several calls.
    pub step: String,
    pub exchanges: Vec<Exchange>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exchange {
    pub ask: RecordedRequest,
    pub reply: Reply,
}

/// The part of a request that identifies it in a replay. The origin, headers and body are not kept.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum RecordedRequest {
    /// The method, path and query, such as `GET /servers?page=2`.
    Http(String),
    Run {
        run: String,
        values: BTreeMap<String, String>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Reply {
    Http {
        status: u16,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        headers: Pairs,
        /// A string is the body itself, and anything else is the body's JSON.
        body: Value,
    },
    Run(Output),
    Fault(Fault),
}

impl Recording {
    pub(super) fn new(settings: Map<String, Value>, tag: String, now: Timestamp) -> Self {
        Self { version: VERSION, settings, tag, now, ..Self::default() }
    }

    pub fn read(text: &str) -> Result<Self, String> {
        let whole: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| format!("it is not JSON: {error}"))?;
        match whole["version"].as_u64() {
            Some(version) if version == u64::from(VERSION) => {
                serde_json::from_value(whole).map_err(|error| error.to_string())
            }
            Some(version) => Err(format!("it is of version {version}, not {VERSION}")),
            None => Err("it has no version".into()),
        }
    }

    /// Returns the recording as JSON without its secrets, with one exchange per line.
    pub fn write(&self) -> Result<String, serde_json::Error> {
        let mut head = scrub(serde_json::to_value(self)?);
        if let Some(rental) = &self.rental {
            anonymize(&mut head, &rental.prefix);
        }
        let calls = head.as_object_mut().and_then(|head| head.remove("calls")).unwrap_or_default();
        let fields = head.as_object().into_iter().flatten();
        let fields = fields.map(|(name, value)| format!(" \"{name}\": {value},\n")).join("");
        let mut calls = calls.as_array().into_iter().flatten().map(|call| {
            let exchanges = call["exchanges"].as_array().into_iter().flatten();
            let exchanges = exchanges.map(|exchange| format!("\n   {exchange}")).join(",");
            format!("  {{\"step\": {}, \"exchanges\": [{exchanges}]}}", call["step"])
        });
        Ok(format!("{{\n{fields} \"calls\": [\n{}\n ]\n}}\n", calls.join(",\n")))
    }
}

impl RecordedRequest {
    pub fn of(Request { method, url, .. }: &Request) -> Self {
        let host_and_path = url.split_once("://").map_or(url.as_str(), |(_, rest)| rest);
        let path = host_and_path.find(['/', '?']).map_or("/", |at| &host_and_path[at..]);
        Self::Http(format!("{method} {path}"))
    }

    /// Returns whether the request is known to change nothing.
    pub fn is_read_only(&self) -> bool {
        matches!(self, Self::Http(line) if line.starts_with("GET ") || line.starts_with("HEAD "))
    }

    /// Returns the method and the path of an HTTP request, without its query.
    pub fn resource(&self) -> Option<&str> {
        let Self::Http(line) = self else { return None };
        line.split('?').next()
    }
}

impl Reply {
    pub fn of(Response { status, headers, body }: &Response) -> Self {
        let json = serde_json::from_slice(body).ok().filter(|json: &Value| !json.is_string());
        let body = json.unwrap_or_else(|| String::from_utf8_lossy(body).into());
        Self::Http { status: *status, headers: headers.clone(), body }
    }

    pub fn into_response(self) -> Result<Response, Fault> {
        match self {
            Self::Http { status, headers, body: Value::String(text) } => {
                Ok(Response { status, headers, body: text.into() })
            }
            Self::Http { status, headers, body } => {
                Ok(Response { status, headers, body: body.to_string().into() })
            }
            Self::Run(_) => Err(Fault::Unknown("the recording has a program's output".into())),
            Self::Fault(fault) => Err(fault),
        }
    }

    pub fn into_output(self) -> Result<Output, Fault> {
        match self {
            Self::Run(output) => Ok(output),
            Self::Http { .. } => Err(Fault::Unknown("the recording has a server's reply".into())),
            Self::Fault(fault) => Err(fault),
        }
    }

    /// Returns whether the provider was unreachable, failed or refused, which no adapter can help.
    pub fn is_provider_failure(&self) -> bool {
        matches!(self, Self::Fault(_) | Self::Http { status: 401..=403 | 429 | 500.., .. })
    }

    pub fn mentions(&self, text: &str) -> bool {
        matches!(self, Self::Http { body, .. } if body.to_string().contains(text))
    }
}

impl fmt::Display for RecordedRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Http(line) => f.write_str(line),
            Self::Run { run, values } if values.is_empty() => write!(f, "run {run:?}"),
            Self::Run { run, values } => write!(f, "run {run:?} with {values:?}"),
        }
    }
}

impl fmt::Display for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} -> ", self.ask)?;
        match &self.reply {
            Reply::Http { status, .. } => write!(f, "HTTP {status}"),
            Reply::Run(Output { code, .. }) => write!(f, "exit code {code}"),
            Reply::Fault(fault) => write!(f, "{fault}"),
        }
    }
}
