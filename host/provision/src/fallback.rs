//! Tries another key when a session key has expired.

use parking_lot::Mutex;
use reqwest::{StatusCode, header::HeaderMap};
use schedhost_core::Fault;

use crate::http_client::Reply;

/// The keys that were refused when another was accepted. Keys are remembered by value rather than
/// by source, so that a new session key is tried first again.
#[derive(Default)]
pub struct ExpiredKeys(Mutex<Vec<HeaderMap>>);

impl ExpiredKeys {
    /// Sends a request with each key in turn, the expired ones last, until one is not refused.
    /// Only a refused request is repeated, since any other may have taken effect.
    pub fn send(
        &self,
        first: HeaderMap,
        fallbacks: Vec<HeaderMap>,
        send: impl Fn(HeaderMap) -> Result<Reply, Fault>,
    ) -> Result<Reply, Fault> {
        let mut keys = fallbacks;
        keys.insert(0, first);
        let expired = self.0.lock().clone();
        keys.sort_by_key(|key| expired.contains(key));

        let mut tried = 0;
        loop {
            let reply = send(keys[tried].clone())?;
            if !refuses_the_key(&reply) {
                if tried > 0 {
                    *self.0.lock() = keys[..tried].to_vec();
                }
                return Ok(reply);
            }
            tried += 1;
            if tried == keys.len() {
                return Ok(reply);
            }
        }
    }
}

/// Returns whether a reply rejects the key. Some providers answer an expired session with a 404,
/// which differs from other 404s only in its body.
fn refuses_the_key(reply: &Reply) -> bool {
    match reply.status {
        StatusCode::UNAUTHORIZED => true,
        StatusCode::NOT_FOUND => {
            String::from_utf8_lossy(&reply.body).to_lowercase().contains("session expired")
        }
        _ => false,
    }
}
