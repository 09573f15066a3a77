//! Removes from a machine what has not been used for long.

use std::{convert::Infallible, path::Path, time::Duration};

use schedhost_protocol::machine::{EmptyTrash, FillTrash};
use tokio::time::sleep;

use crate::link::Connection;

const INTERVAL: Duration = Duration::from_secs(6 * 3600);

/// Moves old folders to the trash. A failure is ignored, since the next pass finds them again.
pub(super) async fn move_to_trash(Connection { session, facts }: &Connection) {
    let in_use = [Path::new(&facts.kit), facts.agent_folder()].map(Into::into).into();
    session.call(FillTrash { workdir: (&facts.workdir).into(), in_use }).await.ok();
}

/// Empties the trash now, and fills and empties it again at each interval.
pub(super) async fn run(connection: &Connection) -> Infallible {
    loop {
        let workdir = (&connection.facts.workdir).into();
        connection.session.call(EmptyTrash { workdir }).await.ok();
        sleep(INTERVAL).await;
        move_to_trash(connection).await;
    }
}
