//! Opens cloud adapters by name or config table, and checks their settings and grants.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Error, Result, bail, ensure};
use itertools::Itertools;
use schedhost_core::{CloudRules, CloudSpec};
use schedhost_daemon::admission::{CloudFacts, FindPlugin};
use schedhost_runtime::{Adapter, LabelPrefix, RenterIdentity, current_environment};
use schedhost_sandbox::{PluginKind, builtin, builtin_names};
use schedhost_spec::config::{self, suggestion, values::Period};

use crate::plugin_lookup::PluginLookup;

#[derive(Default)]
pub struct Clouds(pub BTreeMap<String, (CloudSpec, Adapter)>);

impl Clouds {
    /// Opens the project's clouds, and also the built-ins in `names`, which need no config table.
    pub fn open<'a>(
        lookup: &PluginLookup,
        names: impl IntoIterator<Item = &'a String>,
    ) -> Result<Self> {
        let mut clouds = Self::default();
        for name in lookup.project.config.clouds.keys().cloned().chain(names.into_iter().cloned()) {
            if !clouds.0.contains_key(&name) {
                clouds.add_named(lookup, &name)?;
            }
        }
        Ok(clouds)
    }

    /// Opens one of the project's clouds, or a built-in, and returns its adapter.
    pub fn add_named(&mut self, lookup: &PluginLookup, name: &str) -> Result<Adapter> {
        self.add(lookup, name, &table_of(lookup, name)?)?;
        Ok(self.0[name].1.clone())
    }

    pub fn add(&mut self, lookup: &PluginLookup, name: &str, table: &config::Cloud) -> Result<()> {
        let project = lookup.project;
        let error_at = |key: &str, error: Error| {
            if project.config.clouds.contains_key(name) {
                project.source.error(&["clouds", name, key], error).into()
            } else {
                error
            }
        };
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        ensure!(
            !name.is_empty() && name.chars().all(is_plain),
            "{name:?} is not a valid cloud name; use letters, digits, - and _"
        );
        let has_rental_name = |machine: &&String| {
            machine
                .rsplit_once('-')
                .is_some_and(|(start, n)| start == name && n.parse::<u64>().is_ok())
        };
        if let Some(machine) = project.machines.keys().find(has_rental_name) {
            let why =
                format!("machines rented from {name} have names like this; choose another name");
            bail!(project.source.error(&["machines", machine], why));
        }

        let mut settings = table.settings.clone();
        let endpoint = table.endpoint.as_ref().map(|url| url.trim().trim_end_matches('/'));
        settings.extend(endpoint.map(|url| ("endpoint".into(), url.into())));
        let plugin = lookup.find_and_check(
            table.plugin.as_deref().unwrap_or(name),
            PluginKind::Cloud,
            settings,
        );
        let mut spec = CloudSpec {
            plugin: plugin.map_err(|error| error_at("plugin", error))?,
            allow: table.allow.0.clone(),
            credential: table.credential.clone().map(|credential| credential.0),
            folder: project.folder.clone(),
            rules: rules(table).map_err(|(key, why)| error_at(key, Error::msg(why)))?,
        };
        let adapter = connect(lookup, &spec).map_err(|error| error_at("allow", error))?;
        spec.rules.peers = adapter.peers();
        project.protect_credential(name, adapter.exposure());
        self.0.insert(name.to_owned(), (spec, adapter));
        Ok(())
    }

    pub fn facts(&self) -> CloudFacts {
        let mut facts = CloudFacts::default();
        for (name, (_, adapter)) in &self.0 {
            facts.add(name, adapter);
        }
        facts
    }

    pub fn adapters(&self) -> impl Iterator<Item = &Adapter> {
        self.0.values().map(|(_, adapter)| adapter)
    }
}

/// Opens an adapter for a command's own use. Nothing is rented through it.
pub fn connect(lookup: &PluginLookup, spec: &CloudSpec) -> Result<Adapter> {
    let project = LabelPrefix::current()?.project("");
    let scratch = lookup.project.address.adapter_files();
    let renter = RenterIdentity { project, scratch, public_key: String::new() };
    Adapter::open(&lookup.plugins, spec, renter, Arc::new(current_environment()))
}

pub fn builtin_clouds() -> impl Iterator<Item = &'static str> {
    builtin_names().filter(|name| builtin(&format!("clouds/{name}")).is_some())
}

fn table_of(lookup: &PluginLookup, name: &str) -> Result<config::Cloud> {
    let tables = &lookup.project.config.clouds;
    if !tables.contains_key(name) && builtin_clouds().all(|builtin| builtin != name) {
        let known = tables.keys().cloned().chain(builtin_clouds().map(String::from)).collect_vec();
        bail!(
            "there is no cloud {name}; {}",
            suggestion(name, known.iter().map(String::as_str).unique())
        );
    }
    Ok(tables.get(name).cloned().unwrap_or_default())
}

/// Builds a cloud's rules from its table. An error holds the config key at fault and a message.
fn rules(table: &config::Cloud) -> Result<CloudRules, (&'static str, &'static str)> {
    let period = |key, given: Option<Period>, default| match given {
        Some(Period(span)) if span < Duration::from_millis(50) => Err((key, "this is too short")),
        Some(Period(span)) if span > Duration::from_secs(120 * 86400) => {
            Err((key, "the maximum is 120 days"))
        }
        _ => Ok(given.map_or(default, |period| period.0)),
    };
    let default = CloudRules::default();
    let min_reliability = table.min_reliability.map_or(default.min_reliability, |share| share.0);
    if min_reliability > 1.0 {
        return Err(("min_reliability", "this is a share from 0 to 1, such as 0.98"));
    }
    Ok(CloudRules {
        poll: period("poll", table.poll, default.poll)?,
        boot: period("boot", table.boot, default.boot)?,
        settle: period("settle", table.settle, default.settle)?,
        lost_after: period("lost_after", table.lost_after, default.lost_after)?,
        unattended: period("unattended", table.unattended, default.unattended)?,
        expiry: period("expiry", table.expiry, default.expiry)?,
        jobs_may_outlast_expiry: table.expiry.is_none(),
        keep_disk: period("keep_disk", table.keep_disk, default.keep_disk)?,
        min_bandwidth: table.min_bandwidth.map_or(default.min_bandwidth, |rate| rate.0),
        min_reliability,
        ..default
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::documented;

    #[test]
    fn the_documented_defaults_are_the_real_ones() {
        let documented: config::Cloud = documented::defaults("Cloud");
        assert!(documented.boot.is_some());
        assert_eq!(rules(&documented), rules(&config::Cloud::default()));
    }
}
