//! Tests the example adapter, which is granted nothing unless the user allows it.

use std::{fs, path::Path};

use futures::executor::block_on;
use schedhost_core::{
    CloudCall, CloudReply, Listing,
    access::{Credential, Scheme, Source},
};
use schedhost_test_support::http::{Server, reply};
use tempfile::TempDir;

use crate::harness::{PLUGINS, open, spec};

#[test]
fn the_adapter_reaches_its_provider_once_it_is_given_an_origin_and_a_key() {
    let server = Server::start(|_| reply(200, &[], r#"{"data":[]}"#));
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/plugins/lambda.wasm");
    let mut plugin = PLUGINS.import("lambda.wasm", &fs::read(file).unwrap()).unwrap();
    plugin.settings.insert("endpoint".into(), server.origin().into());
    let folder = TempDir::new().unwrap();
    let mut spec = spec(plugin, folder.path());
    let open = |spec: &_| open(spec, String::new(), [("KEY".into(), "very-secret".into())].into());

    assert!(open(&spec).err().unwrap().to_string().contains("allow = "));
    spec.allow = vec![server.origin()];
    assert!(open(&spec).err().unwrap().to_string().contains("LAMBDA_API_KEY"));
    spec.credential =
        Some(Credential { sources: vec![Source::Env("KEY".into())], scheme: Scheme::Bearer });
    let listing = block_on(open(&spec).unwrap().call(CloudCall::List));
    assert_eq!(listing, Ok(CloudReply::Listing(Listing::default())));
    assert_eq!(server.received()[0].headers["authorization"], "Bearer very-secret");
}
