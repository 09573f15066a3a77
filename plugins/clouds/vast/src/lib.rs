//! The adapter for vast.ai.

mod api;
mod create;
mod gpu_names;
mod instance;
mod limits;
mod offers;
mod poll;
mod search;
mod settings;
#[cfg(test)]
mod tests;

use schedhost_sdk::{
    Offer, Timestamp,
    cloud::{
        Access, Cloud, Credential, Fault, Instance, LABEL_PREFIX, Listing, Order, Query, Scheme,
        Source, Terms, unpack,
    },
};
use serde_json::json;

use crate::{instance::Handle, poll::Poller, search::Search, settings::Vast};

/// The files that may hold the key, in the order in which the vendor's own CLI searches them.
const KEY_FILES: [&str; 5] = [
    "$XDG_CONFIG_HOME/vastai/vast_tfa_key",
    "$XDG_CONFIG_HOME/vastai/vast_api_key",
    "~/.config/vastai/vast_tfa_key",
    "~/.config/vastai/vast_api_key",
    "~/.vast_api_key",
];

/// The published minimum gaps between requests, in seconds, by method and path.
const RATE_LIMITS: [(&str, &str, f64); 5] = [
    ("POST", "/api/v0/bundles/", 6.0),
    ("PUT", "/api/v0/asks/", 4.5),
    ("GET", "/api/v1/instances/", 1.0),
    ("GET", "/api/v0/instances/", 2.0),
    ("DELETE", "/api/v0/instances/", 3.0),
];
/// The gaps are widened by this factor, because requests may arrive closer together than they left.
const RATE_MARGIN: f64 = 1.1;

impl Cloud for Vast {
    fn terms(&self) -> Terms {
        let files = KEY_FILES.map(|path| Source::File(path.into()));
        let sources = [Source::Env("VAST_API_KEY".into())].into_iter().chain(files).collect();
        let limit = |(method, path, gap)| self.pace.limit(method, path, RATE_MARGIN * gap);
        let access = Access {
            origins: vec![self.endpoint.to_string()],
            credential: Some(Credential { sources, scheme: Scheme::Bearer }),
            rate_limits: RATE_LIMITS.map(limit).into(),
            ..Access::default()
        };
        Terms { access, peers: false }
    }

    fn offers(&self, query: &Query) -> Result<Vec<Offer>, Fault> {
        Search::new(self, query)?.run()
    }

    fn create(&self, order: &Order) -> Result<Instance, Fault> {
        create::rent(self.api(), order, &self.image)
    }

    fn poll(&self, handle: &str, public_key: &str) -> Result<Instance, Fault> {
        Poller { api: self.api(), user: &self.user, public_key }.poll(unpack(handle)?)
    }

    fn list(&self) -> Result<Listing, Fault> {
        // The server cannot filter on the beginning of a label.
        let rows = poll::fetch_rows(self.api(), &json!({}))?;
        let ours = rows.iter().filter(|row| row.label().starts_with(LABEL_PREFIX));
        let instances = ours.map(|row| row.instance(Handle::listed(row), &self.user)).collect();
        Ok(Listing { instances, gaps: Vec::new() })
    }

    /// Starts a stopped instance. The host gives the watchdog its new expiry after logging in.
    fn start(&self, handle: &str, _: Timestamp, _: Option<Timestamp>) -> Result<(), Fault> {
        let Handle { id, .. } = unpack(handle)?;
        let request = self.api().request("PUT", &format!("v0/instances/{id}/"));
        api::send(request.json(&json!({ "state": "running" })))?.confirm()
    }

    fn destroy(&self, handle: &str) -> Result<(), Fault> {
        let Handle { id, .. } = unpack(handle)?;
        let request = self.api().request("DELETE", &format!("v0/instances/{id}/"));
        let reply = api::send(request.json(&json!({})))?;
        if reply.is_no_such_instance() { Ok(()) } else { reply.confirm() }
    }
}

schedhost_sdk::export_cloud!(Vast);
