//! Finding instances, and giving them our key.

use schedhost_sdk::cloud::{Fault, Instance, Status};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Vast,
    api::{self, Reply},
    instance::{Handle, Phase, Row},
};

/// The most that the server gives.
const PAGE_SIZE: u32 = 25;
const MOST_PAGES: usize = 400;
/// A new instance may be in no view for a while. It is gone after this many looks if it cannot be
/// given a key either, and after `MOST_LOOKS` in any case.
const FEWEST_LOOKS: u32 = 5;
const MOST_LOOKS: u32 = 150;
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
    /// Only a null says that it is missing: the key itself is required.
    #[serde(deserialize_with = "Option::deserialize")]
    instances: Option<Row>,
}

impl Vast {
    pub fn look(&self, mut handle: Handle, public_key: &str) -> Result<Instance, Fault> {
        let Some(row) = self.find(&handle)? else { return self.missing(handle, public_key) };
        let has_booted = handle.phase == Phase::Booted;
        if row.status(handle.phase) != Status::Running {
            handle.phase = if has_booted { Phase::Booted } else { Phase::Booting };
            return Ok(row.instance(handle, &self.user));
        }
        handle.phase = Phase::Booted;
        if !has_booted {
            // sshd starts before `onstart`, which gets until the next poll to save the variables.
            let running = row.instance(handle, &self.user);
            return Ok(Instance { status: Status::Starting, routes: Vec::new(), ..running });
        }
        handle.polls_since_attach += 1;
        if !handle.has_key || handle.polls_since_attach >= POLLS_PER_ATTACH {
            handle.polls_since_attach = 0;
            match self.attach(handle.id, public_key) {
                // A destroyed instance may stay in view for a while.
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
        Ok(row.instance(handle, &self.user))
    }

    /// From all pages.
    pub fn rows(&self, filters: &Value) -> Result<Vec<Row>, Fault> {
        let first = (self.request("GET", "v1/instances/"))
            .query("select_filters", filters)
            .query("order_by", json!([{ "col": "id", "dir": "asc" }]))
            .query("limit", PAGE_SIZE);
        let (mut rows, mut request) = (Vec::new(), first.clone());
        for _ in 0..MOST_PAGES {
            let Page { instances, next_token } = api::send(request)?.read()?;
            rows.extend(instances);
            match next_token.filter(|token| !token.is_empty()) {
                Some(token) => request = first.clone().query("after_token", token),
                None => return Ok(rows),
            }
        }
        Err(Fault::Unknown(format!("vast.ai's list goes on past {MOST_PAGES} pages")))
    }

    /// The list has the looser rate limit. But either view may lag, so it takes both to deny it.
    fn find(&self, handle: &Handle) -> Result<Option<Row>, Fault> {
        let id = handle.id;
        let rows = self.rows(&json!({ "id": { "in": [id] } }));
        let listed = match rows.map(|rows| rows.into_iter().find(|row| row.id == id)) {
            settled @ (Ok(Some(_)) | Err(Fault::Busy(_) | Fault::Denied(_))) => return settled,
            unsettled => unsettled,
        };
        let request = self.request("GET", &format!("v0/instances/{id}/")).query("owner", "me");
        let reply = api::send(request)?;
        let shown =
            if reply.is_no_such_instance() { None } else { reply.read::<Shown>()?.instances };
        // One that we have given a key is long past any lag.
        if shown.is_some() || handle.has_key { Ok(shown) } else { listed }
    }

    fn missing(&self, mut handle: Handle, public_key: &str) -> Result<Instance, Fault> {
        let is_gone = match handle.phase {
            Phase::Booting | Phase::Booted | Phase::Unseen(MOST_LOOKS..) => true,
            Phase::Unseen(looks) => {
                handle.phase = Phase::Unseen(looks + 1);
                looks >= FEWEST_LOOKS && self.attach(handle.id, public_key)?.is_no_such_instance()
            }
        };
        Ok(handle.instance(if is_gone { Status::Gone } else { Status::Starting }))
    }

    /// vast.ai rewrites `authorized_keys`, so the key that `onstart` put there may not last.
    fn attach(&self, id: u64, public_key: &str) -> Result<Reply, Fault> {
        let request = self.request("POST", &format!("v0/instances/{id}/ssh/"));
        api::send(request.json(&json!({ "ssh_key": public_key.trim() })))
    }
}
