//! Rate limits and `Retry-After`, shared by all of an adapter's calls.

use std::{
    sync::Mutex,
    thread,
    time::{Duration, Instant, SystemTime},
};

use reqwest::{Method, StatusCode, header::RETRY_AFTER};
use schedhost_core::{Fault, access::RateLimit, brief};

use crate::{lock, wire::Reply};

/// A provider that asks for more would keep us from releasing machines that cost money.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

pub struct RateLimiter {
    limited: Vec<(RateLimit, Lane)>,
    others: Lane,
}

/// Requests of one sort. Being told to wait holds up these alone.
pub struct Lane {
    gap: Duration,
    opens: Mutex<Instant>,
}

impl RateLimiter {
    pub fn new(limits: &[RateLimit]) -> Self {
        let lane = |gap| Lane { gap, opens: Mutex::new(Instant::now()) };
        let limited = limits.iter().map(|limit| (limit.clone(), lane(limit.gap))).collect();
        Self { limited, others: lane(Duration::ZERO) }
    }

    pub fn lane(&self, method: &Method, path: &str) -> &Lane {
        let applies = |limit: &RateLimit| {
            (limit.method == "*" || limit.method.eq_ignore_ascii_case(method.as_str()))
                && path.starts_with(&limit.path)
        };
        self.limited.iter().find(|(limit, _)| applies(limit)).map_or(&self.others, |(_, lane)| lane)
    }
}

impl Lane {
    pub fn wait_turn(&self, deadline: Instant) -> Result<(), Fault> {
        loop {
            let mut opens = lock(&self.opens);
            let now = Instant::now();
            let wait = opens.saturating_duration_since(now);
            if now + wait >= deadline {
                let why = format!("the provider's rate limit leaves no turn for {}", brief(wait));
                return Err(Fault::Busy(why));
            }
            if wait.is_zero() {
                *opens = now + self.gap;
                return Ok(());
            }
            drop(opens);
            thread::sleep(wait);
        }
    }

    /// The gap counts again from the reply, as the request may have been slow to arrive.
    pub fn note(&self, reply: &Reply) {
        let pause = retry_after(reply).unwrap_or_default().min(MAX_RETRY_AFTER).max(self.gap);
        let mut opens = lock(&self.opens);
        *opens = (*opens).max(Instant::now() + pause);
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
