//! A russh session, and the answers to russh's callbacks.

use std::sync::Arc;

use russh::{
    Channel,
    client::{self, ChannelOpenHandle, DisconnectReason, Handler, Msg},
    keys::PublicKeyOrCertificate,
};

use crate::{Answers, Error, known_hosts::KnownHosts};

pub type Session = client::Handle<Client>;

/// The handler of russh's callbacks.
pub struct Client {
    pub known_hosts: Arc<KnownHosts>,
    pub answers: Answers,
}

/// Ends the connection when the server opens a channel. This client never asks for one, and russh
/// would otherwise accept and keep any number of them.
macro_rules! refuse_channels {
    ($($callback:ident($($detail:ty),*)),*) => {$(
        async fn $callback(
            &mut self,
            _: Channel<Msg>,
            $(_: $detail,)*
            _: ChannelOpenHandle,
            _: &mut client::Session,
        ) -> Result<(), Error> {
            Err(Error::transient("the server opened a channel that was not requested"))
        }
    )*};
}

impl Handler for Client {
    type Error = Error;

    refuse_channels!(
        server_channel_open_agent_forward(),
        server_channel_open_direct_streamlocal(&str),
        server_channel_open_direct_tcpip(&str, u32, &str, u32),
        server_channel_open_forwarded_streamlocal(&str),
        server_channel_open_forwarded_tcpip(&str, u32, &str, u32),
        server_channel_open_session(),
        server_channel_open_x11(&str, u32)
    );

    async fn check_server_key(
        &mut self,
        presented: &PublicKeyOrCertificate,
    ) -> Result<bool, Error> {
        self.known_hosts.check(presented, &self.answers).map(|()| true)
    }

    /// Turns a disconnect for too many failed tries into an error. The error is returned to whoever
    /// awaits the session, as a login does when it is disconnected.
    async fn disconnected(&mut self, reason: DisconnectReason<Error>) -> Result<(), Error> {
        match reason {
            DisconnectReason::ReceivedDisconnect(disconnect)
                if disconnect.message.contains("authentication failures") =>
            {
                Err(Error::permanent(
                    "authentication failed: the server allows no more tries; name the right key in \
                     the machine's `key`, or set IdentityFile and `IdentitiesOnly yes` in \
                     ~/.ssh/config",
                ))
            }
            reason => {
                tracing::debug!("ssh connection ended: {reason:?}");
                Ok(())
            }
        }
    }
}
