//! Signals and stops all the processes that descend from a member.

use std::time::Duration;

use schedhost_core::{PlannedProcess, Signal};
use tokio::time::{Instant, sleep};

use super::{InheritedEnvironment, MemberFolder, hooks::Hooks};
use crate::{Error, Status, monitor, quote::sh, session::Lane};

/// The pause between checks for a stopping member's descendants doubles within these bounds.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Signaller<'a> {
    member: &'a MemberFolder,
    hooks: Hooks<'a>,
    process_count: usize,
}

impl<'a> Signaller<'a> {
    pub fn new(
        member: &'a MemberFolder,
        inherited: &'a InheritedEnvironment,
        plans: &'a [&'a PlannedProcess],
    ) -> Self {
        Self { member, hooks: Hooks::new(member, inherited, plans), process_count: plans.len() }
    }

    /// Passes on a signal that is not meant to end the member.
    pub async fn notify(&self, signal: Signal) -> Result<(), Error> {
        let Self { member, hooks, .. } = self;
        let signalled_by_hooks = hooks.signal(signal).await;
        let notify = sh!("notify {} {} {}", member.mark(), member.path(), signal);
        let script = exempt_script(&signalled_by_hooks) + &notify;
        member.link().run(Lane::Quick, &script).await.map(drop)
    }

    /// Signals all the member's descendants, and kills those that outlast `grace`. Returns the last
    /// status of each process.
    pub async fn stop(&self, signal: Signal, grace: Duration) -> Result<Vec<Status>, Error> {
        let Self { member, hooks, process_count } = self;
        // This uses `true`, since a failed redirection of `:` on a full disk would end the shell.
        let forbid_starts = sh!("true >{}/stopped || true; ", member.path());
        if hooks.has_signal_command() {
            member.link().run(Lane::Quick, &forbid_starts).await?;
        }
        let signalled_by_hooks = hooks.signal(signal).await;
        let preamble = forbid_starts + &exempt_script(&signalled_by_hooks);
        let mut found = signal_and_poll(member, &preamble, Some(signal), *process_count).await?;
        found.has_descendants |= !signalled_by_hooks.is_empty();

        let signalled = Instant::now();
        let mut pause = FIRST_PAUSE;
        let mut kill = None;
        while found.has_descendants {
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
            if kill.is_none() && signalled.elapsed() >= grace {
                kill = Some(Signal::Kill);
                hooks.signal(Signal::Kill).await;
            }
            found = signal_and_poll(member, "", kill, *process_count).await?;
        }
        hooks.clean_up().await?;
        member.machine().record_member_stop();
        Ok(found.statuses)
    }
}

/// Returns whether any process that descends from the member still runs.
pub(crate) async fn has_descendants(member: &MemberFolder) -> Result<bool, Error> {
    Ok(signal_and_poll(member, "", None, 0).await?.has_descendants)
}

/// What a search for a member's processes found.
struct Found {
    has_descendants: bool,
    statuses: Vec<Status>,
}

/// Runs the shell text `preamble`, sends any `signal` to the member's descendants, and polls
/// `process_count` processes, all in one request.
async fn signal_and_poll(
    member: &MemberFolder,
    preamble: &str,
    signal: Option<Signal>,
    process_count: usize,
) -> Result<Found, Error> {
    let signal = signal.map_or("0".to_owned(), |signal| signal.to_string());
    let send = sh!("signal_descendants {} {} {}", member.mark(), member.path(), signal);
    let poll = monitor::script((0..process_count).map(|index| member.process_folder(index)));
    let output = member.link().run(Lane::Quick, &format!("{preamble}{send}; {poll} || :")).await?;
    let (count, polled) = output.split_once('\n').unwrap_or_default();
    let statuses = monitor::parse(polled, process_count).unwrap_or_default();
    Ok(Found { has_descendants: count != "0", statuses })
}

/// Returns shell text that keeps the request's signal from the processes with these folders.
fn exempt_script(process_folders: &[String]) -> String {
    process_folders.iter().map(|folder| sh!("exempt {}; ", folder)).collect()
}
