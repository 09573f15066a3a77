//! Sends one HTTP request and reads its reply, without retrying or following redirects.

use std::{
    error::Error,
    io::Read,
    iter,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use reqwest::{
    Method, NoProxy, Proxy, StatusCode,
    blocking::Client,
    header::{HeaderMap, HeaderName, HeaderValue},
    redirect, retry,
};
use schedhost_core::Fault;
use url::Url;

use crate::{Variables, address, variable};

pub const MAX_BODY_BYTES: usize = 16 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// This timeout is long because Google holds a request that waits for an operation for up to two
/// minutes.
const REPLY_TIMEOUT: Duration = Duration::from_secs(150);

#[derive(Clone)]
pub struct HttpRequest {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

pub struct HttpClient {
    proxy: Option<String>,
    no_proxy: String,
    /// The client is created on first use, which never happens inside an async task.
    client: OnceLock<Result<Client, Fault>>,
}

impl HttpClient {
    pub fn new(environment: &Variables) -> Self {
        let first = |names: [&str; 2]| names.iter().find_map(|name| variable(environment, name));
        Self {
            proxy: first(["https_proxy", "HTTPS_PROXY"]).map(str::to_owned),
            no_proxy: first(["no_proxy", "NO_PROXY"]).unwrap_or_default().to_owned(),
            client: OnceLock::new(),
        }
    }

    fn build(&self) -> Result<Client, Fault> {
        // An error only means that a provider is already installed.
        #[allow(deprecated, reason = "SSH uses ring too, and aws-lc takes minutes to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut builder = Client::builder()
            .user_agent(concat!("schedhost/", env!("CARGO_PKG_VERSION")))
            .dns_resolver(Arc::new(address::Resolver))
            .connect_timeout(CONNECT_TIMEOUT)
            .redirect(redirect::Policy::none())
            .retry(retry::never())
            // Connections are not reused, because a failure on a stale one does not show whether
            // the request arrived.
            .pool_max_idle_per_host(0)
            .no_proxy();
        if let Some(proxy) = &self.proxy {
            let proxy = Proxy::https(proxy).map_err(|_| {
                Fault::Denied("HTTPS_PROXY is not a proxy's URL; correct it".into())
            })?;
            builder = builder.proxy(proxy.no_proxy(NoProxy::from_string(&self.no_proxy)));
        }
        builder
            .build()
            .map_err(|error| Fault::Denied(format!("cannot use TLS: {}", root_cause(&error))))
    }

    pub fn exchange(&self, request: HttpRequest, deadline: Instant) -> Result<Reply, Fault> {
        let HttpRequest { method, url, headers, body } = request;
        address::check(&url).map_err(|why| Fault::Denied(why.to_string()))?;
        let client = self.client.get_or_init(|| self.build()).as_ref().map_err(Fault::clone)?;
        let origin = url.origin().ascii_serialization();
        let no_reply =
            |why| Fault::Unknown(format!("no complete reply was received from {origin}: {why}"));

        let has_body =
            !body.is_empty() || [Method::POST, Method::PUT, Method::PATCH].contains(&method);
        let timeout = REPLY_TIMEOUT.min(deadline.saturating_duration_since(Instant::now()));
        let mut request = client.request(method, url).headers(headers).timeout(timeout);
        if has_body {
            // Google rejects a POST without a content length, even if the body is empty.
            request = request.header("content-length", body.len()).body(body);
        }
        let response = request.send().map_err(|error| {
            if let Some(why) = causes(&error).find(|cause| cause.is::<address::Forbidden>()) {
                Fault::Denied(why.to_string())
            } else if error.is_connect() && root_cause(&error).contains("invalid peer certificate")
            {
                // The fault is temporary, because a hotel's or a train's network can intercept TLS
                // for a while.
                Fault::Busy(format!(
                    "the certificate of {origin} is not trusted ({}), so nothing was sent; check \
                     this machine's clock and network, and if a proxy inspects TLS, add its CA to \
                     the system's certificates",
                    root_cause(&error)
                ))
            } else if error.is_connect() {
                Fault::Busy(format!("cannot connect to {origin}: {}", root_cause(&error)))
            } else {
                no_reply(root_cause(&error))
            }
        })?;

        let status = response.status();
        let headers = response.headers().clone();
        let mut body = vec![];
        let read = response.take(MAX_BODY_BYTES as u64 + 1).read_to_end(&mut body);
        if read.map_err(|error| no_reply(root_cause(&error)))? > MAX_BODY_BYTES {
            return Err(no_reply(format!("it is over the limit of {} MiB", MAX_BODY_BYTES >> 20)));
        }
        Ok(Reply { status, headers, body })
    }
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&error| error.source())
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}

/// Makes a header whose value is kept out of debug output. Returns `None` if it is not valid.
pub fn secret_header(name: &str, value: &str) -> Option<(HeaderName, HeaderValue)> {
    let mut value = HeaderValue::try_from(value).ok()?;
    value.set_sensitive(true);
    Some((name.try_into().ok()?, value))
}
