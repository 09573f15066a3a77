//! Google's credential files, and the tokens that they are exchanged for.
//!
//! A library signs. The requests are sent as any other is, under the same checks and limits.

use std::{
    sync::Mutex,
    time::{Duration, Instant, SystemTime},
};

use jsonwebtoken::{Algorithm, EncodingKey, Header};
use reqwest::{
    Method,
    header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue},
};
use schedhost_core::{Fault, access::Pairs};
use serde::Deserialize;
use serde_json::{Value, json};
use url::{Url, form_urlencoded};

use crate::{
    address,
    credential::secret_header,
    lock,
    secrets::Secrets,
    wire::{Letter, Reply, Wire},
};

/// Also the audience of every assertion, wherever it is sent.
const TOKEN_URI: &str = "https://oauth2.googleapis.com/token";
pub const QUOTA_HEADER: &str = "x-goog-user-project";
/// How long before its end Google's own library gives a token up.
const MARGIN: Duration = Duration::from_secs(225);
const REMEDY: &str =
    "run `gcloud auth application-default login`, or use a new key file of a service account";

#[derive(Clone, PartialEq)]
pub struct Identity {
    proof: Proof,
    scope: String,
    token_uri: Url,
    project: Option<String>,
    quota_project: Option<String>,
}

#[derive(Clone, PartialEq)]
enum Proof {
    ServiceAccount { email: String, key_id: Option<String>, private_key: String },
    User { client_id: String, client_secret: String, refresh_token: String },
}

impl Identity {
    /// An error finishes the sentence "the credential ...", and quotes no secret.
    pub fn parse(text: &str, scope: &str, secrets: &Secrets) -> Result<Self, String> {
        let file: Value = serde_json::from_str(text)
            .map_err(|error| format!("is not JSON, at line {}; {REMEDY}", error.line()))?;
        let optional =
            |name: &str| file[name].as_str().filter(|s| !s.is_empty()).map(str::to_owned);
        let field = |name: &str| optional(name).ok_or_else(|| format!("has no {name}; {REMEDY}"));
        let secret = |name: &str| field(name).inspect(|secret| secrets.add(secret));
        let proof = match field("type")?.as_str() {
            "service_account" => Proof::ServiceAccount {
                email: field("client_email")?,
                key_id: optional("private_key_id"),
                private_key: secret("private_key")?,
            },
            "authorized_user" => Proof::User {
                client_id: field("client_id")?,
                client_secret: secret("client_secret")?,
                refresh_token: secret("refresh_token")?,
            },
            other => {
                return Err(format!(
                    "is of the type {other:?}, and only service_account and authorized_user can \
                     be used; {REMEDY}"
                ));
            }
        };
        let is_safe = |url: &Url| {
            url.scheme() == "https" || url.scheme() == "http" && address::is_loopback(url)
        };
        let token_uri = Url::parse(optional("token_uri").as_deref().unwrap_or(TOKEN_URI));
        Ok(Self {
            proof,
            scope: scope.to_owned(),
            token_uri: token_uri.ok().filter(is_safe).ok_or("has a token_uri that is not https")?,
            project: optional("project_id"),
            quota_project: optional("quota_project_id"),
        })
    }

    pub fn account(&self) -> Pairs {
        let facts = [("project", &self.project), ("quota_project", &self.quota_project)];
        facts
            .into_iter()
            .filter_map(|(name, fact)| Some((name.to_owned(), fact.clone()?)))
            .collect()
    }

    fn application(&self, secrets: &Secrets) -> Result<Letter, Fault> {
        let mut form = form_urlencoded::Serializer::new(String::new());
        match &self.proof {
            Proof::ServiceAccount { email, key_id, private_key } => {
                let now = jsonwebtoken::get_current_timestamp();
                let claims = json!({
                    "iss": email, "scope": self.scope, "aud": TOKEN_URI, "iat": now, "exp": now + 3600,
                });
                let header = Header { kid: key_id.clone(), ..Header::new(Algorithm::RS256) };
                let damaged = "the private_key of the Google credential is damaged";
                let assertion = EncodingKey::from_rsa_pem(private_key.as_bytes())
                    .and_then(|key| jsonwebtoken::encode(&header, &claims, &key))
                    .map_err(|_| Fault::Denied(format!("{damaged}; {REMEDY}")))?;
                secrets.add(&assertion);
                form.append_pair("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer")
                    .append_pair("assertion", &assertion)
            }
            Proof::User { client_id, client_secret, refresh_token } => form
                .append_pair("grant_type", "refresh_token")
                .append_pair("client_id", client_id)
                .append_pair("client_secret", client_secret)
                .append_pair("refresh_token", refresh_token),
        };
        let encoding = HeaderValue::from_static("application/x-www-form-urlencoded");
        Ok(Letter {
            method: Method::POST,
            url: self.token_uri.clone(),
            headers: HeaderMap::from_iter([(CONTENT_TYPE, encoding)]),
            body: form.finish().into_bytes(),
        })
    }
}

/// The latest token. Whoever renews it keeps the others waiting, so that one renewal serves all.
#[derive(Default)]
pub struct Tokens(Mutex<Option<Token>>);

struct Token {
    owner: Identity,
    headers: HeaderMap,
    /// By the wall clock, which goes on while a laptop sleeps.
    renew_at: SystemTime,
}

#[derive(Deserialize)]
struct Issued {
    access_token: String,
    expires_in: Option<u32>,
}

impl Tokens {
    pub fn headers(
        &self,
        identity: &Identity,
        wire: &Wire,
        secrets: &Secrets,
        deadline: Instant,
    ) -> Result<HeaderMap, Fault> {
        let mut latest = lock(&self.0);
        let is_good =
            |token: &&Token| token.owner == *identity && SystemTime::now() < token.renew_at;
        if let Some(token) = latest.as_ref().filter(is_good) {
            return Ok(token.headers.clone());
        }
        let letter = identity.application(secrets)?;
        // Whatever became of this request, the adapter's own has not left.
        let reply = wire.exchange(letter, deadline).map_err(|fault| match fault {
            Fault::Unknown(why) => Fault::Busy(why),
            fault => fault,
        })?;
        if !reply.status.is_success() {
            return Err(refusal(&reply));
        }

        let nonsense = || Fault::Busy("Google's reply holds no token".to_owned());
        let issued: Issued = serde_json::from_slice(&reply.body).map_err(|_| nonsense())?;
        secrets.add(&issued.access_token);
        let bearer = format!("Bearer {}", issued.access_token);
        let bearer = secret_header(AUTHORIZATION.as_str(), &bearer).ok_or_else(nonsense)?;
        let quota = identity.quota_project.iter().filter_map(|id| secret_header(QUOTA_HEADER, id));
        let headers: HeaderMap = quota.chain([bearer]).collect();
        let life = Duration::from_secs(issued.expires_in.unwrap_or(3600).into());
        let renew_at = SystemTime::now() + life.saturating_sub(MARGIN);
        *latest = Some(Token { owner: identity.clone(), headers: headers.clone(), renew_at });
        Ok(headers)
    }

    /// Drops a token that was turned away, unless another has taken its place already.
    pub fn reject(&self, headers: &HeaderMap) {
        lock(&self.0).take_if(|token| token.headers == *headers);
    }
}

fn refusal(reply: &Reply) -> Fault {
    let body: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
    let [code, description] = ["error", "error_description"].map(|name| body[name].as_str());
    let words = [reply.status.to_string().as_str()]
        .into_iter()
        .chain(code)
        .chain(description)
        .collect::<Vec<_>>()
        .join(": ");
    let passes = matches!(reply.status.as_u16(), 408 | 429 | 500..)
        || matches!(code, Some("internal_failure" | "server_error" | "temporarily_unavailable"));
    if passes {
        return Fault::Busy(format!("Google gives no token for now ({words})"));
    }
    let is_clock = description.is_some_and(|text| text.contains("short-lived token"));
    let remedy = if is_clock { "set this machine's clock right" } else { REMEDY };
    Fault::Denied(format!("Google refused the credential ({words}); {remedy}"))
}
