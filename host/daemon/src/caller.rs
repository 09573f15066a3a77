//! Identifies the user behind each request, and decides whether that user is let in.

use std::io;

use rustix::process::{Uid, geteuid};
use schedhost_api::{ApiError, ErrorCode};
use tokio::net::UnixStream;

/// The user who sent a request, as the operating system reports it. A client cannot choose this.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caller {
    pub uid: u32,
}

impl Caller {
    pub fn of_peer(stream: &UnixStream) -> io::Result<Self> {
        Ok(Self { uid: stream.peer_cred()?.uid() })
    }

    pub fn of_this_process() -> Self {
        Self { uid: geteuid().as_raw() }
    }

    /// Admits the user who runs the daemon, and root, who could read the state folder anyway.
    pub fn authorize(self, owner: Self) -> Result<(), ApiError> {
        if self.uid == owner.uid || self.uid == Uid::ROOT.as_raw() {
            return Ok(());
        }
        let message = format!(
            "this scheduler belongs to another user (uid {}); run schedhost as that user",
            owner.uid
        );
        Err(ApiError::new(ErrorCode::Forbidden, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_owner_and_root_are_admitted() {
        let owner = Caller { uid: 1000 };
        assert!(owner.authorize(owner).is_ok());
        assert!(Caller { uid: 0 }.authorize(owner).is_ok());
        assert_eq!(Caller { uid: 1001 }.authorize(owner).unwrap_err().code, ErrorCode::Forbidden);
    }
}
