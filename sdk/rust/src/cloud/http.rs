//! HTTP, to the origins in the adapter's [`Access`](super::Access).
//!
//! The host waits out the rate limits, adds the credential, and sends each request once.

use serde::{Serialize, de::DeserializeOwned};

use super::Fault;
#[cfg(not(target_family = "wasm"))]
use super::script as host;
#[cfg(target_family = "wasm")]
use crate::glue::cloud::schedhost::plugin::http as host;
pub use crate::glue::cloud::schedhost::plugin::http::{Request, Response};

/// How much of a body is worth showing in a message.
const EXCERPT_CHARS: usize = 300;

/// Returns a non-secret property of the credential's account, such as Google's `project`.
pub fn account(fact: &str) -> Result<Option<String>, Fault> {
    Ok(host::account()?.into_iter().find(|(name, _)| name == fact).map(|(_, value)| value))
}

impl Request {
    /// Creates a request with no headers and no body.
    pub fn new(method: &str, url: impl Into<String>) -> Self {
        Self { method: method.into(), url: url.into(), headers: Vec::new(), body: Vec::new() }
    }

    /// Adds a parameter to the URL, encoded.
    #[must_use]
    pub fn query(mut self, name: &str, value: impl ToString) -> Self {
        let mut pair = form_urlencoded::Serializer::new(String::new());
        self.url.push(if self.url.contains('?') { '&' } else { '?' });
        self.url += &pair.append_pair(name, &value.to_string()).finish();
        self
    }

    /// Adds a header.
    #[must_use]
    pub fn header(mut self, name: &str, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Sets a JSON body.
    #[must_use]
    pub fn json(mut self, body: &impl Serialize) -> Self {
        self.body = serde_json::to_vec(body).expect("a body is plain data");
        self.header("content-type", "application/json")
    }

    /// Sends the request once. A reply of any status is `Ok`.
    pub fn send(&self) -> Result<Response, Fault> {
        host::send(self)
    }
}

impl Response {
    /// Returns whether the status is in the 200s.
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// Returns the value of a header. `name` must be in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// Parses the body as JSON, whatever the status. A parse error is [`Fault::Unknown`].
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Fault> {
        let mut body = serde_json::Deserializer::from_slice(&self.body);
        serde_path_to_error::deserialize(&mut body).map_err(|error| {
            Fault::Unknown(format!("the reply (HTTP {}) makes no sense: {error}", self.status))
        })
    }

    /// Returns the beginning of the body on one line, for a message.
    pub fn excerpt(&self) -> String {
        let text = String::from_utf8_lossy(&self.body);
        let words = text.split_whitespace().flat_map(|word| [' '].into_iter().chain(word.chars()));
        words.skip(1).take(EXCERPT_CHARS).collect()
    }

    /// Returns the fault that the status usually means, for a failure that the adapter knows no
    /// more about.
    pub fn fault(&self, message: String) -> Fault {
        match self.status {
            401..=403 => Fault::Denied(message),
            429 => Fault::Busy(message),
            400 | 404 | 405 | 409..=422 => Fault::Invalid(message),
            _ => Fault::Unknown(message),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_stay_text() {
        let request = Request::new("GET", "http://a/b").query("q", "x&y=é +").query("n", 2);
        assert_eq!(request.url, "http://a/b?q=x%26y%3D%C3%A9+%2B&n=2");
        assert_eq!(request.parameter("q").as_deref(), Some("x&y=é +"));
    }

    #[test]
    fn a_page_of_html_is_an_unknown_outcome_with_a_short_excerpt() {
        let body = "<html>\n  Bad gateway\n".repeat(100).into_bytes();
        let response = Response { status: 502, headers: Vec::new(), body };
        assert!(matches!(response.json::<u32>(), Err(Fault::Unknown(_))));
        assert!(response.excerpt().starts_with("<html> Bad gateway <html>"));
        assert_eq!(response.excerpt().len(), EXCERPT_CHARS);
    }
}
