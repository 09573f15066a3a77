//! Settings that most adapters have.

use std::fmt;

use serde::{Deserialize, Deserializer, de::Error};

use super::RateLimit;

/// Where a provider's API is: a scheme and a host, with no path. The host passes the `endpoint`
/// of a cloud's table as a setting of that name.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint(String);

impl Endpoint {
    /// Creates an adapter's default endpoint.
    pub fn new(origin: &'static str) -> Self {
        Self(origin.into())
    }
}

impl<'de> Deserialize<'de> for Endpoint {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let origin = text.trim_end_matches('/');
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:[]".contains(c);
        match origin.split_once("://") {
            Some(("http" | "https", host)) if host.chars().all(is_plain) => Ok(Self(origin.into())),
            _ => Err(Error::custom(format!(
                "`{text}` must be a scheme and a host with no path, like https://api.example.org"
            ))),
        }
    }
}

/// The text has no trailing slash, and no character that is special inside a shell's quotes.
impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// A multiplier for the gaps of a provider's rate limits. It is 1 by default, and tests against a
/// fake provider lower it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pace(f64);

impl Pace {
    /// Returns a rate limit of `seconds` times this multiplier between requests whose path begins
    /// with `path`.
    pub fn limit(self, method: &str, path: &str, seconds: f64) -> RateLimit {
        let gap = (seconds * self.0 * 1000.0).round() as u64;
        RateLimit { method: method.into(), path: path.into(), gap }
    }
}

impl Default for Pace {
    fn default() -> Self {
        Self(1.0)
    }
}

impl<'de> Deserialize<'de> for Pace {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match f64::deserialize(deserializer)? {
            factor @ 0.0..=100.0 => Ok(Self(factor)),
            _ => Err(Error::custom("it must be from 0 to 100")),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_endpoint_is_an_origin() {
        let parse = |text: &str| from_value::<Endpoint>(json!(text));
        assert_eq!(parse("http://127.0.0.1:80/").unwrap().to_string(), "http://127.0.0.1:80");
        for wrong in ["a.org", "https://", "https://a.org/api", "https://me@a.org", "http://a'b"] {
            assert!(parse(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_pace_scales_gaps() {
        assert_eq!(from_value::<Pace>(json!(0.02)).unwrap().limit("PUT", "/", 4.5).gap, 90);
        assert!(from_value::<Pace>(json!(-1)).is_err());
    }
}
