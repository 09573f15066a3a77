//! Tests what only a terminal gets: questions and live progress. tmux acts as the terminal.

use schedhost_test_support::{require, sshd, wait};

use crate::{
    averaging::counter_world,
    world::{GATE, Running, World, assert_contains, files, require_numpy, require_ssh},
};

struct Terminal<'a>(&'a World);

impl<'a> Terminal<'a> {
    fn open(world: &'a World, arguments: &str) -> Self {
        let terminal = Self(world);
        let program = env!("CARGO_BIN_EXE_schedhost");
        let line = format!("{program:?} {arguments}; echo exited $?; sleep 600");
        terminal.tmux(&["new-session", "-d", "-x", "160", "-y", "40", "sh", "-c", &line]);
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        let mut tmux = self.0.program("tmux");
        Running::start(tmux.args(["-u", "-S"]).arg(self.0.out("tmux")).args(arguments))
            .finish()
            .exits(0)
            .stdout
    }

    #[track_caller]
    fn await_text(&self, text: &str) -> String {
        wait::for_value(text, || {
            Some(self.tmux(&["capture-pane", "-p", "-J"])).filter(|screen| screen.contains(text))
        })
    }

    /// Types a line once the prompt has turned off the echo, since it discards earlier input.
    fn answer_secretly(&self, answer: &str) {
        let tty = self.tmux(&["display-message", "-p", "#{pane_tty}"]);
        let settings =
            || Running::start(self.0.program("stty").args(["-F", tty.trim()])).finish().stdout;
        wait::until("the echo is off", || {
            settings().split_whitespace().any(|word| word == "-echo")
        });
        self.tmux(&["send-keys", answer, "Enter"]);
    }
}

#[test]
fn a_new_host_and_a_passphrase_are_asked_about_once_and_the_passphrase_is_not_stored() {
    require_ssh!();
    require!("terminals", "tmux");
    let world = World::new();
    let server = world.server(&[]);
    let key = world.home().join("key");
    sshd::keygen(&key, &["-N", "correct-horse"]);
    server.authorize(&sshd::public_key(&key));
    world.configure(&format!("[machines.lab]\nssh = {:?}\nkey = '~/key'", server.destination()));
    world.configure(&format!("[jobs.a]\ncommand = '{GATE}'"));

    let terminal = Terminal::open(&world, "run --detach");
    terminal.await_text("Trust ");
    terminal.tmux(&["send-keys", "y"]);
    terminal.await_text("Passphrase for");
    terminal.answer_secretly("wrong");
    terminal.await_text("That did not work");
    terminal.answer_secretly("correct-horse");
    terminal.await_text("exited 0");

    // The background scheduler logs in again without asking.
    world.await_shown("a", ": running");
    server.restart();
    world.open_gate();
    world.ok(&["wait"]);
    let stored = |path: &_| {
        String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).contains("correct-horse")
    };
    assert_eq!(files(&world.project()).into_iter().find(stored), None);
    world.ok(&["stop"]);
    world.sh(&[], "true").exits(1).says(&["home/key", "ssh-add"]);
}

#[test]
fn kill_asks_before_it_kills_everything() {
    require!("terminals", "tmux");
    for (answer, state) in [("n", "running"), ("y", "cancelled")] {
        let world = World::new();
        world.detach(&[], &format!("touch @OUT@/begun; {GATE}"));
        world.await_file("begun");
        let terminal = Terminal::open(&world, "kill");
        terminal.await_text("Kill all of these?");
        terminal.tmux(&["send-keys", answer]);
        terminal.await_text("exited");
        assert_eq!(world.job("1")["state"], state);
    }
}

#[test]
fn progress_is_redrawn_in_place() {
    require!("terminals", "tmux");
    let hook = "if rnd.number == 4: print('10%', '\\r50% of this round', end=''); gate()";
    let world = counter_world(&require_numpy!(), 2, 6, hook);
    let terminal = Terminal::open(&world, "run");
    let screen = terminal.await_text("50% of this round");
    assert_contains(&terminal.await_text("round 3/6"), &["loss 0.6667", "2 workers", "s left"]);
    assert!(!screen.contains("round 1/6") && !screen.contains("10%"), "{screen}");
    world.open_gate();
    terminal.await_text("exited 0");
}
