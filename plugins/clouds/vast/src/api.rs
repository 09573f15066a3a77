//! Sends requests to vast.ai, and turns its many kinds of error reply into faults.

use schedhost_sdk::cloud::{
    Endpoint, Fault,
    http::{Request, Response},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

const SESSION_FILE: &str = "~/.config/vastai/vast_tfa_key";

/// The base of the API's URLs.
#[derive(Clone, Copy)]
pub struct Api<'a>(pub &'a Endpoint);

impl Api<'_> {
    pub fn request(self, method: &str, path: &str) -> Request {
        Request::new(method, format!("{}/api/{path}", self.0))
    }
}

pub fn send(request: Request) -> Result<Reply, Fault> {
    let response = request.send()?;
    Ok(Reply { body: response.json().unwrap_or_default(), response })
}

/// A reply from vast.ai. The HTTP status says little: a failure may be a 200, and a bad key a 404.
pub struct Reply {
    response: Response,
    /// The parsed body, which is null if the reply is not JSON.
    pub body: Value,
}

impl Reply {
    /// Returns the data that was asked for, or the fault if the request was refused.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, Fault> {
        if self.is_refusal() { Err(self.fault()) } else { self.response.json() }
    }

    /// Returns a fault unless the reply confirms that the request was carried out.
    pub fn confirm(&self) -> Result<(), Fault> {
        if self.is_refusal() || self.body["success"] != true { Err(self.fault()) } else { Ok(()) }
    }

    /// Returns whether the reply says that the instance does not exist. A bare 404 does not count.
    pub fn is_no_such_instance(&self) -> bool {
        let answer = (self.response.status, self.code());
        matches!(answer, (_, "no_such_instance") | (404, "not_found")) && !self.is_session_expired()
    }

    /// Returns the reply's explanation, which vast.ai puts under one of several keys.
    pub fn text(&self) -> Option<&str> {
        ["msg", "message", "detail", "error"].into_iter().find_map(|key| self.body[key].as_str())
    }

    pub fn fault(&self) -> Fault {
        let status = self.response.status;
        let reason = match self.text() {
            Some(text) => text.trim().to_owned(),
            // Rows echo an instance's secrets, so no other JSON is quoted.
            None if self.body.is_object() => "no reason given".into(),
            None => self.response.excerpt(),
        };
        let message = format!("vast.ai says: {reason} (HTTP {status})");
        match (status, self.code()) {
            _ if self.is_session_expired() => Fault::Denied(format!(
                "{message}; the two-factor session in {SESSION_FILE} has expired, so run \
                 `vastai tfa login`"
            )),
            // An expired session may be answered in the same words as a bad key.
            (_, "auth_error") | (401, _) => Fault::Denied(format!(
                "{message}; check VAST_API_KEY, or the key that `vastai set api-key` saved; with \
                 two-factor login, renew {SESSION_FILE} with `vastai tfa login`"
            )),
            (_, "insufficient_credit") => Fault::Denied(message),
            (_, "search_quota_exceeded") => Fault::Busy(format!(
                "{message}; the daily search quota resets at {}",
                self.quota_reset()
            )),
            (429, _) | (_, "rate_limit_exceeded") => Fault::Busy(message),
            (500.., _) => Fault::Unknown(message),
            (_, "no_such_ask" | "resources_unavailable") => Fault::Unavailable(message),
            _ if reason.contains("no_such_ask") || self.is_no_such_instance() => {
                Fault::Unavailable(message)
            }
            // This may be a proxy's page.
            _ if status == 404 || !self.body.is_object() => Fault::Unknown(message),
            _ => self.response.fault(message),
        }
    }

    /// Returns whether the two-factor session has expired. The vendor's client also recognizes this
    /// reply by its text alone.
    fn is_session_expired(&self) -> bool {
        self.text().is_some_and(|text| text.trim_start().starts_with("Session expired"))
    }

    fn quota_reset(&self) -> String {
        let header = self.response.header("x-ratelimit-reset");
        let seconds = header.and_then(|text| text.trim().parse::<f64>().ok()).unwrap_or_default();
        match seconds as u64 % 86_400 / 60 {
            0 => "midnight UTC".into(),
            minutes => format!("{:02}:{:02} UTC", minutes / 60, minutes % 60),
        }
    }

    fn is_refusal(&self) -> bool {
        !self.response.is_success() || self.body["success"] == false || !self.code().is_empty()
    }

    fn code(&self) -> &str {
        self.body["error"].as_str().unwrap_or_default()
    }
}
