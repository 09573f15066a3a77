//! Tests of how keys are found, sent and redacted.

use base64::{Engine, prelude::BASE64_STANDARD};
use schedhost_core::{
    Fault,
    access::{Scheme, Source},
};
use schedhost_test_support::http::{Server, reply};

use crate::{Fixture, KEY, access, assert_fault, environment};

/// Returns a server, and a gateway that looks for a key in a variable and then in the files that
/// vendors' tools use.
fn fixture_with_key_sources(variables: &[(&str, &str)]) -> (Server, Fixture) {
    let server = Server::start(|_| reply(200, &[], ""));
    let files = ["$KEY_FILE", "$XDG_CONFIG_HOME/vendor/key", "~/.config/vendor/key"];
    let mut sources = vec![Source::Env("KEY".into())];
    sources.extend(files.map(|path| Source::File(path.into())));
    let fixture = Fixture::new(access(&[&server], &sources, Scheme::Bearer), variables);
    (server, fixture)
}

fn sent_authorization(server: &Server, fixture: &Fixture) -> String {
    fixture.send("GET", server, "/").unwrap();
    server.received().pop().unwrap().headers["authorization"].clone()
}

#[test]
fn each_scheme_sends_the_key_and_echoes_of_it_are_redacted() {
    let basic = BASE64_STANDARD.encode(format!("{KEY}:"));
    for (scheme, header, expected) in [
        (Scheme::Bearer, "authorization", format!("Bearer {KEY}")),
        (Scheme::Basic, "authorization", format!("Basic {basic}")),
        (Scheme::Header("X-Key".into()), "x-key", KEY.into()),
    ] {
        let server = Server::start(|received| {
            let echo =
                format!(r"{} 5ecret\/key+0123 5ecret%2Fkey%2B0123", received.headers[header]);
            reply(401, &[&format!("X-Echo: {echo}")], &echo)
        });
        let response = Fixture::with_key(&[&server], scheme).send("GET", &server, "/").unwrap();
        let [received] = &server.received()[..] else { panic!("a fixed key is not tried twice") };
        assert_eq!(received.headers[header], expected);
        let body = String::from_utf8(response.body).unwrap();
        assert!(body.ends_with("[hidden] [hidden] [hidden]"), "{body}");
        assert!(response.headers.contains(&("x-echo".into(), body)));
    }
}

#[test]
fn the_first_source_that_has_a_key_is_used() {
    let (server, fixture) = fixture_with_key_sources(&[("KEY", " "), ("XDG_CONFIG_HOME", "xdg")]);
    let home = fixture.write(".config/vendor/key", "from-home");
    assert_eq!(sent_authorization(&server, &fixture), "Bearer from-home");
    let xdg = fixture.write("xdg/vendor/key", "from-xdg");
    assert_eq!(sent_authorization(&server, &fixture), "Bearer from-xdg");
    assert_eq!(fixture.gateway.credential_files(), [xdg, home]);
    assert_eq!(fixture.gateway.credential_variables(), ["KEY"]);
}

#[test]
fn whitespace_and_byte_order_marks_are_stripped_from_a_key_file() {
    let (server, fixture) = fixture_with_key_sources(&[]);
    let utf16 = "\u{feff}abcdefg\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in ["abcdefg\n".into(), "\u{feff} abcdefg\r\n\r\n".into(), utf16] {
        fixture.write(".config/vendor/key", Vec::<u8>::as_slice(&bytes));
        assert_eq!(sent_authorization(&server, &fixture), "Bearer abcdefg");
    }
    fixture.write(".config/vendor/key", "# my key\nabcdefg\n");
    let why = assert_fault(
        fixture.send("GET", &server, "/"),
        Fault::Denied,
        "vendor/key is not one line",
    );
    assert!(!why.contains("abcdefg"));
    fixture.write(".config/vendor/key", vec![b'a'; 1 << 20]);
    assert_fault(fixture.send("GET", &server, "/"), Fault::Denied, "larger than");
}

#[test]
fn a_missing_key_error_lists_every_source_and_a_later_command_can_supply_the_key() {
    let (server, fixture) = fixture_with_key_sources(&[]);
    let why = assert_fault(
        fixture.send("GET", &server, "/"),
        Fault::Denied,
        "put the provider's API key",
    );
    let file = fixture.home.path().join(".config/vendor/key");
    assert!(why.contains("the variable KEY") && why.contains(file.to_str().unwrap()), "{why}");
    assert!(server.received().is_empty());

    fixture.gateway.offer_environment(environment(&[("KEY", "brought-later")]));
    fixture.gateway.offer_environment(environment(&[("OTHER", "no key here")]));
    assert_eq!(sent_authorization(&server, &fixture), "Bearer brought-later");
}

#[test]
fn a_missing_file_that_the_user_named_does_not_fall_back_to_another_account() {
    let (server, fixture) = fixture_with_key_sources(&[("KEY_FILE", "mistyped")]);
    fixture.write(".config/vendor/key", "another-account");
    assert_fault(
        fixture.send("GET", &server, "/"),
        Fault::Denied,
        "mistyped, which does not exist",
    );
}

const EXPIRED: &str = r#"{"msg": "Session expired. Please log in again."}"#;

/// Returns a provider that replies with `answer` to the key `old-session`, and a gateway that finds
/// this key in the same folder as the account's key.
fn with_old_session(answer: Vec<u8>, variables: &[(&str, &str)]) -> (Server, Fixture) {
    let server = Server::start(move |received| match received.headers["authorization"].as_str() {
        "Bearer old-session" => answer.clone(),
        _ => reply(200, &[], ""),
    });
    let files = ["~/vendor/session", "~/vendor/key", "~/elsewhere/key"];
    let mut sources = vec![Source::Env("KEY".into())];
    sources.extend(files.map(|path| Source::File(path.into())));
    let fixture = Fixture::new(access(&[&server], &sources, Scheme::Bearer), variables);
    fixture.write("vendor/session", "old-session");
    fixture.write("vendor/key", "own-key");
    fixture.write("elsewhere/key", "another-account");
    (server, fixture)
}

fn keys_received(server: &Server) -> Vec<String> {
    let received = server.received().into_iter();
    received.map(|received| received.headers["authorization"].replace("Bearer ", "")).collect()
}

#[test]
fn an_expired_session_falls_back_to_the_key_beside_it_until_there_is_a_new_session() {
    for refusal in [reply(401, &[], ""), reply(404, &[], EXPIRED)] {
        let (server, fixture) = with_old_session(refusal, &[]);
        let post = || assert_eq!(fixture.send("POST", &server, "/").unwrap().status, 200);
        post();
        post();
        fixture.write("vendor/session", "new-session");
        post();
        assert_eq!(keys_received(&server), ["old-session", "own-key", "own-key", "new-session"]);
    }
}

#[test]
fn a_request_that_may_have_taken_effect_is_not_repeated_with_another_key() {
    for answer in [Vec::new(), reply(500, &[], EXPIRED), reply(404, &[], "no such instance")] {
        let (server, fixture) = with_old_session(answer, &[]);
        _ = fixture.send("POST", &server, "/");
        assert_eq!(keys_received(&server), ["old-session"]);
    }
}

#[test]
fn a_refused_key_never_falls_back_to_one_that_may_be_another_accounts() {
    for variables in [&[("KEY", "old-session")][..], &[]] {
        let (server, fixture) = with_old_session(reply(401, &[], ""), variables);
        if variables.is_empty() {
            fixture.write("vendor/key", "\n");
        }
        assert_eq!(fixture.send("POST", &server, "/").unwrap().status, 401);
        assert_eq!(keys_received(&server), ["old-session"]);
    }
}
