//! Tests writing a plugin as an author would who has the binary but not this repository.

use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::{Command, Output},
};

use serde_json::json;

use crate::world::{Running, World, assert_contains, checkout, each, files, require_env};

macro_rules! require_wasm {
    () => {
        crate::world::require_env!(
            "writing plugins",
            "SCHEDHOST_TEST_WASM",
            "a Rust with the wasm target"
        )
    };
}

pub(crate) use require_wasm;

/// Runs shell text with no timeout, since builds are slow, and returns all that it printed.
#[track_caller]
fn shell(world: &World, text: &str) -> String {
    run_successfully(&mut shell_command(world, text))
}

/// Returns a command that runs shell text with `schedhost` on the PATH, and stops at an error.
pub fn shell_command(world: &World, text: &str) -> Command {
    let binary = Path::new(env!("CARGO_BIN_EXE_schedhost"));
    let mut shell = world.program("bash");
    shell.args(["-ec", &format!("exec 2>&1; PATH=$0:$PATH\n{text}")]).arg(binary.parent().unwrap());
    // The builds use the user's downloaded crates and share one target folder, so that the
    // dependencies are built only once.
    let cargo_home = env::home_dir().unwrap().join(".cargo");
    shell.env("CARGO_HOME", env::var_os("CARGO_HOME").unwrap_or(cargo_home.into()));
    shell.env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("authors"));
    shell
}

#[track_caller]
fn run_successfully(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let printed = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    assert!(status.success(), "{printed}");
    printed
}

#[test]
fn each_template_passes_its_tests_and_builds_as_its_kind() {
    let world = World::new().with_programs(&require_wasm!());
    // A Cargo workspace in a parent folder must not claim the new plugin as a member.
    world.write("Cargo.toml", "[workspace]\n");
    for kind in ["placement", "acquisition", "launcher", "cloud"] {
        let name = format!("my-{kind}");
        let file = format!("my-{kind}/my-{kind}.wasm");
        world.ok(&["plugin", "new", &name, "--kind", kind]);
        let test = format!("(cd {name} && cargo test); schedhost plugin build {name}");
        let printed = shell(&world, &test);
        assert!(printed.contains(" ... ok") && !printed.contains("warning"), "{printed}");
        assert!(printed.ends_with(&format!("\n{file}\n")), "{printed}");

        let plugin = world.run(&["plugin", "inspect", &file, "--json"]).exits(0).json();
        assert_eq!([&plugin["name"], &plugin["kind"]], [&name, kind]);
        assert_eq!(plugin["settings"].as_array().unwrap().len(), 1, "{plugin}");
        run_successfully(&mut world.command(&["plugin", "test", &file]));
    }
    assert!(!world.project().join(".schedhost").exists());

    let launcher = world.project().join("my-launcher/my-launcher.wasm");
    let flags = ["--launcher", launcher.to_str().unwrap(), "--set", "niceness=19"];
    assert_eq!(World::new().sh(&flags, "echo $OMP_NUM_THREADS; nice").exits(0).stdout, "1\n19\n");
}

#[test]
fn a_new_plugin_overwrites_nothing_and_needs_a_valid_name() {
    let world = World::new();
    let new = |name| world.run(&["plugin", "new", name, "--kind", "launcher"]);
    world.write("taken/notes.txt", "mine");
    new("taken").exits(2).says(&["taken exists"]);
    for name in ["9lives", "a\"b", "two words", ".", "serde"] {
        new(name).exits(2).says(&["name"]);
    }
    world.run(&["plugin", "new", "mine", "--kind", "policy"]).exits(2).says(&["placement"]);
    assert_eq!(files(&world.project()).len(), 1);

    new("deep/er/mine").exits(0);
    let written = files(&world.project().join("deep"));
    assert!(written.iter().any(|file| file.ends_with("mine/sdk/wit/plugin.wit")));
    assert!(written.iter().all(|file| !file.is_symlink()));
}

#[test]
fn a_rust_without_the_target_gets_a_remedy_and_is_left_alone() {
    let world = World::new();
    world.run(&["plugin", "build"]).exits(2).says(&["not a Rust plugin's folder", "plugin new"]);
    world.ok(&["plugin", "new", "mine", "--kind", "placement"]);
    let build = || {
        let mut build = world.command(&["plugin", "build", "mine"]);
        Running::start(build.env("PATH", world.out("bin"))).finish().exits(2)
    };
    build().says(&["Rust is not installed"]);

    world.write(world.out("bin/rustc"), "#!/bin/sh\necho /no/such/folder");
    for installer in ["rustup", "micromamba"] {
        world.write(world.out("bin").join(installer), "#!/bin/sh\necho \"$*\" >>@OUT@/calls");
    }
    build().says(&["rustup target add wasm32-unknown-unknown", "--yes", "micromamba"]);
    assert_eq!(world.read("calls"), "--version\n");
}

#[test]
fn the_builtins_are_listed_and_inspected_outside_any_project() {
    let world = World::new();
    let list = world.run(&["plugin", "list", "--json"]).exits(0).json();
    let names = each(list["plugins"].as_array().unwrap(), "name");
    assert_eq!(names.as_array().unwrap().len(), schedhost_sandbox::builtin_names().count());
    assert_contains(&world.ok(&["plugin", "list"]), &["fifo", "acquisition", "torchrun", "vast"]);

    assert_contains(
        &world.ok(&["plugin", "inspect", "vast"]),
        &["cloud adapter", "connect to https://console.vast.ai", "VAST_API_KEY"],
    );
    let elsewhere = ["plugin", "inspect", "vast", "--set", "endpoint=http://127.0.0.1:9", "--json"];
    let plugin = world.run(&elsewhere).exits(0).json();
    assert_eq!(plugin["access"]["origins"], json!(["http://127.0.0.1:9"]));
    world.run(&["plugin", "inspect", "fifo", "--set", "speed=9"]).exits(2).says(&["speed"]);

    let fixture = |name| checkout().join("plugins/fixtures").join(name).display().to_string();
    assert_contains(&world.ok(&["plugin", "inspect", &fixture("unruly.wasm")]), &["nothing"]);
    world.run(&["plugin", "inspect", &fixture("future.wasm")]).exits(2).says(&["0.2.0", "0.1.0"]);
    assert!(fs::read_dir(world.project()).unwrap().next().is_none());
}

#[test]
fn a_policy_in_python_schedules_jobs() {
    let tools = require_env!("plugins in Python", "SCHEDHOST_TEST_COMPONENTIZE", "componentize-py");
    let world = World::new().with_programs(&tools);
    let plugin = python_policy(&world);
    let plugin = plugin.to_str().unwrap();
    let printed = run_successfully(&mut world.command(&["plugin", "inspect", plugin]));
    assert_contains(&printed, &["smallest-first 0.1.0", "placement policy", "patience"]);
    world.run(&["plugin", "inspect", plugin, "--set", "patience=no"]).exits(2).says(&["seconds"]);
    assert_contains(
        &run_successfully(&mut world.command(&["plugin", "test", plugin])),
        &["0 skipped"],
    );

    world.add_local("cpus = 4");
    for cpus in [4, 3, 2] {
        world.configure(&format!(
            "[jobs.j{cpus}]\ncpus = {cpus}\ncommand = 'echo {cpus} >>@OUT@/order'"
        ));
    }
    world.ok(&["run", "--plugin", plugin]);
    assert_eq!(world.read("order"), "2\n3\n4\n");
}

/// Builds the example policy as its README says, and returns its path. Each build has different
/// bytes and is slow to compile, so the result is cached until its sources change.
fn python_policy(world: &World) -> PathBuf {
    let example = checkout().join("examples/plugins/python-policy");
    let mut hasher = DefaultHasher::new();
    let mut sources = [files(&example), files(&checkout().join("wit"))].concat();
    sources.sort();
    for file in &sources {
        fs::read(file).unwrap().hash(&mut hasher);
    }
    let cached = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{:x}.wasm", hasher.finish()));
    if !cached.exists() {
        fs::copy(example.join("policy.py"), world.project().join("policy.py")).unwrap();
        let readme = fs::read_to_string(example.join("README.md")).unwrap();
        let build = readme.lines().find(|line| line.starts_with("componentize-py ")).unwrap();
        std::os::unix::fs::symlink(checkout().join("wit"), world.out("wit")).unwrap();
        shell(world, &build.replace("../../../wit", "../out/wit"));
        let built = world.project().join("smallest-first.wasm");
        fs::copy(&built, &cached).unwrap();
        fs::remove_file(built).unwrap();
    }
    cached
}
