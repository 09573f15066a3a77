//! Sends requests to Google's API, follows pages, and turns error replies into faults.

use schedhost_sdk::cloud::{
    Endpoint, Fault,
    http::{Request, Response},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

const MAX_PAGES: usize = 200;

/// The base of the API's URLs.
#[derive(Clone, Copy)]
pub struct Api<'a>(pub &'a Endpoint);

impl Api<'_> {
    pub fn request(self, method: &str, path: &str) -> Request {
        Request::new(method, format!("{}/compute/v1/{path}", self.0))
    }
}

pub fn send(request: Request) -> Result<Reply, Fault> {
    let response = request.send()?;
    let error = if response.is_success() {
        Value::Null
    } else {
        response.json::<Value>().unwrap_or_default()["error"].clone()
    };
    Ok(Reply { response, error })
}

/// Fetches every page of a list. An empty page need not be the last, so only the token counts.
pub fn pages<T: DeserializeOwned>(first: Request) -> Result<Vec<T>, Fault> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct NextPage {
        next_page_token: Option<String>,
    }

    let mut pages = Vec::new();
    let mut request = first.clone();
    for _ in 0..MAX_PAGES {
        let reply = send(request)?;
        pages.push(reply.read()?);
        match reply.read::<NextPage>()?.next_page_token.filter(|token| !token.is_empty()) {
            Some(token) => request = first.clone().query("pageToken", token),
            None => return Ok(pages),
        }
    }
    Err(Fault::Unknown(format!("Google's list goes on past {MAX_PAGES} pages")))
}

pub struct Reply {
    response: Response,
    /// The reply's error object. It is null unless the request failed in Google's usual form.
    error: Value,
}

impl Reply {
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, Fault> {
        if self.response.is_success() { self.response.json() } else { Err(self.fault()) }
    }

    /// Reads the reply, or returns `None` if the resource of this name is missing. A missing
    /// project is a 404 too, but counts as an error.
    pub fn read_if_found<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Fault> {
        let is_missing = self.response.status == 404 && self.text().contains(&format!("/{name}"));
        if is_missing { Ok(None) } else { self.read().map(Some) }
    }

    pub fn is_conflict(&self) -> bool {
        self.response.status == 409
    }

    fn text(&self) -> &str {
        self.error["message"].as_str().unwrap_or_default()
    }

    fn fault(&self) -> Fault {
        let status = self.response.status;
        let text = self.text();
        let reason_text = if text.is_empty() { self.response.excerpt() } else { text.into() };
        let message = format!("Google says: {reason_text} (HTTP {status})");
        match (status, self.error["errors"][0]["reason"].as_str().unwrap_or_default()) {
            // This comes first, because the message of a rate limit mentions quota too.
            (429, _) | (_, "rateLimitExceeded" | "userRateLimitExceeded") => Fault::Busy(message),
            (_, "quotaExceeded") => out_of_quota(message),
            (_, "insufficientCapacity") => Fault::Unavailable(message),
            (_, reason) if reason.contains("POOL_EXHAUSTED") => Fault::Unavailable(message),
            (400, _) if text.contains("is not ready") => Fault::Busy(message),
            (400, _) if text.contains("does not exist in zone") => Fault::Unavailable(message),
            (404, _) if text.contains("/acceleratorTypes/") => Fault::Unavailable(message),
            _ if self.error.is_null() => Fault::Unknown(message),
            _ => self.response.fault(message),
        }
    }
}

/// Returns the fault for exhausted quota. Another region may have quota, unless the limit is
/// global.
pub fn out_of_quota(message: String) -> Fault {
    let is_global = message.contains("ALL_REGIONS") || message.contains("globally");
    let message = format!("{message}; ask for more on the Quotas page of Google's console");
    if is_global { Fault::Denied(message) } else { Fault::Unavailable(message) }
}
