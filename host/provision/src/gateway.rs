//! Performs a cloud adapter's real I/O, within the limits of one grant.

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use reqwest::{
    Method, StatusCode,
    header::{HeaderMap, HeaderName, HeaderValue, LOCATION},
};
use schedhost_core::{
    Fault,
    access::{CloudIo, Credential, Output, Pairs, Request, Response, Scheme, Source},
};
use url::Url;

use crate::{
    Grant, HostPlaceholders, Variables,
    credential::{AuthKey, CredentialFinder},
    exec::CommandRunner,
    exposure::CredentialExposure,
    fallback::ExpiredKeys,
    gcloud,
    google::{Identity, QUOTA_HEADER, TokenCache},
    http_client::{HttpClient, HttpRequest, MAX_BODY_BYTES, Reply},
    rate_limit::RateLimiter,
    secrets::Secrets,
};

const MAX_REDIRECTS: usize = 5;
/// The headers that an adapter may not set. Some control who is asking, where a request goes or
/// where it ends. The others could make the provider echo a secret compressed or in pieces, which
/// redaction would miss.
const RESERVED_HEADERS: [&str; 16] = [
    "accept-charset",
    "accept-encoding",
    "authorization",
    "connection",
    "content-length",
    "cookie",
    "expect",
    "forwarded",
    "host",
    "proxy-authorization",
    "range",
    "te",
    "transfer-encoding",
    "upgrade",
    "x-forwarded-host",
    QUOTA_HEADER,
];

/// The I/O of one cloud, shared by all calls to its adapter. The methods block, so async tasks must
/// not call them.
pub struct Gateway {
    grant: Grant,
    client_env: Mutex<Arc<ClientEnv>>,
    command_runner: CommandRunner,
    rate_limiter: RateLimiter,
    tokens: TokenCache,
    expired_keys: ExpiredKeys,
    /// gcloud's project is read once, so that `gcloud config set project` moves no running job.
    gcloud_project: OnceLock<String>,
    secrets: Secrets,
}

/// An environment, and the client that follows its proxy settings.
struct ClientEnv {
    environment: Arc<Variables>,
    client: HttpClient,
}

impl ClientEnv {
    fn new(environment: Arc<Variables>) -> Arc<Self> {
        Arc::new(Self { client: HttpClient::new(&environment), environment })
    }
}

impl Gateway {
    /// Creates a gateway without reading, writing or sending anything.
    pub fn new(grant: Grant, places: HostPlaceholders, environment: Arc<Variables>) -> Self {
        Self {
            client_env: Mutex::new(ClientEnv::new(environment)),
            command_runner: CommandRunner::new(&grant, places),
            rate_limiter: RateLimiter::new(&grant.rate_limits),
            tokens: TokenCache::default(),
            expired_keys: ExpiredKeys::default(),
            gcloud_project: OnceLock::new(),
            secrets: Secrets::default(),
            grant,
        }
    }

    /// Switches to a later command's environment if a credential can be found with it. If the cloud
    /// needs no credential, the first environment is kept, because a different `DOCKER_HOST` would
    /// make every running machine appear to be gone.
    pub fn offer_environment(&self, environment: Arc<Variables>) {
        if matches!(self.key(&environment), Ok(Some(_))) {
            let mut client_env = self.client_env.lock();
            if client_env.environment != environment {
                *client_env = ClientEnv::new(environment);
            }
        }
    }

    /// Returns the credential's files that exist.
    pub fn credential_files(&self) -> Vec<PathBuf> {
        let environment = &self.client_env().environment;
        self.finder(environment).map(|finder| finder.files()).unwrap_or_default()
    }

    /// Returns the files, variables and text that would leak this cloud's credential.
    pub fn exposure(&self) -> CredentialExposure {
        let environment = &self.client_env().environment;
        let exposure_of = |credential| {
            CredentialExposure::of(credential, environment, &self.command_runner.places.folder)
        };
        self.grant.credential.as_ref().map(exposure_of).unwrap_or_default()
    }

    /// Returns the names of the variables that can hold the secret itself, whether set or not.
    pub fn credential_variables(&self) -> Vec<String> {
        let sources = self.grant.credential.iter().flat_map(|credential| &credential.sources);
        let name = |source: &Source| match source {
            Source::Env(name) => Some(name.clone()),
            Source::File(_) => None,
        };
        sources.filter_map(name).collect()
    }

    fn client_env(&self) -> Arc<ClientEnv> {
        self.client_env.lock().clone()
    }

    fn finder<'a>(&'a self, environment: &'a Variables) -> Option<CredentialFinder<'a>> {
        let credential = self.grant.credential.as_ref()?;
        Some(CredentialFinder {
            credential,
            environment,
            folder: &self.command_runner.places.folder,
        })
    }

    fn key(&self, environment: &Variables) -> Result<Option<AuthKey>, Fault> {
        self.finder(environment).map(|finder| finder.key(&self.secrets)).transpose()
    }

    /// Returns the project and the quota project. The project is looked up in the same places as in
    /// Google's libraries, with the quota project as the last resort.
    fn google_account(&self, identity: &Identity, environment: &Variables) -> Pairs {
        let Some(finder) = self.finder(environment) else { return Vec::new() };
        let configured = || {
            let known = self.gcloud_project.get().cloned();
            let project = known.or_else(|| gcloud::configured_project(&finder))?;
            Some(self.gcloud_project.get_or_init(|| project).clone())
        };
        let project = gcloud::explicit_project(&finder)
            .or_else(|| identity.project.clone())
            .or_else(configured)
            .or_else(|| identity.quota_project.clone());
        let fields = [("project", project), ("quota_project", identity.quota_project.clone())];
        fields.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
    }

    fn validate_request(
        &self,
        Request { method, url, headers, body }: Request,
    ) -> Result<HttpRequest, Fault> {
        let invalid = |why| Fault::Invalid(format!("the adapter's request was not sent: {why}"));
        let url = Url::parse(&url).map_err(|error| invalid(format!("{url:?}: {error}")))?;
        if !self.grant.covers(&url) {
            return Err(Fault::Denied(format!("the adapter is not granted {url}")));
        }
        let methods = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
        let method = (method.parse().ok().filter(|_| methods.contains(&method.as_str())))
            .ok_or_else(|| invalid(format!("{method:?} is not one of {}", methods.join(", "))))?;
        if body.len() > MAX_BODY_BYTES {
            return Err(invalid(format!("it is over the limit of {} MiB", MAX_BODY_BYTES >> 20)));
        }
        let mut valid_headers = HeaderMap::new();
        for (name, value) in headers {
            let invalid_header = || invalid(format!("it may not have this {name:?} header"));
            let name = HeaderName::try_from(&name).ok().filter(|name| !self.is_reserved(name));
            let (name, value) =
                name.zip(HeaderValue::try_from(value).ok()).ok_or_else(invalid_header)?;
            valid_headers.try_append(name, value).map_err(|_| invalid_header())?;
        }
        Ok(HttpRequest { method, url, headers: valid_headers, body })
    }

    fn is_reserved(&self, name: &HeaderName) -> bool {
        RESERVED_HEADERS.contains(&name.as_str())
            || matches!(&self.grant.credential,
                Some(Credential { scheme: Scheme::Header(key_header), .. })
                    if key_header.eq_ignore_ascii_case(name.as_str()))
    }

    /// Sends a request and follows redirects, except those after which the provider may already
    /// have acted on the request.
    fn send_with_redirects(
        &self,
        mut request: HttpRequest,
        deadline: Instant,
    ) -> Result<Reply, Fault> {
        for _ in 0..=MAX_REDIRECTS {
            let reply = self.send_authenticated(&request, deadline)?;
            let is_redirect = match reply.status.as_u16() {
                301..=303 => request.method == Method::GET || request.method == Method::HEAD,
                status => matches!(status, 307 | 308),
            };
            let location = reply.headers.get(LOCATION).filter(|_| is_redirect);
            let Some(next) = location.and_then(|to| request.url.join(to.to_str().ok()?).ok())
            else {
                return Ok(reply);
            };
            if !self.grant.covers(&next) {
                let origin = next.origin().ascii_serialization();
                let why = format!("the provider redirects to {origin}, which is not granted");
                return Err(Fault::Unknown(why));
            }
            request.url = next;
        }
        Err(Fault::Unknown(format!("the provider redirects more than {MAX_REDIRECTS} times")))
    }

    fn send_authenticated(&self, request: &HttpRequest, deadline: Instant) -> Result<Reply, Fault> {
        let ClientEnv { environment, client } = &*self.client_env();
        let send = |credential: HeaderMap| {
            let bucket = self.rate_limiter.bucket(&request.method, request.url.path());
            bucket.wait_until_allowed(deadline)?;
            let mut request = request.clone();
            request.headers.extend(credential);
            let reply = client.exchange(request, deadline)?;
            bucket.record_reply(&reply);
            Ok(reply)
        };
        match self.key(environment)? {
            None => send(HeaderMap::new()),
            Some(AuthKey::Fixed { first, fallbacks }) => {
                self.expired_keys.send(first, fallbacks, send)
            }
            Some(AuthKey::Google(identity)) => {
                let token = || self.tokens.headers(&identity, client, &self.secrets, deadline);
                let first = token()?;
                let reply = send(first.clone())?;
                if reply.status != StatusCode::UNAUTHORIZED {
                    return Ok(reply);
                }
                self.tokens.reject(&first);
                send(token()?)
            }
        }
    }
}

impl CloudIo for Gateway {
    fn send(&self, request: Request, timeout: Duration) -> Result<Response, Fault> {
        let secrets = &self.secrets;
        let reply = self.validate_request(request).and_then(|request| {
            let method = request.method.clone();
            let path = secrets.redact_text(request.url.path());
            let reply = self.send_with_redirects(request, Instant::now() + timeout)?;
            tracing::debug!("{method} {path}: {}", reply.status);
            Ok(reply)
        });
        let Reply { status, headers, body } = reply.map_err(|fault| secrets.redact_fault(fault))?;
        let headers = headers.iter().map(|(name, value)| {
            (secrets.redact_text(name.as_str()), secrets.redact_text(value.as_bytes()))
        });
        Ok(Response {
            status: status.as_u16(),
            headers: headers.collect(),
            body: secrets.redact(body),
        })
    }

    fn account(&self) -> Result<Pairs, Fault> {
        let environment = &self.client_env().environment;
        match self.key(environment) {
            Ok(Some(AuthKey::Google(identity))) => Ok(self.google_account(&identity, environment)),
            Ok(_) => Ok(Vec::new()),
            Err(fault) => Err(self.secrets.redact_fault(fault)),
        }
    }

    fn run(&self, command: &str, values: Pairs, timeout: Duration) -> Result<Output, Fault> {
        let mut environment = Variables::clone(&self.client_env().environment);
        // A program needs no key, but it may print one from a file. Loading the key registers it
        // for redaction.
        _ = self.key(&environment);
        for name in self.credential_variables() {
            environment.remove(&name);
        }
        let result = self.command_runner.run(command, &values, &environment, timeout);
        let (code, stdout, stderr) = result.map_err(|fault| self.secrets.redact_fault(fault))?;
        let stdout = self.secrets.redact_text(stdout);
        let stderr = self.secrets.redact_text(stderr);
        Ok(Output { code, stdout, stderr })
    }
}
