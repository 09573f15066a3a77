//! Blanks secrets out of whatever comes back.

use std::{cmp::Reverse, sync::Mutex};

use memchr::memmem;
use schedhost_core::Fault;
use url::form_urlencoded;

use crate::lock;

const BLANK: &[u8] = b"[hidden]";
/// Anything shorter is no secret, and blanking it would garble ordinary words.
const MIN_BYTES: usize = 6;

/// Every secret met so far, longest first, since one may hold another.
#[derive(Default)]
pub struct Secrets(Mutex<Vec<String>>);

impl Secrets {
    /// Remembers it as it is, and as JSON and URLs spell it.
    pub fn add(&self, secret: &str) {
        if secret.len() < MIN_BYTES {
            return;
        }
        let json = serde_json::Value::from(secret).to_string();
        let json = &json[1..json.len() - 1];
        let in_url = form_urlencoded::byte_serialize(secret.as_bytes()).collect();
        let mut known = lock(&self.0);
        for spelling in [secret.to_owned(), json.to_owned(), json.replace('/', r"\/"), in_url] {
            if !known.contains(&spelling) {
                known.push(spelling);
            }
        }
        known.sort_by_key(|spelling| Reverse(spelling.len()));
    }

    pub fn blank(&self, bytes: Vec<u8>) -> Vec<u8> {
        lock(&self.0).iter().fold(bytes, |bytes, secret| {
            let (mut blanked, mut copied) = (Vec::new(), 0);
            for start in memmem::find_iter(&bytes, secret) {
                blanked.extend_from_slice(&bytes[copied..start]);
                blanked.extend_from_slice(BLANK);
                copied = start + secret.len();
            }
            if copied == 0 { bytes } else { [&blanked, &bytes[copied..]].concat() }
        })
    }

    pub fn blank_text(&self, text: impl Into<Vec<u8>>) -> String {
        String::from_utf8_lossy(&self.blank(text.into())).into_owned()
    }

    pub fn blank_fault(&self, fault: Fault) -> Fault {
        match fault {
            Fault::Unavailable(why) => Fault::Unavailable(self.blank_text(why)),
            Fault::Busy(why) => Fault::Busy(self.blank_text(why)),
            Fault::Denied(why) => Fault::Denied(self.blank_text(why)),
            Fault::Invalid(why) => Fault::Invalid(self.blank_text(why)),
            Fault::Unknown(why) => Fault::Unknown(self.blank_text(why)),
        }
    }
}
