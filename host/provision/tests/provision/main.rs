//! Tests of the gateway, against loopback servers and real programs.
#![allow(clippy::unwrap_used)]

mod credentials;
mod exec;
mod google;
mod grants;
mod http;

use std::{fmt::Debug, fs, path::PathBuf, sync::Arc};

use schedhost_core::{
    Fault,
    access::{Access, CloudIo, Credential, Request, Response, Scheme, Source},
};
use schedhost_provision::{Consent, Gateway, Grant, HostPlaceholders, Variables};
use schedhost_test_support::{http::Server, wait::TIMEOUT};
use tempfile::TempDir;

const KEY: &str = "5ecret/key+0123";

/// The gateway of a built-in adapter, and a folder that serves as both home and project folder.
struct Fixture {
    gateway: Gateway,
    home: TempDir,
}

impl Fixture {
    fn new(access: Access, variables: &[(&str, &str)]) -> Self {
        let home = tempfile::Builder::new().prefix("my home ").tempdir().unwrap();
        let grant = Grant::new(access, Consent { is_builtin: true, ..Consent::default() }).unwrap();
        let files = home.path().join("files");
        let folder = home.path().to_owned();
        let environment = environment(&[variables, &[("HOME", folder.to_str().unwrap())]].concat());
        let places = HostPlaceholders { project: "schedhost-mine".into(), files, folder };
        Self { gateway: Gateway::new(grant, places, environment), home }
    }

    /// Creates a gateway that sends [`KEY`] to these servers.
    fn with_key(servers: &[&Server], scheme: Scheme) -> Self {
        Self::new(access(servers, &[Source::Env("KEY".into())], scheme), &[("KEY", KEY)])
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.home.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    fn send(&self, method: &str, server: &Server, path: &str) -> Result<Response, Fault> {
        self.gateway.send(request(method, server, path), TIMEOUT)
    }
}

fn environment(variables: &[(&str, &str)]) -> Arc<Variables> {
    Arc::new(variables.iter().map(|&(name, value)| (name.into(), value.into())).collect())
}

fn access(servers: &[&Server], sources: &[Source], scheme: Scheme) -> Access {
    Access {
        origins: servers.iter().map(|server| server.origin()).collect(),
        credential: Some(Credential { sources: sources.into(), scheme }),
        ..Access::default()
    }
}

fn request(method: &str, server: &Server, path: &str) -> Request {
    Request { method: method.into(), url: server.origin() + path, ..Request::default() }
}

/// Asserts that `result` is the given variant of fault and that its message contains `words`.
/// Returns the whole message.
#[track_caller]
fn assert_fault<T: Debug>(
    result: Result<T, Fault>,
    variant: fn(String) -> Fault,
    words: &str,
) -> String {
    let fault = result.unwrap_err();
    let why = fault.to_string();
    assert!(fault == variant(why.clone()) && why.contains(words), "{fault:?}");
    why
}
