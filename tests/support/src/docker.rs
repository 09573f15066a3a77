//! Real containers for tests, from an image that is built locally and so needs no registry.

use std::{
    env,
    fs::{self, File},
    process::{Command, Stdio},
};

use crate::{process::output, suite};

/// A Debian image with sshd, Python, venv and pip. Remove the image to have it rebuilt.
pub const BASE_IMAGE: &str = "schedhost-test-base";
const PACKAGES: &str = "ca-certificates,openssh-server,procps,python3,python3-pip,python3-venv";
const CERTIFICATES: &str = "etc/ssl/certs/ca-certificates.crt";

/// Returns [`BASE_IMAGE`], and builds it if necessary. If a prerequisite is missing, records
/// `suite` as skipped and returns `None`.
pub fn base_image(suite: &str) -> Option<&'static str> {
    let missing = if !succeeds(&["version"]) {
        "a running Docker"
    } else if !succeeds(&["compose", "version"]) && suite::program("docker-compose").is_none() {
        "Docker Compose"
    } else if ensure_base_image() {
        return Some(BASE_IMAGE);
    } else {
        "debootstrap, and root"
    };
    suite::skip(suite, missing);
    None
}

fn ensure_base_image() -> bool {
    // This lock keeps other tests, of this binary or another, from building the image too.
    let lock_file = File::create(env::temp_dir().join("schedhost-test-base.lock"));
    let lock_file = lock_file.expect("the temporary folder is writable");
    lock_file.lock().expect("the lock is given");
    if succeeds(&["image", "inspect", BASE_IMAGE]) {
        return true;
    }
    let is_root = rustix::process::geteuid().is_root();
    let Some(debootstrap) = suite::program("debootstrap").filter(|_| is_root) else { return false };

    let folder = tempfile::tempdir().expect("a temporary folder");
    let root = folder.path().join("root");
    let archive = folder.path().join("root.tar");
    let options = ["--variant=minbase", "--include", PACKAGES, "bookworm"];
    output(Command::new(debootstrap).args(options).arg(&root));
    // Whatever package index this machine trusts, pip in a container trusts too.
    fs::copy(format!("/{CERTIFICATES}"), root.join(CERTIFICATES)).expect("certificates to copy");
    fs::write(root.join("etc/pip.conf"), format!("[global]\ncert = /{CERTIFICATES}\n"))
        .expect("the image's folder is writable");
    let excludes = ["--exclude=./var/cache/apt/archives/*.deb", "--exclude=./usr/share/doc/*"];
    output(
        Command::new("tar").args(excludes).arg("-cf").arg(&archive).arg("-C").arg(&root).arg("."),
    );
    output(Command::new("docker").arg("import").arg(archive).arg(BASE_IMAGE));
    true
}

/// Runs `docker` and returns its trimmed output.
///
/// # Panics
/// Panics if the command fails.
#[track_caller]
pub fn docker(arguments: &[&str]) -> String {
    output(Command::new("docker").args(arguments))
}

/// A Compose project. Dropping it removes whatever a failed test has left of it.
pub struct Project(pub String);

impl Project {
    /// Returns the names of the project's containers, whether or not they are running.
    pub fn containers(&self) -> Vec<String> {
        self.list(&["container", "ls", "--all", "--format={{.Names}}"])
    }

    /// # Panics
    /// Panics if the project has any container, network or volume.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        let left = [self.containers(), self.names_of("network"), self.names_of("volume")].concat();
        assert!(left.is_empty(), "{} has left {left:?}", self.0);
    }

    fn names_of(&self, kind: &str) -> Vec<String> {
        self.list(&[kind, "ls", "--format={{.Name}}"])
    }

    fn list(&self, command: &[&str]) -> Vec<String> {
        let filter = format!("--filter=label=com.docker.compose.project={}", self.0);
        docker(&[command, &[&filter]].concat()).lines().map(String::from).collect()
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        for container in self.containers() {
            succeeds(&["rm", "--force", "--volumes", &container]);
        }
        for kind in ["network", "volume"] {
            for name in self.names_of(kind) {
                succeeds(&[kind, "rm", &name]);
            }
        }
    }
}

fn succeeds(arguments: &[&str]) -> bool {
    let mut docker = Command::new("docker");
    docker.args(arguments).stdout(Stdio::null()).stderr(Stdio::null());
    docker.status().is_ok_and(|status| status.success())
}
