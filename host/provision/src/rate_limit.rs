//! Enforces rate limits and `Retry-After` across all of an adapter's calls.

use std::{
    thread,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use reqwest::{Method, StatusCode, header::RETRY_AFTER};
use schedhost_core::{Fault, access::RateLimit, format_duration};

use crate::http_client::Reply;

/// `Retry-After` is capped, because a longer wait would delay releasing machines that cost money.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

pub struct RateLimiter {
    limited: Vec<(RateLimit, Bucket)>,
    others: Bucket,
}

/// The requests that share one rate limit. A `Retry-After` delays only the requests in its bucket.
pub struct Bucket {
    gap: Duration,
    next_allowed: Mutex<Instant>,
}

impl RateLimiter {
    pub fn new(limits: &[RateLimit]) -> Self {
        let bucket = |gap| Bucket { gap, next_allowed: Mutex::new(Instant::now()) };
        let limited = limits.iter().map(|limit| (limit.clone(), bucket(limit.gap))).collect();
        Self { limited, others: bucket(Duration::ZERO) }
    }

    pub fn bucket(&self, method: &Method, path: &str) -> &Bucket {
        let applies = |limit: &RateLimit| {
            (limit.method == "*" || limit.method.eq_ignore_ascii_case(method.as_str()))
                && path.starts_with(&limit.path)
        };
        self.limited
            .iter()
            .find(|(limit, _)| applies(limit))
            .map_or(&self.others, |(_, bucket)| bucket)
    }
}

impl Bucket {
    pub fn wait_until_allowed(&self, deadline: Instant) -> Result<(), Fault> {
        loop {
            let mut next_allowed = self.next_allowed.lock();
            let now = Instant::now();
            let wait = next_allowed.saturating_duration_since(now);
            if now + wait >= deadline {
                let why = format!(
                    "the provider's rate limit allows no request for {}",
                    format_duration(wait)
                );
                return Err(Fault::Busy(why));
            }
            if wait.is_zero() {
                *next_allowed = now + self.gap;
                return Ok(());
            }
            drop(next_allowed);
            thread::sleep(wait);
        }
    }

    /// Delays the next request after a reply. The gap is measured again from the reply, because the
    /// request may have been slow to arrive.
    pub fn record_reply(&self, reply: &Reply) {
        let pause = retry_after(reply).unwrap_or_default().min(MAX_RETRY_AFTER).max(self.gap);
        let mut next_allowed = self.next_allowed.lock();
        *next_allowed = (*next_allowed).max(Instant::now() + pause);
    }
}

fn retry_after(reply: &Reply) -> Option<Duration> {
    if !matches!(reply.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
        return None;
    }
    let text = reply.headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok(),
    }
}
