//! The names of Google's projects, zones and other resources.

use serde::Deserialize;

/// A name that needs no escaping in a URL, a filter or a shell.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Name(pub String);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // Older projects are named like `example.org:lab`.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:".contains(c);
        if text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(is_plain) {
            return Ok(Self(text));
        }
        Err(format!("`{text}` is not a name: use letters, digits and hyphens"))
    }
}

pub fn region(zone: &str) -> &str {
    zone.rsplit_once('-').map_or(zone, |(region, _)| region)
}
