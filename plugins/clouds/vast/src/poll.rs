//! Polls instances, and attaches our SSH key to them.

use schedhost_sdk::cloud::{Fault, Instance, Status};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::{self, Api, Reply},
    instance::{Handle, Phase, Row},
};

/// The most rows that the server returns in one page.
const PAGE_SIZE: u32 = 25;
const MAX_PAGES: usize = 400;
/// A new instance may be missing from the API for a while. It counts as gone after this many polls
/// if attaching a key finds no instance either, and after `MAX_UNSEEN_POLLS` in any case.
const MIN_UNSEEN_POLLS: u32 = 5;
const MAX_UNSEEN_POLLS: u32 = 150;
/// The host keeps polling a running instance only while it cannot log in, so the key is attached
/// again after this many polls.
const POLLS_PER_ATTACH: u32 = 6;

#[derive(Deserialize)]
struct Page {
    instances: Vec<Row>,
    next_token: Option<String>,
}

#[derive(Deserialize)]
struct Shown {
    /// The instance. The key is required, so that only an explicit null means that it is missing.
    #[serde(deserialize_with = "Option::deserialize")]
    instances: Option<Row>,
}

/// Returns the instances that match the filters, from all pages.
pub fn fetch_rows(api: Api, filters: &Value) -> Result<Vec<Row>, Fault> {
    let first = api
        .request("GET", "v1/instances/")
        .query("select_filters", filters)
        .query("order_by", json!([{ "col": "id", "dir": "asc" }]))
        .query("limit", PAGE_SIZE);
    let mut rows = Vec::new();
    let mut request = first.clone();
    for _ in 0..MAX_PAGES {
        let Page { instances, next_token } = api::send(request)?.read()?;
        rows.extend(instances);
        match next_token.filter(|token| !token.is_empty()) {
            Some(token) => request = first.clone().query("after_token", token),
            None => return Ok(rows),
        }
    }
    Err(Fault::Unknown(format!("vast.ai's list goes on past {MAX_PAGES} pages")))
}

pub struct Poller<'a> {
    pub api: Api<'a>,
    /// The user to log in as, with the key `public_key`.
    pub user: &'a str,
    pub public_key: &'a str,
}

impl Poller<'_> {
    pub fn poll(&self, mut handle: Handle) -> Result<Instance, Fault> {
        let Some(row) = self.find(&handle)? else { return self.poll_missing(handle) };
        let has_booted = handle.phase == Phase::Booted;
        if row.status(handle.phase) != Status::Running {
            handle.phase = if has_booted { Phase::Booted } else { Phase::Booting };
            return Ok(row.instance(handle, self.user));
        }
        handle.phase = Phase::Booted;
        if !has_booted {
            // sshd starts before `onstart` saves the variables, so logins wait for the next poll.
            let running = row.instance(handle, self.user);
            return Ok(Instance { status: Status::Starting, routes: Vec::new(), ..running });
        }
        handle.polls_since_attach += 1;
        if !handle.has_key || handle.polls_since_attach >= POLLS_PER_ATTACH {
            handle.polls_since_attach = 0;
            match self.attach_key(handle.id) {
                // A destroyed instance may stay listed for a while.
                Ok(reply) if reply.is_no_such_instance() => {
                    return Ok(handle.instance(Status::Unreachable));
                }
                // The key is there already, as far as we know, so a failure changes nothing.
                _ if handle.has_key => {}
                Ok(reply) if reply.text().is_some_and(|text| text.contains("already")) => {}
                reply => reply?.confirm()?,
            }
            handle.has_key = true;
        }
        Ok(row.instance(handle, self.user))
    }

    /// Finds an instance, first in the list, which has the looser rate limit, and then by its id.
    /// Either endpoint may lag, so the instance is missing only if both say so.
    fn find(&self, handle: &Handle) -> Result<Option<Row>, Fault> {
        let id = handle.id;
        let rows = fetch_rows(self.api, &json!({ "id": { "in": [id] } }));
        let listed = match rows.map(|rows| rows.into_iter().find(|row| row.id == id)) {
            conclusive @ (Ok(Some(_)) | Err(Fault::Busy(_) | Fault::Denied(_))) => {
                return conclusive;
            }
            inconclusive => inconclusive,
        };
        let request = self.api.request("GET", &format!("v0/instances/{id}/")).query("owner", "me");
        let reply = api::send(request)?;
        let shown =
            if reply.is_no_such_instance() { None } else { reply.read::<Shown>()?.instances };
        // An instance that has our key is long past any lag, so a failed list does not matter.
        if shown.is_some() || handle.has_key { Ok(shown) } else { listed }
    }

    /// Decides whether an instance that was not found is gone, or has not appeared yet.
    fn poll_missing(&self, mut handle: Handle) -> Result<Instance, Fault> {
        let is_gone = match handle.phase {
            Phase::Booting | Phase::Booted | Phase::Unseen(MAX_UNSEEN_POLLS..) => true,
            Phase::Unseen(polls) => {
                handle.phase = Phase::Unseen(polls + 1);
                polls >= MIN_UNSEEN_POLLS && self.attach_key(handle.id)?.is_no_such_instance()
            }
        };
        Ok(handle.instance(if is_gone { Status::Gone } else { Status::Starting }))
    }

    /// Attaches our key, because vast.ai rewrites `authorized_keys` and may drop the key that
    /// `onstart` added.
    fn attach_key(&self, id: u64) -> Result<Reply, Fault> {
        let request = self.api.request("POST", &format!("v0/instances/{id}/ssh/"));
        api::send(request.json(&json!({ "ssh_key": self.public_key.trim() })))
    }
}
