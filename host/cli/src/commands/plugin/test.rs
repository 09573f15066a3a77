//! `plugin test` runs the conformance suite on a plugin.

mod output;
mod provider;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    sync::{Arc, atomic::AtomicBool},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use schedhost_sandbox::{DEFAULT_PLACEMENT, PLAIN_LAUNCHER, Plugin, PluginKind, Sandbox, builtin};
use schedhost_sim::conformance::{
    BuiltinTestInputs, Report, RuleOutcome, Subject, launchers, policies,
};
use schedhost_spec::config::values::parse_setting;
use serde_json::Value;

use self::provider::{Origin, Provision};
use super::choice::Choice;
use crate::{args::Format, plugin_lookup, project::Folder, signals::Interruption};

const COMMAND: &str = "python train.py";

#[derive(Args)]
pub struct Test {
    #[command(flatten)]
    choice: Choice,
    /// An entry of every job's `params`, for a policy or a launcher
    #[arg(long = "param", alias = "params", value_name = "KEY=VALUE", value_parser = parse_setting)]
    params: Vec<(String, Value)>,
    /// The words that every test job's command begins with [default: python train.py]
    #[arg(long, value_name = "WORDS")]
    command: Option<String>,
    /// The seed for the random cases
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many random cases to run, besides the fixed ones
    #[arg(long, default_value_t = 12, value_parser = clap::value_parser!(u16))]
    cases: u16,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    provision: Provision,
}

impl Test {
    pub async fn run(self, project: Option<&Path>) -> Result<ExitCode> {
        let name = self.choice.plugin.clone();
        let format = self.format;
        let seed = self.seed;
        let in_project = Folder::locate(project)?.0.join(&name);
        let bytes = plugin_lookup::read_code(&name, &in_project)?;
        let sandbox = schedhost_runtime::sandbox()?;
        let plugin = sandbox.load(&name, &bytes)?;
        let kind = plugin.kind();
        let description = plugin.describe()?;

        let origin = Origin {
            file: [PathBuf::from(&name), in_project].into_iter().find(|path| path.is_file()),
            is_builtin: builtin(&description.name).is_some_and(|own| *own == *bytes),
            shipped: BuiltinTestInputs::with(kind, &description.name),
        };
        let interruption = Interruption::default();
        if self.provision.makes_machines() {
            interruption.watch("stopping, and destroying what the test has made")?;
        }
        let interrupted = interruption.flag();
        let run_suite = move || self.run_suite(&sandbox, plugin, &origin, interrupted);
        let report = tokio::task::spawn_blocking(run_suite).await??;
        output::print(&description, kind, seed, &report, format)?;
        Ok(ExitCode::from(match report.count(RuleOutcome::Failed) {
            0 if report.blockers.is_empty() => 0,
            0 => 2,
            _ => 1,
        }))
    }

    fn run_suite(
        self,
        sandbox: &Sandbox,
        plugin: Plugin,
        origin: &Origin,
        interrupted: Arc<AtomicBool>,
    ) -> Result<Report> {
        let kind = plugin.kind();
        let BuiltinTestInputs { params, command, .. } = origin.shipped;
        let line = self.command.as_deref().or(command).unwrap_or(COMMAND);
        let command = shlex::split(line).filter(|words| !words.is_empty());
        let params =
            params.iter().flat_map(|(key, value)| parse_setting(&format!("{key}={value}")));
        let subject = Subject {
            plugin,
            settings: self.choice.settings.into_iter().collect(),
            params: params.chain(self.params).collect(),
            command: command.context("--command needs a program, and its quotes closed")?,
            seed: self.seed,
            cases: self.cases.into(),
        };
        ensure!(
            kind == PluginKind::Cloud || self.provision.is_empty(),
            "this is a {kind}, and only a cloud adapter is tested against a provider or a recording"
        );
        let load = |name| sandbox.load(name, builtin(name).unwrap_or_default());
        Ok(match kind {
            PluginKind::Placement => policies::test(&subject, &subject.plugin)?,
            PluginKind::Acquisition => policies::test(&subject, &load(DEFAULT_PLACEMENT)?)?,
            PluginKind::Launcher => launchers::test(&subject, &load(PLAIN_LAUNCHER)?)?,
            PluginKind::Cloud => self.provision.test(subject, origin, interrupted)?,
        })
    }
}
