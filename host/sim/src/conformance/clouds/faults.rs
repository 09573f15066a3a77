//! The tour's calls once more, each with some of its replies spoilt. No provider hears of these.

use itertools::Itertools;
use schedhost_core::{CloudCall, CloudReply, Fault, InstanceStatus};

use super::{
    BAD_KEY, FAILED_LIST, LOST_REPLY, OUTAGE,
    line::Mishap,
    recording::{Ask, Exchange},
    session::{Heard, Session},
    tour::{listed, query},
};
use crate::conformance::Rule;

const FAILURES: [Mishap; 3] = [Mishap::Silence, Mishap::BadGateway, Mishap::ServerError];
/// How many of a list's requests are each made the first to fail.
const MOST_PAGES: usize = 6;
const ALL: std::ops::Range<usize> = 0..usize::MAX;

pub fn try_all(session: &mut Session, has_key: bool) {
    // These two need nothing that only a provider could give.
    let unheard = |step: &str, call| Heard {
        step: step.into(),
        call,
        exchanges: Vec::new(),
        answer: Ok(CloudReply::Done),
    };
    let offers =
        sample(session, "offers").unwrap_or(unheard("offers", CloudCall::Offers(query(0))));
    let list = sample(session, "list").unwrap_or(unheard("list", CloudCall::List));
    let [create, poll, destroy] = ["create 1", "poll 1", "destroy 1"].map(|it| sample(session, it));
    let create = create.or_else(|| sample(session, "create 2"));

    failed_list(session, &list);
    for good in [Some(&offers), poll.as_ref(), destroy.as_ref()].into_iter().flatten() {
        outage(session, good);
    }
    create.iter().for_each(|good| lost_reply(session, good));
    if !has_key {
        return session.report.skip(BAD_KEY, "it asks for no key");
    }
    for good in [Some(offers), Some(list), create, poll, destroy].iter().flatten() {
        for mishap in [Mishap::NoKey, Mishap::Unauthorized] {
            let Some(heard) = session.spoil(good, (mishap, ALL)) else { continue };
            judge(session, BAD_KEY, &heard, matches!(heard.answer, Err(Fault::Denied(_))));
        }
    }
}

/// The last call of a step that went well.
fn sample(session: &Session, step: &str) -> Option<Heard> {
    session.history.iter().rfind(|heard| heard.step == step && heard.answer.is_ok()).cloned()
}

fn judge(session: &mut Session, rule: Rule, heard: &Heard, is_kept: bool) {
    if is_kept {
        session.report.pass(rule);
    } else {
        session.fail(rule, heard, format!("it answered {}", heard.said()));
    }
}

fn failed_list(session: &mut Session, good: &Heard) {
    let whole = good.answer.as_ref().map_or(0, |reply| listed(reply).count());
    let firsts = 0..good.exchanges.len().clamp(1, MOST_PAGES);
    for (first, mishap) in firsts.cartesian_product(FAILURES.into_iter().chain([Mishap::Portal])) {
        let Some(heard) = session.spoil(good, (mishap, first..usize::MAX)) else { continue };
        let is_kept = match &heard.answer {
            Ok(reply @ CloudReply::Listing(listing)) => {
                !listing.gaps.is_empty() || listed(reply).count() >= whole.max(1)
            }
            _ => true,
        };
        judge(session, FAILED_LIST, &heard, is_kept);
    }
}

fn outage(session: &mut Session, good: &Heard) {
    for mishap in FAILURES {
        let Some(heard) = session.spoil(good, (mishap, ALL)) else { continue };
        let is_kept = match &heard.answer {
            Ok(CloudReply::Offers(offers)) => !offers.is_empty(),
            Ok(CloudReply::Instance(instance)) => instance.status != InstanceStatus::Gone,
            Ok(_) => false,
            Err(_) => true,
        };
        judge(session, OUTAGE, &heard, is_kept);
    }
}

fn lost_reply(session: &mut Session, good: &Heard) {
    let Some(at) = ordering_request(good) else {
        return session.report.skip(LOST_REPLY, "no request could be told to be the order");
    };
    let order = &good.exchanges[at].ask;
    let times = |heard: &Heard| heard.exchanges.iter().filter(|it| it.ask == *order).count();
    // A program that exits has replied.
    let mishaps = if order.resource().is_some() { &FAILURES[..] } else { &[Mishap::Silence] };
    for &mishap in mishaps {
        let Some(heard) = session.spoil(good, (mishap, at..at + 1)) else { continue };
        if times(&heard) > times(good) {
            session.fail(LOST_REPLY, &heard, format!("it sent {order} again"));
        } else {
            // It may have looked for the machine, and found it.
            judge(
                session,
                LOST_REPLY,
                &heard,
                matches!(heard.answer, Ok(_) | Err(Fault::Unknown(_))),
            );
        }
    }
}

/// Which request made the machine. Of those that may change something, it is the first whose reply
/// names the machine, or the first command that is given its label; or else the last request.
fn ordering_request(good: &Heard) -> Option<usize> {
    let made = good.instance()?;
    let changes = || good.exchanges.iter().enumerate().filter(|(_, it)| !it.ask.only_reads());
    let has_label = |Exchange { ask, reply }: &Exchange| match ask {
        Ask::Http(_) => reply.mentions(&made.label),
        Ask::Run { values, .. } => values.values().contains(&made.label),
    };
    let found = (changes().find(|(_, it)| it.reply.mentions(&made.id) && has_label(it)))
        .or_else(|| changes().find(|(_, it)| it.reply.mentions(&made.id)))
        .or_else(|| changes().find(|(_, it)| has_label(it)))
        .or_else(|| changes().rfind(|(_, it)| it.ask.resource().is_some()));
    found.map(|(at, _)| at)
}
