//! The real outside, as far as one grant reaches.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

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
    Grant, Places, Variables,
    credential::{Finder, Key},
    exec::Programs,
    exposure::Exposure,
    fallback::ExpiredKeys,
    gcloud,
    google::{Identity, QUOTA_HEADER, Tokens},
    lock,
    pace::RateLimiter,
    secrets::Secrets,
    wire::{HttpRequest, MAX_BODY_BYTES, Reply, Wire},
};

const MAX_REDIRECTS: usize = 5;
/// Headers that say who asks, where a request goes or where it ends, and those that could bring
/// an echoed secret back compressed or in pieces, past the blanking.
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

/// Shared by all calls to one cloud. Its calls block, so they are not for async tasks.
pub struct Gateway {
    grant: Grant,
    surroundings: Mutex<Arc<ClientEnv>>,
    programs: Programs,
    pace: RateLimiter,
    tokens: Tokens,
    expired_keys: ExpiredKeys,
    /// gcloud's project is read once, so that `gcloud config set project` moves no running job.
    gcloud_project: OnceLock<String>,
    secrets: Secrets,
}

/// An environment, and the client that follows its proxy settings.
struct ClientEnv {
    environment: Arc<Variables>,
    wire: Wire,
}

impl ClientEnv {
    fn new(environment: Arc<Variables>) -> Arc<Self> {
        Arc::new(Self { wire: Wire::new(&environment), environment })
    }
}

impl Gateway {
    /// Reads, writes and sends nothing yet.
    pub fn new(grant: Grant, places: Places, environment: Arc<Variables>) -> Self {
        Self {
            surroundings: Mutex::new(ClientEnv::new(environment)),
            programs: Programs::new(&grant, places),
            pace: RateLimiter::new(&grant.rate_limits),
            tokens: Tokens::default(),
            expired_keys: ExpiredKeys::default(),
            gcloud_project: OnceLock::new(),
            secrets: Secrets::default(),
            grant,
        }
    }

    /// Takes up a later command's variables if they yield a credential. Where none is needed, the
    /// first stay: another `DOCKER_HOST` would make every running machine seem gone.
    pub fn offer_environment(&self, environment: Arc<Variables>) {
        if matches!(self.key(&environment), Ok(Some(_))) {
            let mut surroundings = lock(&self.surroundings);
            if surroundings.environment != environment {
                *surroundings = ClientEnv::new(environment);
            }
        }
    }

    /// Those that exist.
    pub fn credential_files(&self) -> Vec<PathBuf> {
        let environment = &self.surroundings().environment;
        self.finder(environment).map(|finder| finder.files()).unwrap_or_default()
    }

    /// Says what would give its credential away.
    pub fn exposure(&self) -> Exposure {
        let environment = &self.surroundings().environment;
        let of = |credential| Exposure::of(credential, environment, &self.programs.places.folder);
        self.grant.credential.as_ref().map(of).unwrap_or_default()
    }

    /// Those that would hold the secret itself, set or not.
    pub fn credential_variables(&self) -> Vec<String> {
        let sources = self.grant.credential.iter().flat_map(|credential| &credential.sources);
        let name = |source: &Source| match source {
            Source::Env(name) => Some(name.clone()),
            Source::File(_) => None,
        };
        sources.filter_map(name).collect()
    }

    fn surroundings(&self) -> Arc<ClientEnv> {
        lock(&self.surroundings).clone()
    }

    fn finder<'a>(&'a self, environment: &'a Variables) -> Option<Finder<'a>> {
        let credential = self.grant.credential.as_ref()?;
        Some(Finder { credential, environment, folder: &self.programs.places.folder })
    }

    fn key(&self, environment: &Variables) -> Result<Option<Key>, Fault> {
        self.finder(environment).map(|finder| finder.key(&self.secrets)).transpose()
    }

    /// The project is looked for where Google's libraries look. A quota project is the last resort.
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
        let facts = [("project", project), ("quota_project", identity.quota_project.clone())];
        facts.into_iter().filter_map(|(name, fact)| Some((name.to_owned(), fact?))).collect()
    }

    fn admit(&self, Request { method, url, headers, body }: Request) -> Result<HttpRequest, Fault> {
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
        let mut admitted = HeaderMap::new();
        for (name, value) in headers {
            let unfit = || invalid(format!("it may not have this {name:?} header"));
            let name = HeaderName::try_from(&name).ok().filter(|name| !self.is_reserved(name));
            let (name, value) = name.zip(HeaderValue::try_from(value).ok()).ok_or_else(unfit)?;
            admitted.try_append(name, value).map_err(|_| unfit())?;
        }
        Ok(HttpRequest { method, url, headers: admitted, body })
    }

    fn is_reserved(&self, name: &HeaderName) -> bool {
        RESERVED_HEADERS.contains(&name.as_str())
            || matches!(&self.grant.credential, Some(Credential { scheme: Scheme::Header(own), .. })
                if own.eq_ignore_ascii_case(name.as_str()))
    }

    /// Follows redirects, but none after which the request may have been acted on.
    fn deliver(&self, mut letter: HttpRequest, deadline: Instant) -> Result<Reply, Fault> {
        for _ in 0..=MAX_REDIRECTS {
            let reply = self.authenticated(&letter, deadline)?;
            let is_redirect = match reply.status.as_u16() {
                301..=303 => letter.method == Method::GET || letter.method == Method::HEAD,
                status => matches!(status, 307 | 308),
            };
            let location = reply.headers.get(LOCATION).filter(|_| is_redirect);
            let Some(next) = location.and_then(|to| letter.url.join(to.to_str().ok()?).ok()) else {
                return Ok(reply);
            };
            if !self.grant.covers(&next) {
                let origin = next.origin().ascii_serialization();
                let why = format!("the provider redirects to {origin}, which is not granted");
                return Err(Fault::Unknown(why));
            }
            letter.url = next;
        }
        Err(Fault::Unknown(format!("the provider redirects more than {MAX_REDIRECTS} times")))
    }

    fn authenticated(&self, letter: &HttpRequest, deadline: Instant) -> Result<Reply, Fault> {
        let ClientEnv { environment, wire } = &*self.surroundings();
        let send = |credential: HeaderMap| {
            let lane = self.pace.lane(&letter.method, letter.url.path());
            lane.wait_turn(deadline)?;
            let mut letter = letter.clone();
            letter.headers.extend(credential);
            wire.exchange(letter, deadline).inspect(|reply| lane.note(reply))
        };
        match self.key(environment)? {
            None => send(HeaderMap::new()),
            Some(Key::Fixed { first, fallbacks }) => self.expired_keys.send(first, fallbacks, send),
            Some(Key::Google(identity)) => {
                let token = || self.tokens.headers(&identity, wire, &self.secrets, deadline);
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
    fn send(&self, request: Request, patience: Duration) -> Result<Response, Fault> {
        let secrets = &self.secrets;
        let reply = self.admit(request).and_then(|letter| {
            let (method, path) = (letter.method.clone(), secrets.blank_text(letter.url.path()));
            let reply = self.deliver(letter, Instant::now() + patience)?;
            tracing::debug!("{method} {path}: {}", reply.status);
            Ok(reply)
        });
        let Reply { status, headers, body } = reply.map_err(|fault| secrets.blank_fault(fault))?;
        let headers = headers.iter().map(|(name, value)| {
            (secrets.blank_text(name.as_str()), secrets.blank_text(value.as_bytes()))
        });
        Ok(Response {
            status: status.as_u16(),
            headers: headers.collect(),
            body: secrets.blank(body),
        })
    }

    fn account(&self) -> Result<Pairs, Fault> {
        let environment = &self.surroundings().environment;
        match self.key(environment) {
            Ok(Some(Key::Google(identity))) => Ok(self.google_account(&identity, environment)),
            Ok(_) => Ok(Vec::new()),
            Err(fault) => Err(self.secrets.blank_fault(fault)),
        }
    }

    fn run(&self, command: &str, values: Pairs, patience: Duration) -> Result<Output, Fault> {
        let mut environment = Variables::clone(&self.surroundings().environment);
        // A program needs no key, but may print one from its file, so it must be known.
        _ = self.key(&environment);
        for name in self.credential_variables() {
            environment.remove(&name);
        }
        let ended = self.programs.run(command, &values, &environment, patience);
        let (code, stdout, stderr) = ended.map_err(|fault| self.secrets.blank_fault(fault))?;
        let [stdout, stderr] = [stdout, stderr].map(|bytes| self.secrets.blank_text(bytes));
        Ok(Output { code, stdout, stderr })
    }
}
