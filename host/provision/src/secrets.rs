//! Redacts secrets from replies, program output and errors.

use std::cmp::Reverse;

use memchr::memmem;
use parking_lot::Mutex;
use schedhost_core::Fault;
use url::form_urlencoded;

const REDACTED: &[u8] = b"[hidden]";
/// A shorter string is not treated as a secret, because redacting it would garble ordinary words.
const MIN_BYTES: usize = 6;

/// Every secret seen so far. The longest comes first, because one secret may contain another.
#[derive(Default)]
pub struct Secrets(Mutex<Vec<String>>);

impl Secrets {
    /// Registers a secret for redaction, in its plain, JSON-escaped and URL-encoded forms.
    pub fn add(&self, secret: &str) {
        if secret.len() < MIN_BYTES {
            return;
        }
        let json = serde_json::Value::from(secret).to_string();
        let json = &json[1..json.len() - 1];
        let in_url = form_urlencoded::byte_serialize(secret.as_bytes()).collect();
        let mut known = self.0.lock();
        for form in [secret.to_owned(), json.to_owned(), json.replace('/', r"\/"), in_url] {
            if !known.contains(&form) {
                known.push(form);
            }
        }
        known.sort_by_key(|form| Reverse(form.len()));
    }

    pub fn redact(&self, bytes: Vec<u8>) -> Vec<u8> {
        self.0.lock().iter().fold(bytes, |bytes, secret| {
            let mut redacted = Vec::new();
            let mut copied = 0;
            for start in memmem::find_iter(&bytes, secret) {
                redacted.extend_from_slice(&bytes[copied..start]);
                redacted.extend_from_slice(REDACTED);
                copied = start + secret.len();
            }
            if copied == 0 { bytes } else { [&redacted, &bytes[copied..]].concat() }
        })
    }

    pub fn redact_text(&self, text: impl Into<Vec<u8>>) -> String {
        String::from_utf8_lossy(&self.redact(text.into())).into_owned()
    }

    pub fn redact_fault(&self, fault: Fault) -> Fault {
        match fault {
            Fault::Unavailable(why) => Fault::Unavailable(self.redact_text(why)),
            Fault::Busy(why) => Fault::Busy(self.redact_text(why)),
            Fault::Denied(why) => Fault::Denied(self.redact_text(why)),
            Fault::Invalid(why) => Fault::Invalid(self.redact_text(why)),
            Fault::Unknown(why) => Fault::Unknown(self.redact_text(why)),
        }
    }
}
