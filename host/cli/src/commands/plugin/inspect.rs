//! `plugin inspect` describes one plugin, and `plugin list` lists the built-ins.

use anyhow::Result;
use itertools::Itertools;
use schedhost_core::access::{Access, RateLimit};
use schedhost_sandbox::{
    AcquisitionPlugin, Cloud, Description, Error, Launcher, PlacementPlugin, Plugin, PluginKind,
    Problem, builtin, builtin_names,
};
use serde_json::{Map, Value, json};

use crate::{
    args::Format,
    output::{format::table, json, terminal::print},
};

pub fn inspect(plugin: &Plugin, settings: Vec<(String, Value)>, format: Format) -> Result<()> {
    let description = plugin.describe()?;
    // A plugin that needs settings can still be looked at without them.
    let access = match access(plugin, &settings.iter().cloned().collect()) {
        Err(Error { problem: Problem::Settings(why), .. }) if settings.is_empty() => {
            if plugin.kind() == PluginKind::Cloud { Err(why) } else { Ok(Access::default()) }
        }
        outcome => Ok(outcome?),
    };
    if format.json {
        let mut document = document(plugin, &description);
        document["access"] = access.ok().map(access_document).into();
        return Ok(json::print(&document)?);
    }

    let Description { name, version, summary, settings } = description;
    let access = access.map_or_else(
        |why| format!("access that depends on its settings, so give them with --set ({why})"),
        |access| access.to_string(),
    );
    let sort = if plugin.delegates() { ", which hands jobs to an external scheduler" } else { "" };
    let rows = [
        ("kind", format!("{}{sort}", plugin.kind())),
        ("interfaces", plugin.wit_version().to_owned()),
        ("settings", if settings.is_empty() { "none named".into() } else { settings.join(", ") }),
        ("asks for", access),
        ("trust", trust(plugin.kind()).to_owned()),
    ];
    print(format_args!("{name} {version}: {summary}"))?;
    for (label, text) in rows {
        print(format_args!("  {label:<12}{}", text.lines().join(&format!("\n  {:12}", ""))))?;
    }
    Ok(())
}

pub fn list(format: Format) -> Result<()> {
    let sandbox = schedhost_runtime::sandbox()?;
    let describe = |name| {
        let plugin = sandbox.load(name, builtin(name).unwrap_or_default())?;
        plugin.describe().map(|description| (plugin, description))
    };
    let mut plugins: Vec<_> = builtin_names().map(describe).try_collect()?;
    plugins.sort_by_key(|(plugin, _)| plugin.kind() as u8);
    if format.json {
        let plugins = plugins.iter().map(|(plugin, description)| document(plugin, description));
        return Ok(json::print(&json!({ "plugins": plugins.collect::<Value>() }))?);
    }
    let rows = plugins.into_iter().map(|(plugin, Description { name, summary, .. })| {
        [name, plugin.kind().interface().to_owned(), summary]
    });
    Ok(print(table(["NAME", "KIND", "WHAT IT DOES"], rows))?)
}

/// Checks the settings, and returns the access that the plugin asks for. A cloud adapter has no
/// cloud I/O during this call.
fn access(plugin: &Plugin, settings: &Map<String, Value>) -> Result<Access, Error> {
    match plugin.kind() {
        PluginKind::Placement => {
            PlacementPlugin::start(plugin, settings)?;
        }
        PluginKind::Acquisition => {
            AcquisitionPlugin::start(plugin, settings)?;
        }
        PluginKind::Launcher => Launcher::check(plugin, settings)?,
        PluginKind::Cloud => return Ok(Cloud::start(plugin, settings)?.terms()?.access),
    }
    Ok(Access::default())
}

fn trust(kind: PluginKind) -> &'static str {
    match kind {
        PluginKind::Placement => "it can delay and preempt your jobs",
        PluginKind::Acquisition => "it can spend your budget",
        PluginKind::Launcher => {
            "the commands that it plans run on your machines, outside the sandbox"
        }
        PluginKind::Cloud => {
            "it can do whatever you grant it, such as spend money with your account"
        }
    }
}

fn document(plugin: &Plugin, description: &Description) -> Value {
    json!({
        "name": description.name,
        "kind": plugin.kind().interface(),
        "delegates": plugin.delegates(),
        "version": description.version,
        "wit_version": plugin.wit_version(),
        "summary": description.summary,
        "settings": description.settings,
    })
}

fn access_document(Access { origins, credential, rate_limits, commands, files }: Access) -> Value {
    let limit = |RateLimit { method, path, gap }| {
        let gap_s = gap.as_secs_f64();
        json!({ "method": method, "path": path, "gap_s": gap_s })
    };
    json!({
        "origins": origins,
        "credential": credential,
        "rate_limits": rate_limits.into_iter().map(limit).collect::<Value>(),
        "commands": commands,
        "files": files.into_iter().collect::<Value>(),
    })
}
