//! Sets up the provider that answers a cloud adapter under test. Without `--live`, nothing beyond
//! this machine is contacted.

use std::{
    path::{self, Path, PathBuf},
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use schedhost_compat::read_with_limit;
use schedhost_core::{
    LABEL_PREFIX,
    access::{Access, CloudIo, Credential, Scheme, Source},
};
use schedhost_provision::{Consent, Gateway, Grant, GrantError, HostPlaceholders, Variables};
use schedhost_sandbox::Cloud;
use schedhost_sim::conformance::{
    BuiltinTestInputs, Report, Subject,
    clouds::{self, Live, Provider, Recording},
};
use schedhost_spec::config::values::Period;
use serde_json::Value;
use tempfile::TempDir;
use url::Url;

use crate::{
    output::terminal::{say, warn},
    output_file::{OutputFile, OutputKind},
};

const MAX_FILE_BYTES: u64 = 64 << 20;
/// A variable that holds a key which no provider has given out.
const MADE_UP_KEY: (&str, &str) = ("SCHEDHOST_MADE_UP_KEY", "a-key-that-schedhost-made-up");

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "For a cloud adapter")]
pub struct Provision {
    /// Replay this recording [default: FILE.recording.json beside FILE.wasm, or a built-in
    /// adapter's own]
    #[arg(long, value_name = "FILE", conflicts_with = "provider")]
    recording: Option<PathBuf>,
    #[command(flatten)]
    provider: Reach,
    /// Write a recording of the provider's replies, without secrets
    #[arg(long, value_name = "FILE", requires = "provider")]
    record: Option<PathBuf>,
    /// Replace the recording's file even if it is not an earlier recording
    #[arg(long, requires = "record")]
    force: bool,
    /// The environment variable that holds the provider's key
    #[arg(long, value_name = "NAME", requires = "provider", conflicts_with = "key_file")]
    key_env: Option<String>,
    /// The file that holds the provider's key
    #[arg(long, value_name = "FILE", requires = "provider")]
    key_file: Option<PathBuf>,
    /// A further origin, or exec:PROGRAM, that an adapter which is not built in may use
    #[arg(long, value_name = "WHAT", requires = "live")]
    allow: Vec<String>,
    /// How long a machine may take to start or be destroyed [default: 30s, or 15m with --live]
    #[arg(long, value_name = "TIME", requires = "provider", value_parser = time)]
    patience: Option<Duration>,
}

#[derive(Args, Default, PartialEq)]
#[group(id = "provider")]
struct Reach {
    /// Create two machines at this server, which must be on loopback unless --live is given
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// Use the real provider, or run the adapter's programs. This may cost money
    #[arg(long)]
    live: bool,
}

/// Where the plugin came from.
pub struct Origin {
    pub file: Option<PathBuf>,
    /// Whether the plugin's bytes equal a built-in's, so that it gets that built-in's grant.
    pub is_builtin: bool,
    pub shipped: BuiltinTestInputs,
}

impl Provision {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn makes_machines(&self) -> bool {
        self.provider != Reach::default()
    }

    pub fn test(
        &self,
        mut subject: Subject,
        origin: &Origin,
        interrupted: Arc<AtomicBool>,
    ) -> Result<Report> {
        if !self.makes_machines() {
            let recording = self.recording(origin)?;
            let recorded = recording.iter().flat_map(|recording| recording.settings.clone());
            subject.settings = recorded.chain(subject.settings).collect();
            let provider = recording.map(Box::new).map_or(Provider::Nobody, Provider::Recorded);
            return Ok(clouds::test(&subject, provider)?.0);
        }

        let endpoint = self.provider.endpoint.as_ref().map(|url| url.trim().trim_end_matches('/'));
        subject.settings.extend(endpoint.map(|url| ("endpoint".into(), url.into())));
        // The path is checked first, so that a bad one costs no machines.
        let output_file = |path| OutputFile::new(path, OutputKind::Recording, &[], self.force);
        let output = self.record.as_deref().map(output_file).transpose()?;
        let folder = TempDir::with_prefix("schedhost-")?;
        let live = self.connect(&subject, origin, folder.path(), interrupted)?;
        let (report, recording) = clouds::test(&subject, Provider::Live(live))?;
        match (output, recording) {
            (Some(output), Some(recording)) => {
                output.write(recording.write()?.as_bytes())?;
                say(format_args!("wrote {}; read it before you share it", output.path().display()));
            }
            (Some(_), None) => warn("the test did not come to its end, so nothing is recorded"),
            (None, _) => {}
        }
        Ok(report)
    }

    fn recording(&self, origin: &Origin) -> Result<Option<Recording>> {
        let beside = origin.file.as_ref().map(|file| file.with_extension("recording.json"));
        let (name, text) = match self.recording.clone().or(beside.filter(|path| path.is_file())) {
            Some(path) => (path.display().to_string(), read(&path)?),
            None if let Some(text) = origin.shipped.recording => {
                ("the shipped file".into(), text.into())
            }
            None => return Ok(None),
        };
        let unusable = |why| anyhow!("{name} is no recording: {why}; --record makes one");
        Recording::read(&text).map(Some).map_err(unusable)
    }

    fn connect(
        &self,
        subject: &Subject,
        origin: &Origin,
        folder: &Path,
        interrupted: Arc<AtomicBool>,
    ) -> Result<Live> {
        let Reach { endpoint, live } = &self.provider;
        let access = Cloud::start(&subject.plugin, &subject.settings)?.terms()?.access;
        let mut allow = Vec::from_iter(self.allow.iter().chain(endpoint).cloned());
        if !live {
            self.check_is_local(&access)?;
            allow.extend(access.origins.iter().cloned());
        }

        let tag = format!("{:08x}", fastrand::u32(..));
        let mut environment = schedhost_runtime::current_environment();
        if !live {
            // A test on loopback gets only the key's variable, so that above all it uses no proxy.
            environment.retain(|name, _| Some(name) == self.key_env.as_ref());
        }
        environment.insert(MADE_UP_KEY.0.into(), MADE_UP_KEY.1.into());
        let open = |source: Option<Source>| {
            let asked = access.credential.as_ref().zip(source);
            let credential = asked.map(|(requested, source)| Credential {
                sources: vec![source],
                scheme: requested.scheme.clone(),
            });
            let is_builtin = origin.is_builtin;
            let credential = credential.as_ref();
            let grant =
                Grant::new(access.clone(), Consent { is_builtin, allow: &allow, credential });
            let project = format!("{LABEL_PREFIX}test-{tag}");
            let places =
                HostPlaceholders { project, files: folder.join("files"), folder: folder.into() };
            let environment = Arc::new(Variables::clone(&environment));
            let gateway = Gateway::new(grant.map_err(refusal)?, places, environment);
            anyhow::Ok(Arc::new(gateway) as Arc<dyn CloudIo>)
        };

        let file = self.key_file.as_deref().map(path::absolute).transpose()?;
        let given = (self.key_env.clone().map(Source::Env))
            .or(file.map(|path| Source::File(path.display().to_string())));
        // The user's real key goes to a fake provider only if a flag names that key.
        let made_up = || Source::Env(MADE_UP_KEY.0.into());
        let cloud_io = open(given.or((!live).then(made_up)))?;
        // The host itself would refuse a made-up Google credentials file, so none is tried.
        let takes_any_text = access.credential.is_some() && !is_google(&access);
        let wrong_key_io = takes_any_text.then(|| open(Some(made_up()))).transpose()?;
        if *live {
            warn(format_args!(
                "this makes two real machines, labelled {LABEL_PREFIX}test-{tag}-*, and may cost money"
            ));
        }
        Ok(Live {
            cloud_io,
            wrong_key_io,
            tag,
            now: schedhost_runtime::now(),
            watchdog: schedhost_fleet::watchdog,
            timeout: self.patience.unwrap_or(Duration::from_secs(if *live { 900 } else { 30 })),
            interrupted,
        })
    }

    fn check_is_local(&self, access: &Access) -> Result<()> {
        const REMEDY: &str = "add --live if you mean that, which may cost money";
        if let Some(origin) = access.origins.iter().find(|origin| !is_loopback(origin)) {
            bail!("the adapter would contact {origin:?}, which is not on loopback; {REMEDY}");
        }
        ensure!(access.commands.is_empty(), "the adapter would run programs here; {REMEDY}");
        if is_google(access) {
            let file = self.key_file.as_deref().context(
                "the adapter needs a Google credentials file; give the stand-in's with --key-file",
            )?;
            let key_json: Value = serde_json::from_str(&read(file)?).unwrap_or_default();
            let is_local = |url: &Value| url.as_str().is_some_and(is_loopback);
            let stays_local = match key_json["type"].as_str() {
                Some("impersonated_service_account") => {
                    let source = &key_json["source_credentials"];
                    is_local(&key_json["service_account_impersonation_url"])
                        && source["type"] != key_json["type"]
                        && is_local(&source["token_uri"])
                }
                _ => is_local(&key_json["token_uri"]),
            };
            ensure!(
                stays_local,
                "{} has no token_uri on loopback, so Google would be asked for a token; {REMEDY}",
                file.display()
            );
        }
        Ok(())
    }
}

fn time(text: &str) -> Result<Duration, String> {
    text.parse().map(|Period(span)| span)
}

fn is_loopback(url: &str) -> bool {
    Url::parse(url).is_ok_and(|url| schedhost_provision::is_loopback(&url))
}

fn is_google(access: &Access) -> bool {
    matches!(access.credential, Some(Credential { scheme: Scheme::GoogleOauth(_), .. }))
}

/// Turns a refusal into an error whose remedy names this command's flags, not config keys.
fn refusal(refusal: GrantError) -> anyhow::Error {
    match refusal {
        GrantError::NotAllowed { missing, .. } => {
            anyhow!("the adapter asks for {missing}; if you trust it, name each with --allow")
        }
        GrantError::NoCredential(asked, _) => {
            anyhow!("the adapter asks for {asked}; if you trust it, give --key-env or --key-file")
        }
        other => anyhow!("the adapter {other}"),
    }
}

fn read(path: &Path) -> Result<String> {
    let name = path.display();
    let limit = MAX_FILE_BYTES >> 20;
    let bytes =
        read_with_limit(path, MAX_FILE_BYTES).with_context(|| format!("cannot read {name}"))?;
    let bytes = bytes.with_context(|| format!("{name} is over {limit} MiB"))?;
    String::from_utf8(bytes).with_context(|| format!("cannot read {name}"))
}
