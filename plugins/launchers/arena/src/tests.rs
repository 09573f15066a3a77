use std::process::Command;

use schedhost_sdk::{delegation::Phase, launcher::Member, parse_settings};
use schedhost_test_support::fuzz;

use super::*;

fn submit(settings: &str, launch: &Launch) -> Result<Vec<String>, String> {
    let handover = Handover { image: Some("image:1".into()), ..Handover::example() };
    let arena: Arena = parse_settings(settings)?;
    Ok(arena.delegate(launch, launch.plain_plan(), &handover)?.submit)
}

/// Returns the options between the image and the command.
fn replicas(kind: &str, roles: &[&str]) -> Result<String, String> {
    let members = roles.iter().zip(0..).map(|(role, slot)| Member::example(slot).in_role(role));
    let words = submit(&format!(r#"{{"kind": "{kind}"}}"#), &Launch::example(members))?;
    Ok(words[5..words.len() - 1].join(" "))
}

#[test]
fn each_kind_has_its_own_options_for_cpus() {
    assert_eq!(replicas("mpijob", &["a", "a"]).unwrap(), "--workers=2 --cpu=1");
    assert_eq!(replicas("pytorchjob", &["a"]).unwrap(), "--workers=1 --cpu=1");
    assert_eq!(replicas("tfjob", &["a", "a"]).unwrap(), "--workers=2 --worker-cpu=1");
    assert_eq!(replicas("tfjob", &["a"]).unwrap(), "--workers=1 --chief-cpu=1 --worker-cpu=1");
    assert_eq!(
        replicas("tfjob", &["chief", "ps", "ps"]).unwrap(),
        "--workers=0 --chief --chief-cpu=1 --ps=2 --ps-cpu=1"
    );
    assert!(replicas("tfjob", &["chief", "worker"]).unwrap_err().contains("merge"));
    assert!(replicas("mpijob", &["ps", "worker"]).unwrap_err().contains("only a tfjob"));
}

#[test]
fn a_variable_that_would_not_reach_the_workers_of_mpirun_is_refused() {
    let with = |command: &[&str]| {
        let member = Member::example(0).running(command.iter().copied());
        submit(r#"{"kind": "mpijob"}"#, &Launch::example([member]).with_env("CONFIG", r#"{"a":1}"#))
    };
    assert!(with(&["mpirun", "train"]).unwrap_err().contains("mpirun -x CONFIG"));
    assert!(with(&["mpirun", "-x", "CONFIG", "train"]).is_ok());
}

#[test]
fn awkward_text_is_kept_from_yaml_and_kubernetes_and_reaches_the_program() {
    for text in ["a: b #c", "$$$ $(HOME) $HOME", "it's \"x\" \\", "one\ntwo\t*  ", "end:", "x:"] {
        let command = ["sh", "-c", r#"printf '<%s>' "$NOTE" "$@""#, "sh", text, text];
        let launch = Launch::example([Member::example(0).running(command)]).with_env("NOTE", text);
        let words = submit("{}", &launch).unwrap();
        let line = words.last().unwrap();
        let traps = [": ", " #", "$$", "$(", "\n", "\t"];
        assert!(
            !traps.iter().any(|sequence| line.contains(sequence)) && !line.ends_with(':'),
            "{line}"
        );

        let carried = words.iter().find_map(|word| word.strip_prefix("--env=NOTE="));
        assert_eq!(carried.is_some(), !text.contains(['$', '"', '\n']), "{text}");
        let mut shell = Command::new("sh");
        let output = shell.args(["-c", line]).envs(carried.map(|it| ("NOTE", it))).output();
        assert_eq!(output.unwrap().stdout, format!("<{text}>").repeat(3).as_bytes(), "{line}");
    }
}

#[test]
fn a_pod_says_why_its_job_waits() {
    let read = |status: &str, pod: &str| {
        let job =
            format!(r#"WARN {{"status": "{status}", "instances": [{{"status": "{pod}"}}]}} x"#);
        status::parse_get(&Output::success(&job)).map(|status| (status.phase, status.detail))
    };
    assert_eq!(read("QUEUING", "Pending"), Ok((Phase::Waiting, "QUEUING".into())));
    assert_eq!(read("PENDING", "ErrImagePull"), Ok((Phase::Waiting, "ErrImagePull".into())));
    assert_eq!(read("FAILED", "OOMKilled"), Ok((Phase::Failed, "OOMKilled".into())));
    assert!(read("UNKNOWN", "Running").is_err());
}

#[test]
fn a_log_comes_whole_and_once_wherever_it_is_cut() {
    let lines = [(1, "a\n"), (1, "a\n"), (2, "b c\n"), (2, "\n"), (4, "no end")];
    let since = |cursor: &str| {
        let stamp = |second| format!("2025-01-31T12:00:0{second}");
        let from = cursor.split_once('@').map_or("", |(_, second)| second).trim_end_matches('Z');
        let kept = lines.iter().filter(|(second, _)| stamp(second).as_str() >= from);
        kept.map(|(second, text)| format!("{}.5Z {text}", stamp(second))).collect::<String>()
    };
    let all = since("");
    for cut in all.find(' ').unwrap() + 1..=all.len() {
        let first = logs::read("", &all.as_bytes()[..cut]);
        let second = logs::read(&first.cursor, since(&first.cursor).as_bytes());
        assert_eq!([first.text, second.text].concat(), b"a\na\nb c\n\nno end", "cut at {cut}");
        assert_eq!(logs::read(&second.cursor, since(&second.cursor).as_bytes()).text, b"");
    }
}

#[test]
fn a_rotated_log_loses_none_of_what_is_left() {
    let excerpt = logs::read("99@2025-01-31T12:00:01Z", b"2025-01-31T12:00:09.1Z later\n");
    assert_eq!((&*excerpt.text, &*excerpt.cursor), (&b"later\n"[..], "6@2025-01-31T12:00:09Z"));
}

#[test]
fn fuzz_pod_logs() {
    let sample =
        "2025-01-31T12:00:01.5Z a\n2025-01-31T12:00:01.7Z b\nc\n2025-01-31T12:00:02+01:00 d";
    fuzz::run(3000, &[sample], |printed| {
        let first = logs::read("", printed);
        assert!(first.text.len() <= printed.len());
        assert_eq!(logs::read(&first.cursor, printed).text, b"", "it is read twice");
        !first.text.is_empty()
    });
}
