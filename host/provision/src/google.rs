//! Parses Google's credential files, and exchanges them for access tokens.
//!
//! A library signs the assertions. Token requests use the same HTTP client as other requests, so
//! the same checks and limits apply.

use std::time::{Duration, Instant, SystemTime};

use itertools::Itertools;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use parking_lot::Mutex;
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
    http_client::{HttpClient, HttpRequest, Reply, secret_header},
    secrets::Secrets,
};

/// The default token endpoint. It is also the audience of every assertion, wherever that is sent.
const TOKEN_URI: &str = "https://oauth2.googleapis.com/token";
const IMPERSONATION_URL: &str = "service_account_impersonation_url";
/// The scope of the token with which a service account is impersonated.
const IAM_SCOPE: &str = "https://www.googleapis.com/auth/iam";
/// The token lifetime that is requested, and that is assumed when a reply does not state one.
const LIFETIME_SECONDS: u32 = 3600;
pub const QUOTA_HEADER: &str = "x-goog-user-project";
/// How long before its expiry a token is renewed. Google's own library uses the same margin.
const RENEWAL_MARGIN: Duration = Duration::from_secs(225);
const REMEDY: &str =
    "run `gcloud auth application-default login`, or use a new key file of a service account";

#[derive(Clone, PartialEq)]
pub struct Identity {
    auth_method: AuthMethod,
    scope: String,
    token_uri: Url,
    pub project: Option<String>,
    pub quota_project: Option<String>,
}

#[derive(Clone, PartialEq)]
enum AuthMethod {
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
    /// Parses a credential file. An error completes the sentence "the credential ...", and never
    /// quotes a secret.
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
        let auth_method = match field("type")?.as_str() {
            "service_account" => AuthMethod::ServiceAccount {
                email: field("client_email")?,
                key_id: optional("private_key_id"),
                private_key: secret("private_key")?,
            },
            "authorized_user" => AuthMethod::User {
                client_id: field("client_id")?,
                client_secret: secret("client_secret")?,
                refresh_token: secret("refresh_token")?,
            },
            "impersonated_service_account" => {
                let source = Self::from_json(&file["source_credentials"], IAM_SCOPE, secrets)
                    .map_err(|why| format!("needs source_credentials, and that entry {why}"))?;
                AuthMethod::Impersonation {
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
        let (url_field, url) = match auth_method {
            AuthMethod::Impersonation { .. } => (IMPERSONATION_URL, field(IMPERSONATION_URL)?),
            _ => ("token_uri", optional("token_uri").unwrap_or_else(|| TOKEN_URI.to_owned())),
        };
        let is_safe = |url: &Url| {
            url.scheme() == "https" || url.scheme() == "http" && address::is_loopback(url)
        };
        let token_uri = Url::parse(&url).ok().filter(is_safe);
        Ok(Self {
            auth_method,
            scope: scope.to_owned(),
            token_uri: token_uri.ok_or_else(|| format!("has a {url_field} that is not https"))?,
            project: optional("project_id"),
            quota_project: optional("quota_project_id"),
        })
    }

    /// Gets a new token from Google.
    fn token(
        &self,
        client: &HttpClient,
        secrets: &Secrets,
        deadline: Instant,
    ) -> Result<Token, Fault> {
        let request = self.token_request(client, secrets, deadline)?;
        // The fault is `Busy` even if the token request arrived, because the adapter's request has
        // not been sent.
        let reply = client.exchange(request, deadline).map_err(|fault| match fault {
            Fault::Unknown(why) => Fault::Busy(why),
            fault => fault,
        })?;
        if !reply.status.is_success() {
            return Err(self.fault_from_reply(&reply));
        }

        let no_token = || Fault::Busy("Google's reply contains no token".to_owned());
        let issued: TokenResponse = serde_json::from_slice(&reply.body).map_err(|_| no_token())?;
        secrets.add(&issued.access_token);
        let bearer = format!("Bearer {}", issued.access_token);
        let bearer = secret_header(AUTHORIZATION.as_str(), &bearer).ok_or_else(no_token)?;
        let quota = self.quota_project.iter().filter_map(|id| secret_header(QUOTA_HEADER, id));
        let lifetime = Duration::from_secs(issued.expires_in.unwrap_or(LIFETIME_SECONDS).into());
        Ok(Token {
            owner: self.clone(),
            headers: quota.chain([bearer]).collect(),
            renew_at: SystemTime::now() + lifetime.saturating_sub(RENEWAL_MARGIN),
        })
    }

    fn token_request(
        &self,
        client: &HttpClient,
        secrets: &Secrets,
        deadline: Instant,
    ) -> Result<HttpRequest, Fault> {
        let form = |fields: &[(&str, &str)]| {
            let body =
                form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
            (HeaderMap::new(), "application/x-www-form-urlencoded", body)
        };
        let (mut headers, content_type, body) = match &self.auth_method {
            AuthMethod::ServiceAccount { email, key_id, private_key } => {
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
            AuthMethod::User { client_id, client_secret, refresh_token } => form(&[
                ("grant_type", "refresh_token"),
                ("client_id", client_id),
                ("client_secret", client_secret),
                ("refresh_token", refresh_token),
            ]),
            AuthMethod::Impersonation { source, delegates } => {
                let lifetime = format!("{LIFETIME_SECONDS}s");
                let body =
                    json!({ "delegates": delegates, "scope": [self.scope], "lifetime": lifetime });
                let headers = source.token(client, secrets, deadline)?.headers;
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

    fn fault_from_reply(&self, reply: &Reply) -> Fault {
        let body: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
        // The token endpoint's errors are flat, and those of the IAM API are nested.
        let code = body["error"].as_str();
        let description = body["error_description"].as_str().or(body["error"]["message"].as_str());
        let status = reply.status.to_string();
        let details = [Some(status.as_str()), code, description].into_iter().flatten().join(": ");
        let is_temporary = matches!(reply.status.as_u16(), 408 | 429 | 500..)
            || matches!(
                code,
                Some("internal_failure" | "server_error" | "temporarily_unavailable")
            );
        if is_temporary {
            return Fault::Busy(format!("Google cannot issue a token for now ({details})"));
        }
        let remedy = if matches!(self.auth_method, AuthMethod::Impersonation { .. }) {
            "to act as a service account you need the role roles/iam.serviceAccountTokenCreator \
             on it, and the IAM Service Account Credentials API must be enabled"
        } else if description.is_some_and(|text| text.contains("short-lived token")) {
            "correct this machine's clock"
        } else if matches!(body["error_subtype"].as_str(), Some("invalid_rapt" | "rapt_required")) {
            "your organisation has ended your login session; run `gcloud auth application-default \
             login`, and use a service account's key file for runs that outlast a session"
        } else {
            REMEDY
        };
        Fault::Denied(format!("Google refused the credential ({details}); {remedy}"))
    }
}

/// The most recent token. A thread holds the lock while it renews the token, so that one renewal
/// serves all threads.
#[derive(Default)]
pub struct TokenCache(Mutex<Option<Token>>);

struct Token {
    owner: Identity,
    headers: HeaderMap,
    /// This is wall-clock time, because the wall clock keeps running while a laptop sleeps.
    renew_at: SystemTime,
}

#[derive(Deserialize)]
struct TokenResponse {
    #[serde(alias = "accessToken")]
    access_token: String,
    expires_in: Option<u32>,
}

impl TokenCache {
    pub fn headers(
        &self,
        identity: &Identity,
        client: &HttpClient,
        secrets: &Secrets,
        deadline: Instant,
    ) -> Result<HeaderMap, Fault> {
        let mut latest = self.0.lock();
        let is_usable =
            |token: &&Token| token.owner == *identity && SystemTime::now() < token.renew_at;
        if let Some(token) = latest.as_ref().filter(is_usable) {
            return Ok(token.headers.clone());
        }
        let token = identity.token(client, secrets, deadline)?;
        Ok(latest.insert(token).headers.clone())
    }

    /// Discards a token that the provider rejected, unless it has already been replaced.
    pub fn reject(&self, headers: &HeaderMap) {
        self.0.lock().take_if(|token| token.headers == *headers);
    }
}
