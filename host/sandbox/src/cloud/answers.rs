//! A cloud adapter's answers, bounded and checked.
//!
//! A machine that exists must not be lost over a detail, so a bad detail is only left out.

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
    guest::tame,
};

/// Of offers, or of machines.
const MAX_ITEMS: usize = 10_000;
/// Of one item's routes, keys or labels, or of one sort of access.
const MAX_DETAILS: usize = 64;
const MAX_HANDLE_BYTES: usize = 16 << 10;
const MAX_NAME_BYTES: usize = 255;
const MAX_ACCESS_BYTES: usize = 1 << 20;

pub fn fault(fault: wit::Fault) -> Fault {
    match fault {
        wit::Fault::Unavailable(why) => Fault::Unavailable(tame(&why)),
        wit::Fault::Busy(why) => Fault::Busy(tame(&why)),
        wit::Fault::Denied(why) => Fault::Denied(tame(&why)),
        wit::Fault::Invalid(why) => Fault::Invalid(tame(&why)),
        wit::Fault::Unknown(why) => Fault::Unknown(tame(&why)),
    }
}

pub fn offers(offers: Vec<market::Offer>) -> Result<Vec<Offer>, String> {
    at_most(MAX_ITEMS, "offers", offers.len())?;
    let checked = |offer: market::Offer| {
        let mut offer = Offer::from(offer);
        offer.unit = offer.unit.as_deref().map(tame);
        offer.labels = labels(offer.labels.into_iter().collect());
        let is_fit = offer.is_sound() && !offer.id.is_empty();
        if !is_fit {
            tracing::warn!("left out the offer {:?}, which makes no sense", offer.id);
        }
        is_fit.then_some(offer)
    };
    Ok(offers.into_iter().filter_map(checked).collect())
}

/// Machines that are not ours are left out, and one that makes no sense leaves a gap.
pub fn listing(wit::Listing { instances, gaps }: wit::Listing) -> Result<Listing, String> {
    at_most(MAX_ITEMS, "machines", instances.len())?;
    let mut listing = Listing::default();
    listing.gaps.extend(gaps.iter().take(MAX_DETAILS).map(|gap| tame(gap)));
    for given in instances.into_iter().filter(|given| given.label.starts_with(LABEL_PREFIX)) {
        match instance(given) {
            Ok(instance) => listing.instances.push(instance),
            Err(why) => listing.gaps.push(why),
        }
    }
    Ok(listing)
}

pub fn instance(given: wit::Instance) -> Result<Instance, String> {
    let label = tame(&given.label);
    if given.handle.len() > MAX_HANDLE_BYTES {
        return Err(format!("the handle of {label:?} is over {} KiB", MAX_HANDLE_BYTES >> 10));
    }
    let route = |wit::Route { user, host, port }| {
        let is_fit = is_name(&user, "._-") && is_host(&host) && port != 0;
        if !is_fit {
            tracing::warn!("left out a route to {label:?} that is no user, host and port");
        }
        is_fit.then_some(Route { user, host, port })
    };
    Ok(Instance {
        id: tame(&given.id),
        handle: given.handle,
        status: match given.status {
            wit::Status::Starting => InstanceStatus::Starting,
            wit::Status::Running => InstanceStatus::Running,
            wit::Status::Stopped => InstanceStatus::Stopped,
            wit::Status::Unreachable => InstanceStatus::Unreachable,
            wit::Status::Failed(why) => InstanceStatus::Failed(fault(why)),
            wit::Status::Gone => InstanceStatus::Gone,
        },
        routes: given.routes.into_iter().take(MAX_DETAILS).filter_map(route).collect(),
        address: given.address.filter(|address| is_host(address)),
        host_keys: given.host_keys.iter().take(MAX_DETAILS).map(|key| tame(key)).collect(),
        price: given.price.filter(|price| (0.0..1e9).contains(price)),
        spot: given.spot,
        stopped_at: given.stopped_at.map(Timestamp),
        labels: labels(given.labels),
        label,
    })
}

pub fn access(asked: access::Request) -> Result<Access, String> {
    let access::Request { origins, credential, rate_limits, commands, files } = asked;
    at_most(MAX_DETAILS, "origins", origins.len())?;
    at_most(MAX_DETAILS, "rate limits", rate_limits.len())?;
    at_most(MAX_DETAILS, "commands", commands.len())?;
    at_most(MAX_DETAILS, "files", files.len())?;
    let source = |source| match source {
        access::Source::Env(name) => Source::Env(tame(&name)),
        access::Source::File(path) => Source::File(tame(&path)),
    };
    let credential = credential.map(|access::Credential { sources, scheme }| Credential {
        sources: sources.into_iter().map(source).collect(),
        scheme: match scheme {
            access::Scheme::Bearer => Scheme::Bearer,
            access::Scheme::Basic => Scheme::Basic,
            access::Scheme::Header(name) => Scheme::Header(tame(&name)),
            access::Scheme::GoogleOauth(scope) => Scheme::GoogleOauth(tame(&scope)),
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
    at_most(MAX_ACCESS_BYTES, "bytes about its access", access.to_string().len())?;
    Ok(access)
}

fn at_most(limit: usize, what: &str, count: usize) -> Result<(), String> {
    if count <= limit { Ok(()) } else { Err(format!("{count} {what}, and the limit is {limit}")) }
}

fn labels(pairs: Pairs) -> BTreeMap<String, String> {
    pairs.iter().take(MAX_DETAILS).map(|(name, value)| (tame(name), tame(value))).collect()
}

fn is_host(text: &str) -> bool {
    is_name(text, "._-:")
}

/// Whether it can stand on a command line or in `known_hosts` and mean nothing but itself.
fn is_name(text: &str, punctuation: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len())
        && !text.starts_with('-')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}
