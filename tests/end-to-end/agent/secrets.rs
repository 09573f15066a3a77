//! Tests that a secret reaches no log file on the machine.

use std::{fs, path::PathBuf};

use schedhost_test_support::wait;

use crate::world::{GATE, World, files, require_ssh};

#[test]
fn a_secret_is_masked_on_the_machine_even_if_it_is_written_in_pieces() {
    require_ssh!();
    let world = World::new().with_variable("TOKEN", "hunter2-swordfish");
    let server = world.add_machine("lab", "");
    world.write(
        "job.sh",
        &format!(
            "printf 'token=%s' \"${{TOKEN%-*}}\"; {GATE}; echo \"-${{TOKEN#*-}}.\"\n\
             printf '%s hun' \"$TOKEN\" >&2"
        ),
    );
    world.configure(
        "[jobs.a]\ncommand = 'sh job.sh'\nsetup = 'echo \"setup=$TOKEN\"'\nsecrets = ['TOKEN']",
    );
    let texts_on_machine = || {
        let read =
            |file: PathBuf| Some(String::from_utf8_lossy(&fs::read(file).ok()?).into_owned());
        // Reading the wake FIFO would never end.
        let regular = files(&server.home()).into_iter().filter(|file| file.is_file());
        regular.filter_map(read).collect::<Vec<_>>()
    };
    let run = world.start(&["run"]);
    wait::until("the first piece has been read", || {
        texts_on_machine().iter().any(|text| text.starts_with("token="))
    });
    world.open_gate();
    run.finish().exits(0);
    world.assert_nothing_left();

    let texts = texts_on_machine();
    assert!(!texts.iter().any(|text| text.contains("hunter2") || text.contains("swordfish")));
    let mask = "*".repeat(17);
    for log in [format!("setup={mask}\n"), format!("token={mask}.\n"), format!("{mask} hun")] {
        assert!(texts.contains(&log), "no log is {log:?}");
    }
}
