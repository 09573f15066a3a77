//! A server of a labml_remote project.

use std::{fmt, path::PathBuf};

/// A machine that is reached over SSH.
#[derive(Clone, PartialEq, Eq)]
pub struct Server {
    pub name: String,
    pub hostname: String,
    /// The user name, which defaults to `ubuntu`.
    pub username: String,
    /// The key's path as written. `~` is not expanded, and a relative path starts at the project.
    pub private_key: Option<PathBuf>,
    pub password: Option<String>,
    /// The SSH port. labml_remote itself treats this as a custom property, and always uses port 22.
    pub port: Option<u16>,
}

impl Server {
    /// Returns the server as an SSH destination, `user@host[:port]`.
    pub fn destination(&self) -> String {
        let Self { username, hostname, .. } = self;
        match self.port {
            Some(port) if hostname.contains(':') => format!("{username}@[{hostname}]:{port}"),
            Some(port) => format!("{username}@{hostname}:{port}"),
            None => format!("{username}@{hostname}"),
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("name", &self.name)
            .field("hostname", &self.hostname)
            .field("username", &self.username)
            .field("private_key", &self.private_key)
            .field("password", &self.password.as_ref().map(|_| "<hidden>"))
            .field("port", &self.port)
            .finish()
    }
}
