//! Removes from a machine what has not been used for long: see `sh/tidy.sh`.

use std::{convert::Infallible, time::Duration};

use tokio::time::sleep;

use crate::{link::Connection, quote::sh, session::Lane};

const INTERVAL: Duration = Duration::from_secs(6 * 3600);

/// Moves old folders to the trash. A failure is ignored, since the next pass finds them again.
pub(super) async fn move_to_trash(Connection { session, facts }: &Connection) {
    let settings = sh!("workdir={} kit={}\n", facts.workdir, facts.kit);
    session.run(Lane::Quick, &(settings + include_str!("../../sh/tidy.sh"))).await.ok();
}

/// Empties the trash now, and fills and empties it again at each interval.
pub(super) async fn run(connection: &Connection) -> Infallible {
    let empty_trash = sh!("remove {}/trash/*", connection.facts.workdir);
    loop {
        connection.session.run(Lane::Slow, &empty_trash).await.ok();
        sleep(INTERVAL).await;
        move_to_trash(connection).await;
    }
}
