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
    /// The most that this state folder may ever spend, across all jobs, retries and restarts. With
    /// a total, `run` does not ask before it rents.
    pub total: Option<Dollars>,
    /// The most that all rented machines together may cost for an hour, at any moment.
    pub per_hour: Option<Dollars>,
    /// The most machines that may be rented at one time.
    pub machines: Option<u32>,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cloud {
    /// The cloud's adapter: a `.wasm` file, or the name of a built-in one. The default is the
    /// built-in adapter that has the cloud's name.
    pub plugin: Option<String>,
    /// The adapter's settings. `schedhost plugin inspect PLUGIN` lists them.
    pub settings: Map<String, Value>,
    /// The address of the provider's API, if it is not the usual one. It cannot change while a
    /// machine is rented there.
    pub endpoint: Option<String>,
    /// What the [adapter may reach](../concepts/plugins.md): origins such as
    /// `"https://api.example.org"`, and programs such as `"exec:docker"`. A built-in adapter is
    /// granted what it needs.
    pub allow: Many<String>,
    /// Where the cloud's key is kept, and how it is sent. A built-in adapter has a default.
    #[schemars(with = "Option<CredentialTable>")]
    pub credential: Option<Credential>,
    /// The longest time for which a machine runs jobs. By default the
    /// [expiry](../concepts/renting.md#the-expiry) is fitted to the job. A machine that costs
    /// nothing has no expiry.
    pub expiry: Option<Period>,
    /// For how long after its expiry the budget reserves money for a stopped machine's disk.
    #[schemars(extend("default" = "3d"))]
    pub keep_disk: Option<Period>,
    /// A machine stops itself after this long with no work and no contact from the scheduler. The
    /// scheduler also keeps an idle machine for at most this long.
    #[schemars(extend("default" = "15m"))]
    pub unattended: Option<Period>,
    /// How long a new machine may take to accept a login. After that, schedhost destroys it and
    /// rents another.
    #[schemars(extend("default" = "15m"))]
    pub boot: Option<Period>,
    /// How long a machine may be unreachable, while its provider's API answers, before schedhost
    /// treats it as lost.
    #[schemars(extend("default" = "5m"))]
    pub lost_after: Option<Period>,
    /// For how long schedhost looks for a machine after its order got no answer.
    #[schemars(extend("default" = "90s"))]
    pub settle: Option<Period>,
    /// The interval at which schedhost asks about a machine that is starting or being destroyed.
    /// Once in every three intervals, and at start-up, it also compares the provider's list of
    /// machines with its own records.
    #[schemars(extend("default" = "10s"))]
    pub poll: Option<Period>,
    /// The lowest reliability, from 0 to 1, that an offer may have. It applies only to offers that
    /// state one.
    #[schemars(extend("default" = 0.9))]
    pub min_reliability: Option<Amount>,
    /// The lowest bandwidth, in megabits a second, that an offer may have. It applies only to
    /// offers that state one.
    #[schemars(extend("default" = 50))]
    pub min_bandwidth: Option<Amount>,
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "CredentialTable")]
pub struct Credential(pub access::Credential);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CredentialTable {
    /// The name of the environment variable that holds the key.
    env: Option<Variable>,
    /// The file that holds the key. If `env` is given too, the environment variable is tried first.
    file: Option<String>,
    /// How the key is sent: `"bearer"`, `"basic"`, `"google-oauth"` or `"header"`. The default is
    /// `"header"` if `header` is given, and otherwise `"bearer"`.
    #[serde(rename = "as")]
    scheme: Option<String>,
    /// The name of the HTTP header in which the key is sent.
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
