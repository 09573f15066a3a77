use base64::{Engine, prelude::BASE64_STANDARD};
use schedhost_core::{
    Fault,
    access::{Scheme, Source},
};
use schedhost_test_support::http::{Server, reply};

use crate::{KEY, Rig, access, environment, fails};

/// Looks in a variable, and then in files as vendors' tools keep them.
fn searching(variables: &[(&str, &str)]) -> (Server, Rig) {
    let server = Server::start(|_| reply(200, &[], ""));
    let files = ["$KEY_FILE", "$XDG_CONFIG_HOME/vendor/key", "~/.config/vendor/key"];
    let mut sources = vec![Source::Env("KEY".into())];
    sources.extend(files.map(|path| Source::File(path.into())));
    let rig = Rig::new(access(&[&server], &sources, Scheme::Bearer), variables);
    (server, rig)
}

fn sent(server: &Server, rig: &Rig) -> String {
    rig.send("GET", server, "/").unwrap();
    server.heard().pop().unwrap().headers["authorization"].clone()
}

#[test]
fn each_scheme_sends_the_key_and_no_echo_of_it_comes_back() {
    let basic = BASE64_STANDARD.encode(format!("{KEY}:"));
    for (scheme, header, expected) in [
        (Scheme::Bearer, "authorization", format!("Bearer {KEY}")),
        (Scheme::Basic, "authorization", format!("Basic {basic}")),
        (Scheme::Header("X-Key".into()), "x-key", KEY.into()),
    ] {
        let server = Server::start(|heard| {
            let echo = format!(r"{} 5ecret\/key+0123 5ecret%2Fkey%2B0123", heard.headers[header]);
            reply(401, &[&format!("X-Echo: {echo}")], &echo)
        });
        let response = Rig::with_key(&[&server], scheme).send("GET", &server, "/").unwrap();
        let [heard] = &server.heard()[..] else { panic!("a fixed key is not tried twice") };
        assert_eq!(heard.headers[header], expected);
        let body = String::from_utf8(response.body).unwrap();
        assert!(body.ends_with("[hidden] [hidden] [hidden]"), "{body}");
        assert!(response.headers.contains(&("x-echo".into(), body)));
    }
}

#[test]
fn the_first_source_that_has_a_key_counts() {
    let (server, rig) = searching(&[("KEY", " "), ("XDG_CONFIG_HOME", "xdg")]);
    let home = rig.write(".config/vendor/key", "from-home");
    assert_eq!(sent(&server, &rig), "Bearer from-home");
    let xdg = rig.write("xdg/vendor/key", "from-xdg");
    assert_eq!(sent(&server, &rig), "Bearer from-xdg");
    assert_eq!(rig.gateway.credential_files(), [xdg, home]);
    assert_eq!(rig.gateway.credential_variables(), ["KEY"]);
}

#[test]
fn a_file_as_editors_save_it_gives_the_clean_key() {
    let (server, rig) = searching(&[]);
    let utf16 = "\u{feff}abcdefg\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in ["abcdefg\n".into(), "\u{feff} abcdefg\r\n\r\n".into(), utf16] {
        rig.write(".config/vendor/key", Vec::<u8>::as_slice(&bytes));
        assert_eq!(sent(&server, &rig), "Bearer abcdefg");
    }
    rig.write(".config/vendor/key", "# my key\nabcdefg\n");
    let why = fails(rig.send("GET", &server, "/"), Fault::Denied, "vendor/key is not one line");
    assert!(!why.contains("abcdefg"));
    rig.write(".config/vendor/key", vec![b'a'; 1 << 20]);
    fails(rig.send("GET", &server, "/"), Fault::Denied, "larger than");
}

#[test]
fn a_missing_key_is_denied_with_every_place_and_a_later_command_can_bring_one() {
    let (server, rig) = searching(&[]);
    let why = fails(rig.send("GET", &server, "/"), Fault::Denied, "put the provider's API key");
    let file = rig.home.path().join(".config/vendor/key");
    assert!(why.contains("the variable KEY") && why.contains(file.to_str().unwrap()), "{why}");
    assert!(server.heard().is_empty());

    rig.gateway.offer_environment(environment(&[("KEY", "brought-later")]));
    rig.gateway.offer_environment(environment(&[("OTHER", "no key here")]));
    assert_eq!(sent(&server, &rig), "Bearer brought-later");
}

#[test]
fn a_file_that_the_user_named_is_not_passed_over_for_another_accounts() {
    let (server, rig) = searching(&[("KEY_FILE", "mistyped")]);
    rig.write(".config/vendor/key", "another-account");
    fails(rig.send("GET", &server, "/"), Fault::Denied, "mistyped, which does not exist");
}

const EXPIRED: &str = r#"{"msg": "Session expired. Please log in again."}"#;

/// A provider that gives this answer to the key `old-session`, and a folder with that key beside
/// the account's own.
fn with_old_session(answer: Vec<u8>, variables: &[(&str, &str)]) -> (Server, Rig) {
    let server = Server::start(move |heard| match heard.headers["authorization"].as_str() {
        "Bearer old-session" => answer.clone(),
        _ => reply(200, &[], ""),
    });
    let files = ["~/vendor/session", "~/vendor/key", "~/elsewhere/key"];
    let mut sources = vec![Source::Env("KEY".into())];
    sources.extend(files.map(|path| Source::File(path.into())));
    let rig = Rig::new(access(&[&server], &sources, Scheme::Bearer), variables);
    rig.write("vendor/session", "old-session");
    rig.write("vendor/key", "own-key");
    rig.write("elsewhere/key", "another-account");
    (server, rig)
}

fn keys_heard(server: &Server) -> Vec<String> {
    let heard = server.heard().into_iter();
    heard.map(|heard| heard.headers["authorization"].replace("Bearer ", "")).collect()
}

#[test]
fn an_expired_session_gives_way_to_the_key_beside_it_until_there_is_a_new_one() {
    for refusal in [reply(401, &[], ""), reply(404, &[], EXPIRED)] {
        let (server, rig) = with_old_session(refusal, &[]);
        let post = || assert_eq!(rig.send("POST", &server, "/").unwrap().status, 200);
        post();
        post();
        rig.write("vendor/session", "new-session");
        post();
        assert_eq!(keys_heard(&server), ["old-session", "own-key", "own-key", "new-session"]);
    }
}

#[test]
fn a_request_that_may_have_taken_effect_is_not_repeated_with_another_key() {
    for answer in [Vec::new(), reply(500, &[], EXPIRED), reply(404, &[], "no such instance")] {
        let (server, rig) = with_old_session(answer, &[]);
        _ = rig.send("POST", &server, "/");
        assert_eq!(keys_heard(&server), ["old-session"]);
    }
}

#[test]
fn a_refused_key_never_gives_way_to_one_that_may_be_another_accounts() {
    for variables in [&[("KEY", "old-session")][..], &[]] {
        let (server, rig) = with_old_session(reply(401, &[], ""), variables);
        if variables.is_empty() {
            rig.write("vendor/key", "\n");
        }
        assert_eq!(rig.send("POST", &server, "/").unwrap().status, 401);
        assert_eq!(keys_heard(&server), ["old-session"]);
    }
}
