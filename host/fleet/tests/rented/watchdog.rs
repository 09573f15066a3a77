//! Tests the watchdog script in dash, bash and BusyBox.

use std::{
    fs,
    os::unix::{fs::symlink, process::CommandExt},
    path::Path,
    process::{Child, Command},
    thread,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};
use schedhost_core::Timestamp;
use schedhost_fleet::watchdog;
use schedhost_test_support::{require, wait};
use tempfile::TempDir;

use crate::host::now;

const UNATTENDED: Duration = Duration::from_secs(2);
/// A number of ticks that lasts longer than `UNATTENDED`.
const LONG_WAIT_TICKS: usize = 12;

/// A process group, which is killed when this is dropped.
struct Group(Child);

impl Group {
    fn start(command: &mut Command) -> Self {
        Self(command.process_group(0).spawn().unwrap())
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        kill_process_group(Pid::from_child(&self.0), Signal::KILL).ok();
        self.0.wait().unwrap();
    }
}

/// The running watchdog script, with adapter functions that only record that they were called.
pub struct Watchdog {
    _group: Group,
    notes: TempDir,
}

impl Watchdog {
    pub fn start(shell: &[&str], home: &Path, expiry: Option<Timestamp>, more: &str) -> Self {
        let notes = TempDir::new().unwrap();
        let script = format!(
            r#"set -eu
            login_home() {{ printf . >>ticks; echo "$LOGIN_HOME"; }}
            stop_machine() {{ echo stop >>calls; }}
            destroy_machine() {{ echo destroy >>calls; }}
            {more}
            {}"#,
            watchdog(expiry, UNATTENDED)
        );
        let mut command = Command::new(shell[0]);
        command.args(&shell[1..]).args(["-c", &script]).env("LOGIN_HOME", home);
        Self { _group: Group::start(command.current_dir(&notes)), notes }
    }

    pub fn calls(&self) -> String {
        self.read("calls").trim().replace('\n', " ")
    }

    #[track_caller]
    pub fn await_calls(&self, first: &str) {
        wait::until("the watchdog acts", || self.calls().len() >= first.len());
        assert!(self.calls().starts_with(first), "{}", self.calls());
    }

    pub fn await_ticks(&self, count: usize) {
        let target = self.ticks() + count;
        wait::until("the watchdog ticks", || self.ticks() >= target);
    }

    fn ticks(&self) -> usize {
        self.read("ticks").len()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.notes.path().join(name)).unwrap_or_default()
    }
}

fn in_each_shell(test: impl Fn(&[&str], &Path) + Sync) {
    require!("the watchdog", "dash", "bash", "busybox");
    thread::scope(|scope| {
        for shell in [&["dash"][..], &["bash"], &["busybox", "sh"]] {
            scope.spawn(|| test(shell, TempDir::with_prefix("a home ").unwrap().path()));
        }
    });
}

/// Runs `script` in this folder of the workdir, and claims the folder as a supervisor does.
fn supervise(home: &Path, folder: &str, script: &str) -> Group {
    const SUPERVISOR: &str = r#"read -r boot </proc/sys/kernel/random/boot_id
        echo "$$ $(cut -d ' ' -f 22 /proc/$$/stat) $boot 1" >pid; echo - - 0 >status
        trap : TERM; sh -c "$0"; echo "$? 1.0 0" >status; sleep 600"#;
    let folder = home.join(".schedhost").join(folder);
    fs::create_dir_all(&folder).unwrap();
    let group =
        Group::start(Command::new("sh").args(["-c", SUPERVISOR, script]).current_dir(&folder));
    wait::until("it is claimed", || folder.join("status").exists());
    group
}

#[test]
fn the_watchdog_fits_in_a_start_up_script() {
    assert!(watchdog(None, Duration::MAX).len() < 2000);
}

#[test]
fn a_machine_that_the_host_never_reached_stops_and_a_failed_call_is_repeated() {
    in_each_shell(|shell, home| {
        let failing = "stop_machine() { echo stop >>calls; exit 1; }";
        let watchdog = Watchdog::start(shell, home, None, failing);
        watchdog.await_calls("stop stop stop");
        assert!(watchdog.ticks() > 8);
        assert_eq!(fs::read_dir(home).unwrap().count(), 0, "root's files would lock the user out");
    });
}

#[test]
fn set_up_and_jobs_are_work_but_waiting_workers_and_leftovers_are_not() {
    in_each_shell(|shell, home| {
        let _worker = supervise(home, "work/o/members/1/0", "sleep 600");
        fs::write(home.join(".schedhost/work/o/members/1/waits"), "").unwrap();
        let _leftover = supervise(home, "work/o/members/2/0", "sleep 600 &");

        let mut work = supervise(home, "cache/h/env-1/1", "sleep 600");
        let watchdog = Watchdog::start(shell, home, None, "");
        for next in ["work/o/mirrors/m/setup/k/1", "work/o/members/3/0"] {
            watchdog.await_ticks(LONG_WAIT_TICKS);
            work = supervise(home, next, "sleep 600");
        }
        watchdog.await_ticks(LONG_WAIT_TICKS);
        assert_eq!(watchdog.calls(), "");
        drop(work);
        watchdog.await_calls("stop");
    });
}

#[test]
fn the_watchdog_sees_renewals_and_stops_the_machine_on_a_full_disk() {
    in_each_shell(|shell, home| {
        let workdir = home.join(".schedhost");
        fs::create_dir(&workdir).unwrap();
        symlink("/dev/full", workdir.join("stopped-at")).unwrap();
        let lease = fs::File::create(workdir.join("lease")).unwrap();
        let watchdog = Watchdog::start(shell, home, None, "");
        for _ in 0..LONG_WAIT_TICKS {
            lease.set_modified(std::time::SystemTime::now()).unwrap();
            watchdog.await_ticks(1);
        }
        assert_eq!(watchdog.calls(), "");
        watchdog.await_calls("stop");
    });
}

/// Shell text that removes the pause between ticks, and records the ticks before the first destroy.
const FAST_TICKS: &str = "sleep() { :; }
    destroy_machine() { echo destroy >>calls; cp -n ticks first; false; }";

fn expire(home: &Path) {
    fs::create_dir_all(home.join(".schedhost")).unwrap();
    fs::write(home.join(".schedhost/lease"), format!("{} 1\n", now().0 / 1000)).unwrap();
}

#[test]
fn an_expired_machine_with_no_results_waits_for_the_host_and_is_then_destroyed() {
    in_each_shell(|shell, home| {
        expire(home);
        let watchdog = Watchdog::start(shell, home, None, FAST_TICKS);
        watchdog.await_calls("destroy destroy");
        // The watchdog waits for twenty seconds of quarter-second ticks.
        assert_eq!(watchdog.read("first").len(), 81);
    });
}

#[test]
fn an_expired_machine_with_results_stops_and_leaves_its_job_no_exit_code() {
    in_each_shell(|shell, home| {
        let _work = supervise(home, "work/o/members/1/0", "sleep 600");
        // A job has a process group of its own, which its status names.
        let mut job =
            Group::start(Command::new("sh").args(["-c", "trap 'exit 0' TERM; sleep 600 & wait"]));
        let status = format!("- - {}", job.0.id());
        let folder = home.join(".schedhost/work/o/members/1/0");
        fs::write(folder.join("status"), format!("{status}\n")).unwrap();
        expire(home);
        let watchdog = Watchdog::start(shell, home, None, FAST_TICKS);
        watchdog.await_ticks(200);
        assert!(watchdog.calls().split(' ').all(|call| call == "stop"), "{}", watchdog.calls());

        let pid = fs::read_to_string(folder.join("pid")).unwrap();
        let stat = fs::read_to_string(format!("/proc/{}/stat", pid.split(' ').next().unwrap()));
        assert!(stat.unwrap().contains(") Z "), "the supervisor could still note an exit");
        assert_eq!(fs::read_to_string(folder.join("status")).unwrap().trim(), status);
        assert_eq!(job.0.try_wait().unwrap().map(|exit| exit.code()), Some(None));
    });
}

#[test]
fn an_expired_machine_that_cannot_stop_is_destroyed_in_the_end() {
    in_each_shell(|shell, home| {
        fs::create_dir_all(home.join(".schedhost/work/o/members/1")).unwrap();
        expire(home);
        let failing = format!("{FAST_TICKS}; stop_machine() {{ echo stop >>calls; false; }}");
        let watchdog = Watchdog::start(shell, home, None, &failing);
        watchdog.await_calls(&format!("{}destroy", "stop ".repeat(8)));
    });
}
