//! Tests which paths the ignore rules and the size limits leave out of a project.

use crate::upload;
use std::{
    collections::BTreeSet,
    fs::{self, File},
    path::{Path, PathBuf},
};

use fastrand::Rng;
use schedhost_snapshot::{IgnoreRules, Reserved, survey};
use schedhost_test_support::require;

use crate::{Fixture, run, write};

fn sent_files(project: &Path, rules: &IgnoreRules) -> Vec<String> {
    let files = survey(project, rules, &[]).unwrap().files;
    files.into_iter().map(|(path, _)| path.display().to_string()).collect()
}

fn random_ignore_file(random: &mut Rng) -> String {
    const PARTS: &str = r"a|b|data|x.py|*|**|*.py|d*|?|[ab]|[!a]|?**|{a,b}|\#x|#x|\!x|x\ |x y|é|[x|x.|*.|***|[[:alpha:]]";
    let choices = Vec::from_iter(PARTS.split('|'));
    let newline = random.choice(["\n", "\r\n"]).unwrap();
    let mut text = random.choice(["", "", "\u{feff}"]).unwrap().to_owned();
    for _ in 0..random.usize(1..6) {
        let depth = random.choice([1, 1, 1, 2, 2, 3]).unwrap();
        let parts = Vec::from_iter((0..depth).map(|_| *random.choice(&choices).unwrap()));
        text += random.choice(["", "", "", "/", "!", "!/"]).unwrap();
        text += &parts.join("/");
        text += random.choice(["", "", "", "/", "  "]).unwrap();
        text += newline;
    }
    text
}

#[test]
fn random_trees_match_git_with_and_without_a_repository() {
    require!("snapshot", "git");
    const FILES: &[&str] =
        &["c", "x.py", "{a,b}", "#x", "!x", "x ", "x y", "é", "[x", "x.", "d\nd"];
    for seed in 0..100 {
        let fixture = Fixture::new();
        let mut random = Rng::with_seed(seed);
        for index in 0..50 {
            let names = (0..random.usize(..4)).map(|_| random.choice(["a", "b", "data"]).unwrap());
            let folder = PathBuf::from_iter(names);
            if index < 4 {
                fixture.write(folder.join(".gitignore"), random_ignore_file(&mut random));
            }
            fixture.write(folder.join(random.choice(FILES).unwrap()), "");
        }
        let without = sent_files(&fixture.project, &IgnoreRules::default());
        run(&fixture.project, &["git", "init", "--quiet"]);
        let git = run(&fixture.project, &["git", "ls-files", "-coz", "--exclude-standard"]);
        let git = String::from_utf8(git).unwrap();
        let git = BTreeSet::from_iter(git.split_terminator('\0').map(String::from));
        for ours in [without, sent_files(&fixture.project, &IgnoreRules::default())] {
            let ours = BTreeSet::from_iter(ours);
            let differences = Vec::from_iter(ours.symmetric_difference(&git));
            let excluded = survey(&fixture.project, &IgnoreRules::default(), &[]).unwrap().excluded;
            assert!(differences.is_empty(), "seed {seed}: {differences:?} with {excluded:#?}");
        }
    }
}

#[test]
fn each_exclusion_names_its_rule() {
    let fixture = Fixture::new();
    fixture.write(".gitignore", "# big\n!.*\n/data\n*.pt\n[oops\n");
    fixture.write("src/.schedhostignore", "notes.md");
    for file in [
        ".git/HEAD",
        ".schedhost/db",
        "data/train.bin",
        "env/pyvenv.cfg",
        "logs/1",
        "sets/owt/1",
        "src/__pycache__/a.pyc",
        "src/data/loader.py",
        "src/notes.md",
        "state/db",
        "target/CACHEDIR.TAG",
    ] {
        fixture.write(file, "12345");
    }
    let rules = IgnoreRules {
        exclude: vec![
            ("./sets/owt/".into(), Reserved::DataSet),
            ("state".into(), Reserved::StateFolder),
        ],
        patterns: vec!["logs".into()],
        ..IgnoreRules::default()
    };
    let survey = survey(&fixture.project, &rules, &[]).unwrap();
    let excluded = survey
        .excluded
        .iter()
        .map(|excluded| (excluded.path.to_str().unwrap(), excluded.rule.as_str()));
    let expected = [
        (".git", "built in: .git"),
        (".schedhost", "built in: .schedhost"),
        ("data", ".gitignore:3: /data"),
        ("env", "built in: a virtual environment (pyvenv.cfg)"),
        ("logs", "pattern: logs"),
        ("sets/owt", "a data set"),
        ("src/__pycache__", "built in: __pycache__"),
        ("src/notes.md", "src/.schedhostignore:1: notes.md"),
        ("state", "the state folder"),
        ("target", "built in: a cache (CACHEDIR.TAG)"),
    ];
    assert_eq!(Vec::from_iter(excluded), expected);
    assert_eq!(survey.files.last(), Some(&("src/data/loader.py".into(), 5)));
    assert_eq!(survey.warnings, [".gitignore:5: [oops is not a valid pattern and matches nothing"]);
}

#[test]
fn schedhostignore_outranks_all_but_excluded_paths() {
    let fixture = Fixture::new();
    fixture.write(".schedhostignore", ".*ignore\n!best.pt\n!.git\n!env\n!owt\n!logs");
    fixture.write("models/.gitignore", "*.pt");
    let wanted = [".git/HEAD", "env/pyvenv.cfg", "logs/1", "models/best.pt"];
    for file in wanted.into_iter().chain(["models/last.pt", "owt/1"]) {
        fixture.write(file, "");
    }
    let rules = IgnoreRules {
        exclude: vec![("owt".into(), Reserved::DataSet)],
        patterns: vec!["logs".into()],
        ..IgnoreRules::default()
    };
    assert_eq!(sent_files(&fixture.project, &rules), wanted);
}

#[test]
fn parent_ignore_files_apply_within_a_repository_but_never_exclude_the_project() {
    let fixture = Fixture::new();
    let sent_files = || sent_files(&fixture.project, &IgnoreRules::default());
    for file in ["a.log", "a.pt", "a.py", "vendor/.git", "vendor/b.pt"] {
        fixture.write(file, "");
    }
    write(&fixture.sibling_path(".gitignore"), "/project/\n*.pt");
    assert_eq!(sent_files(), ["a.log", "a.pt", "a.py", "vendor/b.pt"]);
    write(&fixture.sibling_path(".git/info/exclude"), "/project/a.log");
    assert_eq!(sent_files(), ["a.py", "vendor/b.pt"]);
    write(&fixture.sibling_path(".gitignore"), "*");
    assert_eq!(sent_files(), ["a.pt", "a.py", "vendor/b.pt"]);
    write(&fixture.sibling_path(".gitignore"), "*\n!*/\n!*.py");
    assert_eq!(sent_files(), ["a.py", "vendor/b.pt"]);
}

#[test]
fn a_huge_project_is_refused_before_anything_is_copied() {
    let fixture = Fixture::new();
    fixture.write("a.py", "print()");
    for (file, gibibytes) in [("ckpt/1", 6), ("data/1", 15)] {
        fixture.write(file, "");
        File::create(fixture.project.join(file)).unwrap().set_len(gibibytes << 30).unwrap();
    }
    let message = upload(&fixture.blob_store, &fixture.project, &IgnoreRules::default())
        .unwrap_err()
        .to_string();
    let largest = r#""data" (at least 15.0 GiB), "ckpt" (at least 6.0 GiB);"#;
    for part in ["20.0 GiB", largest, ".schedhostignore", "`data`"] {
        assert!(message.contains(part), "{message}");
    }
    assert_eq!(fs::read_dir(fixture.sibling_path("vault/blobs")).unwrap().count(), 0);
}
