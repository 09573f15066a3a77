//! The config file's `[budget]` and `[clouds.NAME]` tables.

use schedhost_core::access::{self, Scheme, Source};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    compound::Many,
    values::{Amount, Dollars, Period, Variable},
};

const GOOGLE_SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Budget {
    pub total: Option<Dollars>,
    pub per_hour: Option<Dollars>,
    pub machines: Option<u32>,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cloud {
    /// The cloud's adapter. The default is the built-in that has the cloud's name.
    pub plugin: Option<String>,
    pub settings: Map<String, Value>,
    pub endpoint: Option<String>,
    pub allow: Many<String>,
    #[schemars(with = "Option<CredentialTable>")]
    pub credential: Option<Credential>,
    pub expiry: Option<Period>,
    pub keep_disk: Option<Period>,
    pub unattended: Option<Period>,
    pub boot: Option<Period>,
    pub lost_after: Option<Period>,
    pub settle: Option<Period>,
    pub poll: Option<Period>,
    pub min_reliability: Option<Amount>,
    pub min_bandwidth: Option<Amount>,
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "CredentialTable")]
pub struct Credential(pub access::Credential);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CredentialTable {
    env: Option<Variable>,
    file: Option<String>,
    #[serde(rename = "as")]
    scheme: Option<String>,
    header: Option<String>,
}

impl TryFrom<CredentialTable> for Credential {
    type Error = String;

    fn try_from(table: CredentialTable) -> Result<Self, String> {
        let CredentialTable { env, file, scheme, header } = table;
        let sources = [env.map(|variable| Source::Env(variable.0)), file.map(Source::File)];
        let sources: Vec<_> = sources.into_iter().flatten().collect();
        if sources.is_empty() {
            return Err("say where the key is kept, in `env` or `file`; never write it here".into());
        }
        let scheme = match (scheme.as_deref(), header) {
            (None | Some("header"), Some(name)) => Scheme::Header(name),
            (None | Some("bearer"), None) => Scheme::Bearer,
            (Some("basic"), None) => Scheme::Basic,
            (Some("google-oauth"), None) => Scheme::GoogleOauth(GOOGLE_SCOPE.into()),
            _ => {
                return Err("`as` is \"bearer\", \"basic\", \"google-oauth\", \
                            or \"header\" with the header's name in `header`"
                    .into());
            }
        };
        Ok(Self(access::Credential { sources, scheme }))
    }
}
