//! Tests of the gateway's HTTP requests: origins, redirects, headers, limits and proxies.

use std::{
    sync::mpsc,
    thread,
    time::{Duration, SystemTime},
};

use itertools::Itertools;
use schedhost_core::{
    Fault,
    access::{Access, CloudIo, RateLimit, Request, Scheme},
};
use schedhost_test_support::{
    http::{Server, reply},
    wait::TIMEOUT,
};

use crate::{Fixture, KEY, assert_fault, request};

fn ok_server() -> Server {
    Server::start(|_| reply(200, &[], "fine"))
}

fn redirecting(status: u16, to: String) -> Server {
    Server::start(move |_| reply(status, &[&format!("Location: {to}")], ""))
}

fn rate_limited_fixture(server: &Server, gap: Duration) -> Fixture {
    let rate_limits = vec![RateLimit { method: "PUT".into(), path: "/asks".into(), gap }];
    Fixture::new(Access { origins: vec![server.origin()], rate_limits, ..Access::default() }, &[])
}

#[test]
fn a_request_arrives_whole_and_any_status_comes_back() {
    let server = Server::start(|_| reply(418, &["X-Pot: Tea"], "short and stout"));
    let fixture = Fixture::with_key(&[&server], Scheme::Bearer);
    let headers = vec![("Accept".into(), "text/plain".into())];
    let body = b"milk".to_vec();
    let put = Request { headers, body, ..request("PUT", &server, "/cups/1/?hot=1") };
    let response = fixture.gateway.send(put, TIMEOUT).unwrap();
    assert_eq!((response.status, &*response.body), (418, &b"short and stout"[..]));
    assert!(response.headers.contains(&("x-pot".into(), "Tea".into())));
    fixture.send("POST", &server, "/wait").unwrap();

    let [put, post] = &server.received()[..] else { panic!() };
    assert_eq!((&*put.method, &*put.path, &*put.body), ("PUT", "/cups/1/?hot=1", &b"milk"[..]));
    assert_eq!(put.headers["accept"], "text/plain");
    assert_eq!(post.headers["content-length"], "0");
}

#[test]
fn nothing_goes_to_an_origin_that_is_not_granted() {
    let ungranted = ok_server();
    let server = redirecting(307, ungranted.origin());
    let fixture = Fixture::with_key(&[&server], Scheme::Bearer);
    assert_fault(fixture.send("GET", &ungranted, "/"), Fault::Denied, "not granted");
    let disguise = format!("@{}/", ungranted.origin().replace("http://", ""));
    assert_fault(fixture.send("GET", &server, &disguise), Fault::Denied, "not granted");
    assert_fault(fixture.send("GET", &server, "/"), Fault::Unknown, &ungranted.origin());
    assert!(ungranted.received().is_empty());
}

#[test]
fn redirects_among_granted_origins_are_followed_unless_the_request_may_have_been_acted_on() {
    let target = ok_server();
    for (method, status, expected) in [("GET", 302, 200), ("PUT", 308, 200), ("PUT", 302, 302)] {
        let server = redirecting(status, target.origin());
        let fixture = Fixture::with_key(&[&server, &target], Scheme::Bearer);
        assert_eq!(fixture.send(method, &server, "/").unwrap().status, expected);
    }
    assert_eq!(
        target.received().iter().map(|received| &*received.method).collect_vec(),
        ["GET", "PUT"]
    );
    assert_eq!(target.received()[0].headers["authorization"], format!("Bearer {KEY}"));

    let redirect_loop = redirecting(302, "/again".into());
    let fixture = Fixture::with_key(&[&redirect_loop], Scheme::Bearer);
    assert_fault(fixture.send("GET", &redirect_loop, "/"), Fault::Unknown, "redirects more than");
}

#[test]
fn the_hosts_own_headers_cannot_be_set() {
    let server = ok_server();
    let fixture = Fixture::with_key(&[&server], Scheme::Header("X-Api-Key".into()));
    let names = ["x-api-KEY", "Authorization", "Host", "Content-Length", "Range", "a b"];
    for (name, value) in names.map(|name| (name, "1")).into_iter().chain([("X", "1\r\nHost: b")]) {
        let headers = vec![(name.into(), value.into())];
        let sent =
            fixture.gateway.send(Request { headers, ..request("GET", &server, "/") }, TIMEOUT);
        assert_fault(sent, Fault::Invalid, name);
    }
    assert_fault(fixture.send("TRACE", &server, "/"), Fault::Invalid, "TRACE");
    assert!(server.received().is_empty());
}

#[test]
fn a_request_that_may_have_arrived_is_unknown_and_is_never_sent_again() {
    let half = b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf";
    for answer in [&b""[..], half, b"nonsense\r\n\r\n"] {
        let server = Server::start(|_| answer.to_vec());
        let fixture = Fixture::with_key(&[&server], Scheme::Bearer);
        assert_fault(fixture.send("PUT", &server, "/"), Fault::Unknown, "no complete reply");
        assert_eq!(server.received().len(), 1);
    }
}

#[test]
fn a_silent_server_times_out_and_a_closed_port_is_only_busy() {
    let (release, held) = mpsc::channel::<()>();
    let server = Server::start(move |_| held.recv().map_or(Vec::new(), |()| unreachable!()));
    let fixture = Fixture::with_key(&[&server], Scheme::Bearer);
    let put = request("PUT", &server, "/");
    let sent = fixture.gateway.send(put.clone(), Duration::from_secs(3));
    drop(release);
    assert_fault(sent, Fault::Unknown, "timed out");
    drop(server);
    assert_fault(fixture.gateway.send(put, TIMEOUT), Fault::Busy, "cannot connect");
}

#[test]
fn bodies_are_limited_both_ways() {
    let size = (16 << 20) + 1;
    let server = Server::start(move |_| reply(200, &[], &"x".repeat(size)));
    let fixture = Fixture::with_key(&[&server], Scheme::Bearer);
    let put = Request { body: vec![0; size], ..request("PUT", &server, "/") };
    assert_fault(fixture.gateway.send(put, TIMEOUT), Fault::Invalid, "16 MiB");
    assert_fault(fixture.send("GET", &server, "/").map(drop), Fault::Unknown, "16 MiB");
}

#[test]
fn threads_share_a_rate_limit() {
    let server = ok_server();
    let gap = Duration::from_millis(300);
    let fixture = rate_limited_fixture(&server, gap);
    fixture.send("PUT", &server, "/asks/0").unwrap();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| fixture.send("PUT", &server, "/asks/1").unwrap());
        }
    });
    let received = server.received();
    assert!(received[3].at - received[0].at >= 3 * gap);
}

#[test]
fn a_rate_limit_wait_past_the_deadline_is_busy_and_delays_no_other_bucket() {
    let server = ok_server();
    let fixture = rate_limited_fixture(&server, Duration::from_secs(3600));
    fixture.send("PUT", &server, "/asks/1").unwrap();
    assert_fault(fixture.send("PUT", &server, "/asks/2"), Fault::Busy, "rate limit");
    fixture.send("DELETE", &server, "/asks/1").unwrap();
    fixture.send("PUT", &server, "/instances/1").unwrap();
    assert_eq!(server.received().len(), 3);
}

#[test]
fn one_limit_can_cover_every_method() {
    let server = ok_server();
    let limit = RateLimit { method: "*".into(), path: "/".into(), gap: Duration::from_secs(3600) };
    let access =
        Access { origins: vec![server.origin()], rate_limits: vec![limit], ..Access::default() };
    let fixture = Fixture::new(access, &[]);
    fixture.send("GET", &server, "/a").unwrap();
    assert_fault(fixture.send("POST", &server, "/b"), Fault::Busy, "rate limit");
}

#[test]
fn retry_after_is_obeyed_for_a_minute_at_most() {
    let start_with_retry_after = |wait: String| {
        let server = Server::start(move |_| reply(429, &[&format!("Retry-After: {wait}")], ""));
        let fixture = Fixture::with_key(&[&server], Scheme::Bearer);
        assert_eq!(fixture.send("GET", &server, "/").unwrap().status, 429);
        (server, fixture)
    };
    let (server, fixture) = start_with_retry_after("1".into());
    fixture.send("GET", &server, "/").unwrap();
    assert!(server.received()[1].at - server.received()[0].at >= Duration::from_secs(1));

    let tomorrow = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(86400));
    for wait in ["86400".into(), tomorrow] {
        let (server, fixture) = start_with_retry_after(wait);
        let sent = fixture.gateway.send(request("GET", &server, "/"), Duration::from_secs(5));
        let why = assert_fault(sent, Fault::Busy, "no request for ");
        let seconds: u32 = why.rsplit(' ').next().unwrap().trim_end_matches('s').parse().unwrap();
        assert!(seconds <= 60 && !why.contains("m ") && !why.contains("23h"), "{why}");
    }
}

#[test]
fn https_goes_through_the_users_proxy_which_sees_no_key() {
    let proxy = Server::start(|_| reply(403, &[], ""));
    let server = ok_server();
    let url = server.origin().replace("http:", "https:");
    let sources = [schedhost_core::access::Source::Env("KEY".into())];
    let access =
        Access { origins: vec![url.clone()], ..crate::access(&[], &sources, Scheme::Bearer) };
    let fixture = Fixture::new(access, &[("KEY", KEY), ("HTTPS_PROXY", &proxy.origin())]);
    let get = Request { method: "GET".into(), url, ..Request::default() };
    assert_fault(fixture.gateway.send(get, TIMEOUT), Fault::Busy, "cannot connect");
    let [tunnel] = &proxy.received()[..] else { panic!() };
    assert!(tunnel.method == "CONNECT" && !tunnel.headers.contains_key("authorization"));
}
