//! Tests of running an adapter's declared commands.

use std::{fs, process, thread, time::Duration};

use schedhost_core::{
    Fault,
    access::{Access, CloudIo, Command, Output, Scheme, Source},
};
use schedhost_test_support::wait::{self, TIMEOUT};

use crate::{Fixture, KEY, access, assert_fault};

/// Creates a gateway with one declared command, which is named `it`.
fn fixture_with_command(argv: &[&str]) -> Fixture {
    let argv = argv.iter().map(|&word| word.into()).collect();
    let env = vec![("PLACE".into(), "in {project}".into())];
    let access = Access {
        commands: vec![Command { name: "it".into(), argv, env }],
        files: vec![("note.txt".into(), "{as written}".into())],
        ..access(&[], &[Source::Env("KEY".into())], Scheme::Bearer)
    };
    Fixture::new(access, &[("PATH", "/usr/bin:/bin"), ("KEY", KEY)])
}

fn run(fixture: &Fixture, values: &[(&str, &str)]) -> Result<Output, Fault> {
    let values = values.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    fixture.gateway.run("it", values, TIMEOUT)
}

#[test]
fn a_value_stays_text_inside_its_word() {
    let fixture = fixture_with_command(&[
        "printf",
        "[%s]",
        "{a}",
        "--b={b}",
        "{{end}} {A} ${} {a",
        "{label}",
    ]);
    let text = "é $(id) '; {project} *";
    let output = run(&fixture, &[("a", text), ("b", "-x"), ("label", "schedhost-1")]).unwrap();
    assert_eq!(
        output.stdout,
        format!("[{text}][--b=-x][{{{{end}}}} {{A}} ${{}} {{a][schedhost-1]")
    );
}

#[test]
fn values_that_could_change_a_commands_meaning_are_refused() {
    let fixture = fixture_with_command(&["touch", "{a}{b}", "{label}"]);
    for (name, value, words) in [
        ("a", "-r", "hyphen"),
        ("b", "-r", "hyphen"),
        ("a", "x\ny", "control character"),
        ("a", &"x".repeat(1 << 20), "longer than"),
        ("label", "postgres", "begins with schedhost-"),
        ("label", "schedhost-1/../x", "plain name"),
        ("project", "schedhost-theirs", "not a placeholder"),
        ("c", "x", "not a placeholder"),
    ] {
        let values = [(name, value), ("a", ""), ("b", "x"), ("label", "schedhost-1")];
        assert_fault(run(&fixture, &values), Fault::Invalid, words);
    }
    assert_fault(run(&fixture, &[("a", "x")]), Fault::Invalid, "{b} has no value");
    assert_fault(fixture.gateway.run("other", Vec::new(), TIMEOUT), Fault::Invalid, "no command");
    assert_eq!(fs::read_dir(&fixture.home).unwrap().count(), 0, "nothing was run or written");
}

#[test]
fn the_host_fills_its_own_placeholders() {
    let script = r#"cat "$0/note.txt"; echo " $PLACE"; test . -ef "$1" && echo oops >&2; exit 3"#;
    let output =
        run(&fixture_with_command(&["sh", "-c", script, "{files}", "{folder}"]), &[]).unwrap();
    let stdout = "{as written} in schedhost-mine\n".into();
    assert_eq!(output, Output { code: 3, stdout, stderr: "oops\n".into() });
}

#[test]
fn a_program_gets_the_users_variables_without_the_key_and_its_output_is_redacted() {
    let output = run(&fixture_with_command(&["env"]), &[]).unwrap();
    let names: Vec<_> = output.stdout.lines().filter_map(|line| line.split('=').next()).collect();
    assert_eq!(names, ["HOME", "PATH", "PLACE"]);

    let fixture = fixture_with_command(&["sh", "-c", "cat copy; cat copy >&2"]);
    fixture.write("copy", KEY);
    let Output { stdout, stderr, .. } = run(&fixture, &[]).unwrap();
    assert_eq!([stdout, stderr], ["[hidden]"; 2]);
}

#[test]
fn a_missing_program_is_denied() {
    assert_fault(
        run(&fixture_with_command(&["no-such-program"]), &[]),
        Fault::Denied,
        "no-such-program; install it",
    );
}

#[test]
fn a_program_that_exceeds_a_limit_is_stopped_with_its_children() {
    assert_fault(run(&fixture_with_command(&["yes"]), &[]), Fault::Unknown, "8 MiB");

    let fixture = fixture_with_command(&["sh", "-c", "sleep 600 & echo $! >pid; wait"]);
    assert_fault(
        fixture.gateway.run("it", Vec::new(), Duration::from_secs(3)),
        Fault::Unknown,
        "after 3s",
    );
    let pid = fs::read_to_string(fixture.home.path().join("pid")).unwrap();
    wait::until("the child is dead", || {
        let state = process::Command::new("ps").args(["-ostat=", "-p", pid.trim()]).output();
        matches!(state.unwrap().stdout.first(), None | Some(b'Z'))
    });
}

#[test]
fn runs_of_one_command_do_not_overlap() {
    let fixture = fixture_with_command(&["sh", "-c", "mkdir alone && sleep 0.1 && rmdir alone"]);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(run(&fixture, &[]).unwrap().code, 0));
        }
    });
}
