//! Tests of a cloud adapter's limits, and of the validation of its replies.

use std::{
    sync::{Arc, LazyLock},
    thread,
    time::Duration,
};

use schedhost_core::{
    CloudCall, CloudReply, Fault, Query,
    access::{CloudIo, Output, Pairs, Request, Response},
};
use schedhost_sandbox::{AdapterFailure, CallParams, Cloud, Limits, Plugin, Problem, Sandbox};
use serde_json::json;

use crate::table;

const COMPUTE_TIMEOUT: Duration = Duration::from_secs(1);

static NOSY: LazyLock<Plugin> = LazyLock::new(|| {
    let sandbox =
        Sandbox::new(None, Limits { call_time: COMPUTE_TIMEOUT, ..Limits::default() }).unwrap();
    sandbox.load("nosy", include_bytes!("../../../../plugins/fixtures/nosy.wasm")).unwrap()
});

/// A provider that takes the given time to answer each request.
struct SlowProvider(Duration);

impl CloudIo for SlowProvider {
    fn send(&self, _: Request, timeout: Duration) -> Result<Response, Fault> {
        thread::sleep(self.0.min(timeout));
        Ok(Response::default())
    }

    fn account(&self) -> Result<Pairs, Fault> {
        unreachable!()
    }

    fn run(&self, _: &str, _: Pairs, _: Duration) -> Result<Output, Fault> {
        unreachable!()
    }
}

type CallResult = Result<Result<CloudReply, Fault>, AdapterFailure>;

fn nosy() -> Cloud {
    Cloud::start(&NOSY, &table(json!({ "endpoint": "" }))).unwrap()
}

fn call_with_delay(cloud: Cloud, delay: Duration, call: &CloudCall) -> CallResult {
    cloud.call(Arc::new(SlowProvider(delay)), call, &CallParams::default())
}

fn poll(steps: &str) -> CloudCall {
    CloudCall::Poll { handle: steps.into() }
}

fn call_nosy(call: &CloudCall) -> CallResult {
    call_with_delay(nosy(), Duration::ZERO, call)
}

#[test]
fn waiting_for_io_counts_against_the_call_timeout_but_not_the_compute_timeout() {
    assert!(matches!(call_with_delay(nosy(), COMPUTE_TIMEOUT, &poll("send send")), Ok(Ok(_))));
    let spun = call_with_delay(nosy(), COMPUTE_TIMEOUT, &poll("send spin")).unwrap_err();
    assert!(matches!(spun.error.problem, Problem::Timeout(COMPUTE_TIMEOUT)), "{spun}");

    let limit = Duration::from_millis(1500);
    let fault = call_with_delay(nosy().with_timeout(limit), Duration::MAX, &poll("flood"));
    let fault = fault.unwrap_or_else(|failure| Err(failure.into())).unwrap_err();
    assert!(matches!(&fault, Fault::Unknown(why) if why.contains("1.5s")), "{fault:?}");
}

#[test]
fn a_crash_is_busy_until_something_has_been_sent() {
    let fault = |steps| Fault::from(call_nosy(&poll(steps)).unwrap_err());
    assert!(matches!(fault("fly"), Fault::Busy(why) if why.starts_with("plugin nosy crashed")));
    assert!(matches!(fault("send fly"), Fault::Unknown(why) if why.contains("how to fly")));
}

#[test]
fn the_number_of_requests_in_a_call_is_limited() {
    let fault = call_nosy(&poll("flood")).unwrap();
    assert!(matches!(&fault, Err(Fault::Unknown(why)) if why.contains("over 500")), "{fault:?}");
}

#[test]
fn a_bad_detail_is_left_out_and_the_machine_is_kept() {
    let Ok(Ok(CloudReply::Instance(machine))) = call_nosy(&poll("mislead")) else { panic!() };
    assert!(matches!(&machine.routes[..], [route] if route.host == "fit.example"));
    assert_eq!((machine.address, machine.price), (None, None));

    let offers = call_nosy(&CloudCall::Offers(Query::default()));
    let Ok(Ok(CloudReply::Offers(offers))) = offers else { panic!() };
    assert!(matches!(&offers[..], [offer] if offer.id == "fair [2J"));
}

#[test]
fn an_oversized_handle_is_invalid_and_leaves_a_gap_in_a_listing() {
    assert!(matches!(
        call_nosy(&poll("bloat")).unwrap_err().error.problem,
        Problem::InvalidReply(_)
    ));
    let Ok(Ok(CloudReply::Listing(listing))) = call_nosy(&CloudCall::List) else { panic!() };
    assert!(matches!(&listing.instances[..], [ours] if ours.label == "schedhost-1"));
    assert!(matches!(&listing.gaps[..], [gap] if gap.contains("schedhost-bloated")));
}
