//! Tests the reading of labml_remote's projects.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use schedhost_compat::labml::{Error, Project, Server, load};
use schedhost_test_support::require;

fn write(path: &Path, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

fn load_files(files: &[(&str, &[u8])]) -> Result<Option<Project>, Error> {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("mnist");
    for (path, contents) in files {
        write(&folder.join(path), contents);
    }
    load(&folder)
}

fn configs(text: impl AsRef<[u8]>) -> Result<Project, Error> {
    load_files(&[(".remote/configs.yaml", text.as_ref())]).map(Option::unwrap)
}

fn server(name: &str, hostname: &str) -> Server {
    Server {
        name: name.into(),
        hostname: hostname.into(),
        username: "ubuntu".into(),
        private_key: None,
        password: None,
        port: None,
    }
}

const SAMPLE: &str = "\
name: 2024
scripts_folder: scripts
servers:
  primary:
    hostname: 10.0.0.1
    username: zoë
    private_key: ~/.ssh/lab key
    gpus: [0, {kind: a100}]
  2:
    hostname: two.example.org
    username: null
    private_key:
    password: 0071.50
    port: '2222'
  1: {hostname: one, port: 22}
";

#[test]
fn servers_keep_their_order_and_their_text() {
    let project = configs(SAMPLE).unwrap();
    assert_eq!(project.name, "2024");
    let primary = Server {
        username: "zoë".into(),
        private_key: Some("~/.ssh/lab key".into()),
        ..server("primary", "10.0.0.1")
    };
    let password = Some("0071.50".into());
    let two = Server { password, port: Some(2222), ..server("2", "two.example.org") };
    assert_eq!(project.servers, [primary, two, Server { port: Some(22), ..server("1", "one") }]);
    assert!(!format!("{project:#?}").contains("0071"));
}

#[test]
fn files_saved_on_windows_read_the_same() {
    let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(configs(&windows).unwrap(), configs(SAMPLE).unwrap());
    assert_eq!(configs(utf16).unwrap(), configs(SAMPLE).unwrap());
}

#[test]
fn servers_inherit_keys() {
    let text = "
base: &base {username: lab, port: 2200}
other: &other {<<: *base, username: guest, password: 1}
servers:
  a: {<<: *base, hostname: a, port: 22}
  b: {<<: [*other, *base], hostname: b}";
    let a = Server { username: "lab".into(), port: Some(22), ..server("a", "a") };
    let password = Some("1".into());
    let b = Server { username: "guest".into(), port: Some(2200), password, ..server("b", "b") };
    assert_eq!(configs(text).unwrap().servers, [a, b]);
}

#[test]
fn everything_but_the_file_is_optional() {
    assert_eq!(load_files(&[(".remote/exclude.txt", b"logs")]).unwrap(), None);
    assert_eq!(load_files(&[(".remote", b"")]).unwrap(), None);
    let bare = Project { name: "mnist".into(), servers: vec![], exclude: vec![".remote".into()] };
    for text in ["", "# nothing\n", "name:\nservers:\n"] {
        assert_eq!(configs(text).unwrap(), bare);
    }
}

#[test]
fn errors_name_the_file_the_line_and_the_key() {
    let cases: [(&[u8], &[&str]); 5] = [
        (b"servers:\n  a:\n    host: x\n", &["servers.a", "`hostname`", "line 3"]),
        (b"servers:\n  a:\n    hostname: x\n    port: 70000\n", &["servers.a.port", "line 4"]),
        (b"servers:\n  - hostname: x\n", &["servers", "expected a map", "line 2"]),
        (b"servers:\n\ta: 1\n", &["line 2"]),
        (b"name: x\n# caf\xe9\n", &[":2:", "UTF-8"]),
    ];
    for (text, parts) in cases {
        let message = configs(text).unwrap_err().to_string();
        assert!(message.contains(".remote/configs.yaml"), "{message}");
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

#[test]
fn a_file_that_would_take_long_to_load_is_refused_first() {
    let keys: String = (0..2000).map(|key| format!("  k{key}: 1\n")).collect();
    let servers: String = (0..2000).map(|name| format!("  s{name}: *a\n")).collect();
    for (text, cause) in [
        (format!("a: {}", "[".repeat(260_000)), "nested more than 64 deep"),
        (format!("a: {}", "{\"}\": ".repeat(40_000)), "nested more than 64 deep"),
        (format!("a:\n{}", "- ".repeat(100_000)), "nested more than 64 deep"),
        (format!("a: &a\n  hostname: h\n{keys}servers:\n{servers}"), "aliases expand to more"),
    ] {
        let error = configs(text).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    // PyYAML accepts this indentation, although YAML's specification does not.
    assert!(configs("servers: {\nlab: {hostname: h}\n}").is_ok());
}

#[test]
fn the_exclude_file_can_move_but_not_send_the_passwords() {
    let load = |rules: &[u8]| {
        let configs = (".remote/configs.yaml", &b"exclude_file: skip.txt"[..]);
        load_files(&[configs, (".remote/exclude.txt", b"unused"), ("skip.txt", rules)])
    };
    let project = load(b"+ .remote\r\nlogs\r\n").unwrap().unwrap();
    assert_eq!(project.exclude, ["logs", "!.remote", ".remote"]);
    let message = load("logs\n**a**a**a**a**a**a**a".as_bytes()).unwrap_err().to_string();
    assert!(message.contains("skip.txt:2:"), "{message}");
}

fn run(folder: &Path, program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn random_rule(random: &mut fastrand::Rng) -> String {
    const PARTS: &[&str] = &[
        "a", "b", "ab", "a.py", "*", "**", "*.py", "a**", "**b", "a**y", "?", "[ab]", "!a", "#a",
        "a ", r"a\b", r"a\b*", "{a,b}",
    ];
    let parts = Vec::from_iter((0..random.usize(1..4)).map(|_| *random.choice(PARTS).unwrap()));
    let sign = random.choice(["", "", "", "- ", "+ ", "+ ", ";"]).unwrap();
    let anchor = random.choice(["", "", "/"]).unwrap();
    let end = random.choice(["", "", "", "/", "/***"]).unwrap();
    if random.u8(..30) == 0 {
        "!".into()
    } else {
        format!("{sign}{anchor}{}{end}", parts.join("/"))
    }
}

#[test]
fn git_excludes_the_same_files_with_the_translated_rules_as_rsync_with_the_original() {
    require!("labml", "rsync", "git");
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path();
    let tree = scratch.path().join("tree");
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..150 {
        let folders = (0..random.usize(..4)).map(|_| random.choice(["a", "b", "!a"]).unwrap());
        let folder = folders.fold(tree.clone(), |folder, name| folder.join(name));
        let name = random.choice(["ab", "a.py", "#a", "a ", r"a\b", "{a,b}", "c"]).unwrap();
        write(&folder.join(name), "");
    }
    write(&root.join(".remote/configs.yaml"), "");
    run(root, "git", &["init", "--quiet"]);

    for _ in 0..50 {
        let rules = Vec::from_iter((0..random.usize(1..5)).map(|_| random_rule(&mut random)));
        write(&root.join(".remote/exclude.txt"), rules.join("\n"));
        let patterns = load(root).unwrap().unwrap().exclude;
        write(&root.join("patterns"), patterns.join("\n"));

        let dry_run = ["-rn", "--out-format=%n", "--exclude-from=.remote/exclude.txt"];
        let rsync = run(root, "rsync", &[&dry_run[..], &["tree/", "copy/"]].concat());
        let rsync = BTreeSet::from_iter(rsync.lines().filter(|line| !line.ends_with('/')));
        let others = ["--git-dir=../.git", "ls-files", "-oz", "--exclude-from=../patterns"];
        let git = run(&tree, "git", &others);
        let git = BTreeSet::from_iter(git.split_terminator('\0'));
        let differences = Vec::from_iter(git.symmetric_difference(&rsync));
        assert!(differences.is_empty(), "{rules:?} as {patterns:?}: {differences:?}");
    }
}
