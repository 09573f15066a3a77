//! Validates a cloud adapter's replies and limits their size.
//!
//! The host must not lose track of an existing machine because of one invalid detail, so such a
//! detail is omitted and the machine is kept.

use std::{collections::BTreeMap, time::Duration};

use schedhost_core::{
    Fault, Instance, InstanceStatus, LABEL_PREFIX, Listing, Offer, Route, Timestamp,
    access::{Access, Command, Credential, Pairs, RateLimit, Scheme, Source},
};

use crate::{
    bindings::{
        cloud::{self as wit, schedhost::plugin::access},
        market,
    },
    text::sanitize,
};

/// The maximum number of offers or machines in one reply.
const MAX_ITEMS: usize = 10_000;
/// The maximum number of routes, keys or labels on one item, and of each sort of entry in an access
/// request.
const MAX_DETAILS: usize = 64;
const MAX_HANDLE_BYTES: usize = 16 << 10;
const MAX_NAME_BYTES: usize = 255;
const MAX_ACCESS_BYTES: usize = 1 << 20;

pub fn fault(fault: wit::Fault) -> Fault {
    match fault {
        wit::Fault::Unavailable(why) => Fault::Unavailable(sanitize(&why)),
        wit::Fault::Busy(why) => Fault::Busy(sanitize(&why)),
        wit::Fault::Denied(why) => Fault::Denied(sanitize(&why)),
        wit::Fault::Invalid(why) => Fault::Invalid(sanitize(&why)),
        wit::Fault::Unknown(why) => Fault::Unknown(sanitize(&why)),
    }
}

pub fn offers(offers: Vec<market::Offer>) -> Result<Vec<Offer>, String> {
    check_count(MAX_ITEMS, "offers", offers.len())?;
    let checked = |offer: market::Offer| {
        let mut offer = Offer::from(offer);
        offer.unit = offer.unit.as_deref().map(sanitize);
        offer.labels = labels(offer.labels.into_iter().collect());
        let is_valid = offer.is_valid() && !offer.id.is_empty();
        if !is_valid {
            tracing::warn!("left out the offer {:?}, which is invalid", offer.id);
        }
        is_valid.then_some(offer)
    };
    Ok(offers.into_iter().filter_map(checked).collect())
}

/// Validates a listing. Machines without schedhost's label prefix are omitted, and an invalid
/// machine is recorded as a gap.
pub fn listing(wit::Listing { instances, gaps }: wit::Listing) -> Result<Listing, String> {
    check_count(MAX_ITEMS, "machines", instances.len())?;
    let mut listing = Listing::default();
    listing.gaps.extend(gaps.iter().take(MAX_DETAILS).map(|gap| sanitize(gap)));
    for reported in
        instances.into_iter().filter(|reported| reported.label.starts_with(LABEL_PREFIX))
    {
        match instance(reported) {
            Ok(instance) => listing.instances.push(instance),
            Err(why) => listing.gaps.push(why),
        }
    }
    Ok(listing)
}

pub fn instance(reported: wit::Instance) -> Result<Instance, String> {
    let label = sanitize(&reported.label);
    if reported.handle.len() > MAX_HANDLE_BYTES {
        return Err(format!("the handle of {label:?} is over {} KiB", MAX_HANDLE_BYTES >> 10));
    }
    let route = |wit::Route { user, host, port }| {
        let is_valid = is_safe_name(&user, "._-") && is_host(&host) && port != 0;
        if !is_valid {
            tracing::warn!("left out a route to {label:?} that is not a valid user, host and port");
        }
        is_valid.then_some(Route { user, host, port })
    };
    Ok(Instance {
        id: sanitize(&reported.id),
        handle: reported.handle,
        status: match reported.status {
            wit::Status::Starting => InstanceStatus::Starting,
            wit::Status::Running => InstanceStatus::Running,
            wit::Status::Stopped => InstanceStatus::Stopped,
            wit::Status::Unreachable => InstanceStatus::Unreachable,
            wit::Status::Failed(why) => InstanceStatus::Failed(fault(why)),
            wit::Status::Gone => InstanceStatus::Gone,
        },
        routes: reported.routes.into_iter().take(MAX_DETAILS).filter_map(route).collect(),
        address: reported.address.filter(|address| is_host(address)),
        host_keys: reported.host_keys.iter().take(MAX_DETAILS).map(|key| sanitize(key)).collect(),
        price: reported.price.filter(|price| (0.0..1e9).contains(price)),
        spot: reported.spot,
        stopped_at: reported.stopped_at.map(Timestamp),
        labels: labels(reported.labels),
        label,
    })
}

pub fn access(request: access::Request) -> Result<Access, String> {
    let access::Request { origins, credential, rate_limits, commands, files } = request;
    check_count(MAX_DETAILS, "origins", origins.len())?;
    check_count(MAX_DETAILS, "rate limits", rate_limits.len())?;
    check_count(MAX_DETAILS, "commands", commands.len())?;
    check_count(MAX_DETAILS, "files", files.len())?;
    let source = |source| match source {
        access::Source::Env(name) => Source::Env(sanitize(&name)),
        access::Source::File(path) => Source::File(sanitize(&path)),
    };
    let credential = credential.map(|access::Credential { sources, scheme }| Credential {
        sources: sources.into_iter().map(source).collect(),
        scheme: match scheme {
            access::Scheme::Bearer => Scheme::Bearer,
            access::Scheme::Basic => Scheme::Basic,
            access::Scheme::Header(name) => Scheme::Header(sanitize(&name)),
            access::Scheme::GoogleOauth(scope) => Scheme::GoogleOauth(sanitize(&scope)),
        },
    });
    let limit = |access::RateLimit { method, path, gap }| RateLimit {
        method,
        path,
        gap: Duration::from_millis(gap),
    };
    let command = |access::Command { name, argv, env }| Command { name, argv, env };
    let access = Access {
        origins,
        credential,
        rate_limits: rate_limits.into_iter().map(limit).collect(),
        commands: commands.into_iter().map(command).collect(),
        files,
    };
    check_count(MAX_ACCESS_BYTES, "bytes about its access", access.to_string().len())?;
    Ok(access)
}

fn check_count(limit: usize, what: &str, count: usize) -> Result<(), String> {
    if count <= limit { Ok(()) } else { Err(format!("{count} {what}, and the limit is {limit}")) }
}

fn labels(pairs: Pairs) -> BTreeMap<String, String> {
    pairs.iter().take(MAX_DETAILS).map(|(name, value)| (sanitize(name), sanitize(value))).collect()
}

fn is_host(text: &str) -> bool {
    is_safe_name(text, "._-:")
}

/// Returns whether `text` has no special meaning on a command line or in `known_hosts`.
fn is_safe_name(text: &str, punctuation: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len())
        && !text.starts_with('-')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}
