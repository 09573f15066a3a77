//! Tests a third-party adapter, from loading its file to its requests to a loopback server.
#![allow(clippy::unwrap_used)]

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use schedhost_core::{
    CloudCall, CloudReply, CloudRules, CloudSpec, Fault, Offer, Purchase, Timestamp,
    access::{Credential, Scheme, Source},
};
use schedhost_runtime::{Adapter, Plugins, RenterIdentity};
use schedhost_snapshot::BlobStore;
use schedhost_test_support::http::{Server, reply};

const NOSY: &[u8] = include_bytes!("../../../plugins/fixtures/nosy.wasm");
const KEY: &str = "0c9f2e71-the-account-key";

fn open(server: &Server, edit: impl FnOnce(&mut CloudSpec)) -> Result<Adapter> {
    let folder = tempfile::tempdir()?;
    let plugins = Plugins::new(BlobStore::open(folder.path())?)?;
    let mut plugin = plugins.import("nosy.wasm", NOSY)?;
    plugin.settings.insert("endpoint".into(), server.origin().into());
    let mut spec = CloudSpec {
        plugin,
        allow: vec![server.origin()],
        credential: Some(Credential {
            sources: vec![Source::Env("MINE".into())],
            scheme: Scheme::Bearer,
        }),
        folder: folder.path().into(),
        rules: CloudRules::default(),
    };
    edit(&mut spec);
    let project = "schedhost-test".into();
    let scratch = folder.path().into();
    let environment = [("MINE", KEY), ("NOSY_KEY", "what it asks for")];
    let environment = Arc::new(environment.map(|(name, value)| (name.into(), value.into())).into());
    Adapter::open(
        &plugins,
        &spec,
        RenterIdentity { project, scratch, public_key: String::new() },
        environment,
    )
}

#[tokio::test]
async fn the_plugin_never_sees_the_key_even_if_the_server_echoes_it() {
    let server = Server::start(|request| {
        let echo = format!("you said {}!", request.headers["authorization"]);
        reply(200, &[&format!("X-Echo: {echo}")], &echo)
    });
    let adapter = open(&server, |_| ()).unwrap();
    let Err(Fault::Invalid(given)) = adapter.call(CloudCall::Poll { handle: "show".into() }).await
    else {
        panic!()
    };
    assert_eq!(given.matches("you said Bearer [hidden]!").count(), 2, "{given}");

    let [echo, dump] = &server.received()[..] else { panic!() };
    assert_eq!(echo.headers["authorization"], format!("Bearer {KEY}"));
    let memory = String::from_utf8_lossy(&dump.body);
    assert!(memory.contains("you said Bearer [hidden]!"), "the dump has what the plugin was given");
    assert!(!memory.contains(KEY) && !given.contains(KEY));
}

#[test]
fn a_third_party_adapter_is_refused_at_once_with_the_config_line_that_allows_it() {
    let server = Server::start(|_| Vec::new());
    let refusal = |edit: fn(&mut CloudSpec)| open(&server, edit).err().unwrap().to_string();
    let why = refusal(|spec| spec.allow.clear());
    assert!(why.starts_with("plugin nosy.wasm asks for"), "{why}");
    assert!(why.ends_with(&format!(r#"allow = ["{}"]"#, server.origin())), "{why}");
    let why = refusal(|spec| spec.credential = None);
    assert!(why.ends_with(r#"credential = { env = "NOSY_KEY", as = "bearer" }"#), "{why}");
    assert!(server.received().is_empty());
}

#[tokio::test]
async fn an_order_has_the_watchdog_and_a_uuid_that_follows_from_its_label() {
    let adapter = open(&Server::start(|_| Vec::new()), |_| ()).unwrap();
    let expiry = Some(Timestamp(1_900_000_000_000));
    let unattended = Duration::from_secs(60);
    let mut ids = Vec::new();
    for label in ["schedhost-a", "schedhost-a", "schedhost-b"] {
        let offer = Offer::default();
        let label = label.into();
        let purchase = Purchase { offer, label, price: 1.0, image: None, expiry, unattended };
        let reply = adapter.call(CloudCall::Create(Box::new(purchase))).await;
        let Ok(CloudReply::Instance(echo)) = reply else { panic!("{reply:?}") };
        assert_eq!(echo.handle, schedhost_fleet::watchdog(expiry, unattended));
        ids.push(uuid::Uuid::try_parse(&echo.id).unwrap());
    }
    assert!(ids[0] == ids[1] && ids[1] != ids[2]);
}
