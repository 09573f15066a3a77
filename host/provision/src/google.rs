//! Google's credential files, and the tokens that they are exchanged for.
//!
//! A library signs. The requests are sent as any other is, under the same checks and limits.

use std::{
    sync::Mutex,
    time::{Duration, Instant, SystemTime},
};

use itertools::Itertools;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use reqwest::{
    Method,
    header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue},
};
use schedhost_core::Fault;
use serde::Deserialize;
use serde_json::{Value, json};
use url::{Url, form_urlencoded};

use crate::{
    address,
    credential::secret_header,
    lock,
    secrets::Secrets,
    wire::{HttpRequest, Reply, Wire},
};

/// Also the audience of every assertion, wherever it is sent.
const TOKEN_URI: &str = "https://oauth2.googleapis.com/token";
const IMPERSONATION_URL: &str = "service_account_impersonation_url";
/// The scope of the token with which a service account is impersonated.
const IAM_SCOPE: &str = "https://www.googleapis.com/auth/iam";
/// What is asked for, and assumed of a token whose reply gives no duration.
const LIFETIME_SECONDS: u32 = 3600;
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
    pub project: Option<String>,
    pub quota_project: Option<String>,
}

#[derive(Clone, PartialEq)]
enum Proof {
    ServiceAccount {
        email: String,
        key_id: Option<String>,
        private_key: String,
    },
    User {
        client_id: String,
        client_secret: String,
        refresh_token: String,
    },
    /// `source` acts as a service account, through the chain of `delegates`.
    Impersonation {
        source: Box<Identity>,
        delegates: Value,
    },
}

impl Identity {
    /// An error finishes the sentence "the credential ...", and quotes no secret.
    pub fn parse(text: &str, scope: &str, secrets: &Secrets) -> Result<Self, String> {
        let file: Value = serde_json::from_str(text)
            .map_err(|error| format!("is not JSON, at line {}; {REMEDY}", error.line()))?;
        Self::from_json(&file, scope, secrets)
    }

    fn from_json(file: &Value, scope: &str, secrets: &Secrets) -> Result<Self, String> {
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
            "impersonated_service_account" => {
                let source = Self::from_json(&file["source_credentials"], IAM_SCOPE, secrets)
                    .map_err(|why| format!("needs source_credentials, and that entry {why}"))?;
                Proof::Impersonation {
                    source: Box::new(source),
                    delegates: file["delegates"].clone(),
                }
            }
            other => {
                return Err(format!(
                    "is of the type {other:?}, and only service_account, authorized_user and \
                     impersonated_service_account can be used; {REMEDY}"
                ));
            }
        };
        let (url_field, url) = match proof {
            Proof::Impersonation { .. } => (IMPERSONATION_URL, field(IMPERSONATION_URL)?),
            _ => ("token_uri", optional("token_uri").unwrap_or_else(|| TOKEN_URI.to_owned())),
        };
        let is_safe = |url: &Url| {
            url.scheme() == "https" || url.scheme() == "http" && address::is_loopback(url)
        };
        let token_uri = Url::parse(&url).ok().filter(is_safe);
        Ok(Self {
            proof,
            scope: scope.to_owned(),
            token_uri: token_uri.ok_or_else(|| format!("has a {url_field} that is not https"))?,
            project: optional("project_id"),
            quota_project: optional("quota_project_id"),
        })
    }

    /// Gets a new token from Google.
    fn token(&self, wire: &Wire, secrets: &Secrets, deadline: Instant) -> Result<Token, Fault> {
        let letter = self.token_request(wire, secrets, deadline)?;
        // Whatever became of this request, the adapter's own has not left.
        let reply = wire.exchange(letter, deadline).map_err(|fault| match fault {
            Fault::Unknown(why) => Fault::Busy(why),
            fault => fault,
        })?;
        if !reply.status.is_success() {
            return Err(self.refusal(&reply));
        }

        let nonsense = || Fault::Busy("Google's reply holds no token".to_owned());
        let issued: Issued = serde_json::from_slice(&reply.body).map_err(|_| nonsense())?;
        secrets.add(&issued.access_token);
        let bearer = format!("Bearer {}", issued.access_token);
        let bearer = secret_header(AUTHORIZATION.as_str(), &bearer).ok_or_else(nonsense)?;
        let quota = self.quota_project.iter().filter_map(|id| secret_header(QUOTA_HEADER, id));
        let life = Duration::from_secs(issued.expires_in.unwrap_or(LIFETIME_SECONDS).into());
        Ok(Token {
            owner: self.clone(),
            headers: quota.chain([bearer]).collect(),
            renew_at: SystemTime::now() + life.saturating_sub(MARGIN),
        })
    }

    fn token_request(
        &self,
        wire: &Wire,
        secrets: &Secrets,
        deadline: Instant,
    ) -> Result<HttpRequest, Fault> {
        let form = |fields: &[(&str, &str)]| {
            let body =
                form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
            (HeaderMap::new(), "application/x-www-form-urlencoded", body)
        };
        let (mut headers, content_type, body) = match &self.proof {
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
                form(&[
                    ("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"),
                    ("assertion", &assertion),
                ])
            }
            Proof::User { client_id, client_secret, refresh_token } => form(&[
                ("grant_type", "refresh_token"),
                ("client_id", client_id),
                ("client_secret", client_secret),
                ("refresh_token", refresh_token),
            ]),
            Proof::Impersonation { source, delegates } => {
                let lifetime = format!("{LIFETIME_SECONDS}s");
                let body =
                    json!({ "delegates": delegates, "scope": [self.scope], "lifetime": lifetime });
                let headers = source.token(wire, secrets, deadline)?.headers;
                (headers, "application/json", body.to_string())
            }
        };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        Ok(HttpRequest {
            method: Method::POST,
            url: self.token_uri.clone(),
            headers,
            body: body.into(),
        })
    }

    fn refusal(&self, reply: &Reply) -> Fault {
        let body: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
        // The token endpoint's errors are flat, and those of the IAM API are nested.
        let code = body["error"].as_str();
        let description = body["error_description"].as_str().or(body["error"]["message"].as_str());
        let status = reply.status.to_string();
        let words = [Some(status.as_str()), code, description].into_iter().flatten().join(": ");
        let is_temporary = matches!(reply.status.as_u16(), 408 | 429 | 500..)
            || matches!(
                code,
                Some("internal_failure" | "server_error" | "temporarily_unavailable")
            );
        if is_temporary {
            return Fault::Busy(format!("Google gives no token for now ({words})"));
        }
        let remedy = if matches!(self.proof, Proof::Impersonation { .. }) {
            "to act as a service account you need the role roles/iam.serviceAccountTokenCreator \
             on it, and the IAM Service Account Credentials API must be enabled"
        } else if description.is_some_and(|text| text.contains("short-lived token")) {
            "set this machine's clock right"
        } else if matches!(body["error_subtype"].as_str(), Some("invalid_rapt" | "rapt_required")) {
            "your organisation has ended your login session; run `gcloud auth application-default \
             login`, and use a service account's key file for runs that outlast a session"
        } else {
            REMEDY
        };
        Fault::Denied(format!("Google refused the credential ({words}); {remedy}"))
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
    #[serde(alias = "accessToken")]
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
        Ok(latest.insert(identity.token(wire, secrets, deadline)?).headers.clone())
    }

    /// Drops a token that was turned away, unless another has taken its place already.
    pub fn reject(&self, headers: &HeaderMap) {
        lock(&self.0).take_if(|token| token.headers == *headers);
    }
}
