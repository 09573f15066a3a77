//! Running the tests and the linters, with all the set-up that needs no root.

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use anyhow::{Result, ensure};

use crate::{
    installation, plugins,
    tools::{self, cargo},
};

const GOOGLE_CLIENT: &str = "google-api-python-client==2.204.1";
const TEST_PACKAGES: [&str; 7] =
    ["cryptography", GOOGLE_CLIENT, "numpy", "pytest", "safetensors", "scikit-learn", "uv"];
/// The clients that drive the fake clouds, kept apart because `vastai` pins so much.
const CLIENT_PACKAGES: [&str; 4] =
    [GOOGLE_CLIENT, "google-auth==2.63.7", "pytest", "vastai==1.9.1"];
const TORCH_PACKAGES: [&str; 5] = ["python=3.12", "pytorch-cpu", "numpy", "pytest", "safetensors"];
const TRAINER: [&str; 3] = ["accelerate==1.16.0", "peft==0.22.0", "transformers==5.27.1"];
const TENSORFLOW: [&str; 1] = ["tensorflow-cpu==2.22.0"];
const LINTERS: [&str; 3] = ["mypy==2.5.0", "numpy", "ruff==0.17.8"];
const COMPONENTIZE: [&str; 1] = ["componentize-py==0.25.1"];
pub const FASHION_MNIST: &str = "/usr/share/datasets/fashion-mnist";

pub fn run(filter: Option<&str>) -> Result<()> {
    let wants_all = env::var_os("SCHEDHOST_TEST_ALL").is_some_and(|all| all == "1");
    let python = tools::venv("python", &TEST_PACKAGES)?;
    let torch = torch(wants_all)?;
    let skip_log = tools::target_folder()?.join("tools/skipped.txt");
    fs::write(&skip_log, "")?;

    let mut rust = cargo("test --workspace --locked --no-fail-fast");
    rust.args(filter).env("SCHEDHOST_TEST_SKIPS", &skip_log).env("SCHEDHOST_TEST_PYTHON", &python);
    // Most end-to-end tests wait on other processes, so one thread a core leaves cores idle.
    if env::var_os("RUST_TEST_THREADS").is_none() {
        let threads = thread::available_parallelism()?.get().max(4);
        rust.env("RUST_TEST_THREADS", threads.to_string());
    }
    // Debian has only the old `docker-compose`, and most users have `docker compose`.
    if tools::exists("docker")
        && let Some(compose) = tools::conda("compose", &["docker-compose>=5"])?
    {
        rust.env("SCHEDHOST_TEST_COMPOSE", compose.join("bin/docker-compose"));
    }
    rust.env("SCHEDHOST_TEST_COMPONENTIZE", tools::venv("componentize", &COMPONENTIZE)?);
    rust.envs(
        tools::wasm_toolchain(wants_all)?.map(|toolchain| ("SCHEDHOST_TEST_WASM", toolchain)),
    );
    if wants_all || tools::target_folder()?.join("tools/tensorflow/.recipe").exists() {
        rust.env("SCHEDHOST_TEST_TENSORFLOW", tools::venv("tensorflow", &TENSORFLOW)?);
    }
    if let Some(torch) = &torch {
        tools::pip_install(torch, &TRAINER)?;
    }
    let mut suites = vec![rust.envs(torch.iter().map(|torch| ("SCHEDHOST_TEST_TORCH", torch)))];
    let mut native = in_plugin_workspaces("test --workspace --locked --no-fail-fast")?;
    suites.extend(native.iter_mut().map(|suite| suite.args(filter)));
    let mut skipped = BTreeSet::new();
    let (mut plain, mut with_torch, mut fakes);
    if filter.is_none() {
        plain = pytest(&python);
        suites.push(plain.args(["sdk/python", "--ignore-glob=*/test_torch_*"]));
        if Path::new("/usr/sbin/sshd").exists() && tools::exists("curl") {
            fakes = pytest(&tools::venv("cloud-clients", &CLIENT_PACKAGES)?);
            suites.push(fakes.arg("tests/fake-clouds"));
        } else {
            skipped.insert("fake clouds: needs sshd and curl".into());
        }
        match torch.as_ref().filter(|_| Path::new(FASHION_MNIST).is_dir()) {
            Some(torch) => {
                with_torch = pytest(torch);
                suites.push(with_torch.args(["sdk/python", "-o", "python_files=test_torch_*.py"]));
            }
            None => {
                _ = skipped.insert(
                    "Python module with PyTorch: needs PyTorch and dataset-fashion-mnist".into(),
                )
            }
        }
    }
    let mut failures: Vec<_> = suites.into_iter().filter_map(|it| tools::run(it).err()).collect();
    // Last, since it builds over the binary that the other suites run.
    match filter {
        None if tools::exists("git") => failures.extend(installation::check().err()),
        None => _ = skipped.insert("installation: needs git".into()),
        Some(_) => {}
    }

    skipped.extend(fs::read_to_string(skip_log)?.lines().map(String::from));
    for suite in &skipped {
        println!("Skipped {suite}");
    }
    if torch.is_none() {
        println!(
            "PyTorch and TensorFlow take gigabytes, so only SCHEDHOST_TEST_ALL=1 installs them."
        );
    }
    failures.into_iter().try_for_each(Err)?;
    ensure!(!wants_all || skipped.is_empty(), "with SCHEDHOST_TEST_ALL=1, a skip is a failure");
    Ok(())
}

pub fn fuzz(seconds: u64, filter: &str) -> Result<()> {
    let mut fuzz = cargo("test --workspace --locked --no-fail-fast --tests --quiet");
    fuzz.args([&format!("fuzz_{filter}"), "--", "--nocapture"]);
    tools::run(fuzz.env("SCHEDHOST_FUZZ_SECONDS", seconds.to_string()))
}

pub fn lint() -> Result<()> {
    for check in ["fmt --all --check", "clippy --workspace --all-targets --locked -- -D warnings"] {
        tools::run(&mut cargo(check))?;
        in_plugin_workspaces(check)?.iter_mut().try_for_each(tools::run)?;
    }

    let linters = tools::venv("linters", &LINTERS)?.join("bin");
    let checks: [(_, &[_]); 3] =
        [("ruff", &["check"]), ("ruff", &["format", "--check"]), ("mypy", &[])];
    checks.into_iter().try_for_each(|(linter, arguments)| {
        tools::run(Command::new(linters.join(linter)).args(arguments).current_dir(tools::root()))
    })
}

/// This cargo command for the SDK and for each workspace of plugins, built natively.
fn in_plugin_workspaces(arguments: &str) -> Result<Vec<Command>> {
    let target = tools::target_folder()?.join("plugins");
    let commands = plugins::workspaces()?.into_iter().map(|workspace| {
        let mut command = cargo(arguments);
        command.current_dir(tools::root().join(workspace)).env("CARGO_TARGET_DIR", &target);
        command
    });
    Ok(commands.collect())
}

/// An environment with PyTorch, if one is wanted or is there already. conda-forge has a build
/// without CUDA, which is a tenth of the size.
pub fn torch(is_wanted: bool) -> Result<Option<PathBuf>> {
    if !is_wanted && !tools::target_folder()?.join("tools/torch/.recipe").exists() {
        return Ok(None);
    }
    match tools::conda("torch", &TORCH_PACKAGES)? {
        Some(environment) => Ok(Some(environment)),
        None => tools::venv("torch", &["torch", "numpy", "pytest", "safetensors"]).map(Some),
    }
}

fn pytest(environment: &Path) -> Command {
    let mut pytest = Command::new(environment.join("bin/python"));
    pytest.args(["-m", "pytest", "-q", "-p", "no:cacheprovider"]).current_dir(tools::root());
    pytest.env("PYTHONDONTWRITEBYTECODE", "1");
    pytest
}
