//! Rents an offer, and builds the new instance's start-up script.

use schedhost_sdk::cloud::{Endpoint, Fault, Instance, Order, Status};
use serde_json::json;

use crate::{
    api::{self, Api},
    instance::Handle,
    offers::{BID_STEPS, LOWEST_BID, SPOT_SUFFIX},
};

const HIGHEST_BID: f64 = 128.0;
/// The size limit of the start-up script. The lowest limit that vast.ai documents is 4,048.
const MAX_ONSTART_BYTES: usize = 4000;

pub fn rent(api: Api, order: &Order, default_image: &str) -> Result<Instance, Fault> {
    let id = &order.offer.id;
    let ask: u64 = (id.trim_end_matches(SPOT_SUFFIX).parse())
        .map_err(|_| Fault::Invalid(format!("`{id}` is not a valid vast.ai offer id")))?;
    let body = json!({
        "client_id": "me",
        "image": order.image.as_deref().unwrap_or(default_image),
        "disk": order.offer.disk_gb,
        "label": order.label,
        // Without a bid, the machine is rented on demand at the full price.
        "price": order.offer.spot.then(|| bid(order)).transpose()?,
        // The vendor's CLI spells the value this way.
        "runtype": "ssh_direc ssh_proxy",
        "onstart": start_up_script(order, api.0)?,
        "env": {},
        // Otherwise a machine that is taken yields a stopped instance, whose disk is billed.
        "cancel_unavail": true,
    });
    let reply = api::send(api.request("PUT", &format!("v0/asks/{ask}/")).json(&body))?;

    // A reply may name a new contract whatever its HTTP status, and even if it is a refusal.
    let Some(id) = reply.body["new_contract"].as_u64() else { return Err(reply.fault()) };
    let status = match reply.confirm() {
        Ok(()) => Status::Starting,
        Err(denied @ Fault::Denied(_)) => Status::Failed(denied),
        Err(fault) => Status::Failed(Fault::Unavailable(format!(
            "it was made but not started, as when a bid is too low; {}",
            fault.message()
        ))),
    };
    Ok(Handle::ordered(id, &order.label).instance(status))
}

fn start_up_script(order: &Order, endpoint: &Endpoint) -> Result<String, Fault> {
    let public_key = shlex::try_quote(order.public_key.trim())
        .map_err(|error| Fault::Invalid(format!("the public key cannot be sent: {error}")))?;
    let logins = compact(include_str!("onstart.sh"));
    let functions = compact(include_str!("watchdog.sh"));
    let watchdog = order.watchdog_script(&format!("vast_api='{endpoint}'\n{functions}"));
    let script = format!("public_key={public_key}\n{logins}\n{watchdog}");
    match script.len() {
        ..MAX_ONSTART_BYTES => Ok(script),
        length => Err(Fault::Invalid(format!(
            "the start-up script has {length} bytes, and must stay under {MAX_ONSTART_BYTES}"
        ))),
    }
}

/// Removes comments, blank lines and indentation from a script.
fn compact(script: &str) -> String {
    let lines = script.lines().map(str::trim_start);
    let code: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    code.join("\n")
}

/// Returns the bid, which excludes the disk. It is rounded down to keep the total within the
/// order's price.
fn bid(order: &Order) -> Result<f64, Fault> {
    let bid = ((order.price - order.offer.stopped_price) * BID_STEPS + 1e-6).floor() / BID_STEPS;
    if bid >= LOWEST_BID {
        return Ok(bid.min(HIGHEST_BID));
    }
    Err(Fault::Invalid(format!("${} an hour leaves nothing to bid, after the disk", order.price)))
}
