//! Starts the fake clouds of `tests/fake-clouds`, whose README lists their knobs, faults and
//! controls.

use std::{
    env,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use serde_json::Value;
use tempfile::TempDir;
use ureq::Agent;

/// A fake provider on loopback. Dropping it ends the server and all that its instances run.
pub struct FakeCloud {
    server: Child,
    info: Value,
    agent: Agent,
    _root: TempDir,
}

impl FakeCloud {
    /// Starts a fake vast.ai, which any Python can run.
    pub fn vast() -> Self {
        Self::start("vast")
    }

    /// Starts a fake Compute Engine, which needs the packages that `cargo xtask test` installs.
    pub fn gce() -> Self {
        Self::start("gce")
    }

    /// Returns the API's address, as `http://127.0.0.1:PORT`.
    pub fn endpoint(&self) -> &str {
        self.info_field("endpoint")
    }

    /// Returns the user who may log in to instances.
    pub fn user(&self) -> &str {
        self.info_field("user")
    }

    /// Returns vast.ai's API key.
    pub fn key(&self) -> &str {
        self.info_field("key")
    }

    /// Returns Compute Engine's project.
    pub fn project(&self) -> &str {
        self.info_field("project")
    }

    /// Returns the file with Compute Engine's credentials for a service account.
    pub fn service_account_file(&self) -> &Path {
        self.info_field("service_account_file").as_ref()
    }

    /// Returns the file with Compute Engine's credentials for a user.
    pub fn authorized_user_file(&self) -> &Path {
        self.info_field("authorized_user_file").as_ref()
    }

    /// Returns the port of every Compute Engine instance's sshd.
    pub fn ssh_port(&self) -> u16 {
        serde_json::from_value(self.info["ssh_port"].clone()).expect("this fake has an ssh_port")
    }

    /// Changes the fake's settings to those in the JSON object `knobs`.
    pub fn set(&self, knobs: Value) {
        self.post("set", knobs);
    }

    /// Queues a fault, or a list of them.
    pub fn fault(&self, fault: Value) {
        self.post("faults", fault);
    }

    /// Returns the fake's own record of the bill, instances, requests and violations.
    pub fn ledger(&self) -> Value {
        self.post("ledger", Value::Null)
    }

    /// Calls a control, such as `revoke`, and panics if it is refused.
    pub fn post(&self, control: &str, body: Value) -> Value {
        let url = format!("{}/_fake/{control}", self.endpoint());
        let mut reply = self.agent.post(&url).send(body.to_string()).expect("the fake answers");
        let text = reply.body_mut().read_to_string().expect("the reply is whole");
        assert!(reply.status().is_success(), "{control} {body}: {text}");
        serde_json::from_str(&text).expect("the reply is JSON")
    }

    fn start(cloud: &str) -> Self {
        let root = TempDir::with_prefix("cloud-").expect("a temporary folder");
        let mut server = Command::new(python())
            .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("../fake-clouds/serve.py"))
            .args([cloud, "--root"])
            .arg(root.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("Python runs");
        let mut line = String::new();
        let output = server.stdout.take().expect("piped");
        BufReader::new(output).read_line(&mut line).expect("the fake's output is text");
        let info = serde_json::from_str(&line)
            .expect("the fake starts: SCHEDHOST_TEST_PYTHON names an environment for it");
        let agent = Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
        Self { server, info, agent, _root: root }
    }

    fn info_field(&self, name: &str) -> &str {
        self.info[name].as_str().unwrap_or_else(|| panic!("this fake has no {name}"))
    }
}

impl Drop for FakeCloud {
    fn drop(&mut self) {
        // `wait` first closes the server's standard input, which tells the server to exit.
        let _ = self.server.wait();
    }
}

fn python() -> PathBuf {
    let environment = env::var_os("SCHEDHOST_TEST_PYTHON");
    environment.map_or_else(|| "python3".into(), |folder| Path::new(&folder).join("bin/python"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::suite;

    #[test]
    fn both_fakes_accept_controls_and_end_when_dropped() {
        if env::var_os("SCHEDHOST_TEST_PYTHON").is_none() {
            return suite::skip("fake clouds", "`cargo xtask test`, for Python packages");
        }
        for cloud in [FakeCloud::vast(), FakeCloud::gce()] {
            cloud.fault(json!({"call": "list", "kind": "drop"}));
            cloud.post("plant", json!({"label": "theirs"}));
            assert_eq!(cloud.ledger()["instances"][0]["label"], "theirs");
            let process = PathBuf::from(format!("/proc/{}", cloud.server.id()));
            drop(cloud);
            assert!(!process.exists());
        }
    }
}
