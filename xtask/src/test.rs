//! Runs the tests, after doing all the set-up that does not need root.

use std::{
    collections::BTreeSet,
    env, fs, panic,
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
const TRAINER: [&str; 5] = [
    "accelerate==1.16.0",
    "bitsandbytes==0.51.0",
    "lightning==2.6.6",
    "peft==0.22.0",
    "transformers==5.27.1",
];
const TENSORFLOW: [&str; 1] = ["tensorflow-cpu==2.22.0"];
const COMPONENTIZE: [&str; 1] = ["componentize-py==0.25.1"];
pub const FASHION_MNIST: &str = "/usr/share/datasets/fashion-mnist";
const CARGO_TEST: &str = "test --workspace --locked --no-fail-fast";

pub fn run(filter: Option<&str>) -> Result<()> {
    let wants_all = env::var_os("SCHEDHOST_TEST_ALL").is_some_and(|all| all == "1");
    let build = || tools::run(cargo(CARGO_TEST).arg("--no-run"));
    let (built, suites) = in_parallel(build, || Suites::set_up(filter, wants_all));
    let Suites { mut host, mut others, mut skipped } = built.and(suites)?;

    // The host's tests mostly wait on other processes, which leaves time for the other suites.
    let run_others = || others.iter_mut().map(tools::run_then_print).collect();
    let (host, mut outcomes): (_, Vec<_>) = in_parallel(|| tools::run(&mut host), run_others);
    outcomes.push(host);
    // The installation check runs last, because it overwrites the binary that the other suites run.
    match filter {
        None if tools::exists("git") => outcomes.push(installation::check()),
        None => {
            skipped.insert("installation: needs git".into());
        }
        Some(_) => {}
    }

    skipped.extend(fs::read_to_string(skip_log()?)?.lines().map(String::from));
    for suite in &skipped {
        println!("Skipped {suite}");
    }
    if torch(false)?.is_none() {
        println!(
            "PyTorch and TensorFlow take gigabytes, so only SCHEDHOST_TEST_ALL=1 installs them."
        );
    }
    outcomes.into_iter().collect::<Result<()>>()?;
    ensure!(!wants_all || skipped.is_empty(), "with SCHEDHOST_TEST_ALL=1, a skip is a failure");
    Ok(())
}

struct Suites {
    host: Command,
    others: Vec<Command>,
    skipped: BTreeSet<String>,
}

impl Suites {
    fn set_up(filter: Option<&str>, wants_all: bool) -> Result<Self> {
        let python = tools::venv("python", &TEST_PACKAGES)?;
        let torch = torch(wants_all)?;
        let mut host = host_suite(&python, torch.as_deref(), wants_all)?;
        let mut others = plugins::in_each_workspace(CARGO_TEST)?;
        for suite in others.iter_mut().chain([&mut host]) {
            suite.args(filter);
        }
        let mut suites = Self { host, others, skipped: BTreeSet::new() };
        if filter.is_none() {
            suites.add_python(&python, torch.as_deref())?;
        }
        Ok(suites)
    }

    fn add_python(&mut self, python: &Path, torch: Option<&Path>) -> Result<()> {
        self.others.push(pytest(python, &["sdk/python", "--ignore-glob=*/test_torch_*"]));
        if Path::new("/usr/sbin/sshd").exists() && tools::exists("curl") {
            let clients = tools::venv("cloud-clients", &CLIENT_PACKAGES)?;
            self.others.push(pytest(&clients, &["tests/fake-clouds"]));
        } else {
            self.skipped.insert("fake clouds: needs sshd and curl".into());
        }
        if let Some(torch) = torch.filter(|_| Path::new(FASHION_MNIST).is_dir()) {
            self.others.push(pytest(torch, &["sdk/python", "-o", "python_files=test_torch_*.py"]));
        } else {
            let suite = "Python module with PyTorch: needs PyTorch and dataset-fashion-mnist";
            self.skipped.insert(suite.into());
        }
        Ok(())
    }
}

/// Returns the command for the main workspace's tests, which find their tools in the environment.
fn host_suite(python: &Path, torch: Option<&Path>, wants_all: bool) -> Result<Command> {
    fs::write(skip_log()?, "")?;
    let mut suite = cargo(CARGO_TEST);
    suite.env("SCHEDHOST_TEST_SKIPS", skip_log()?).env("SCHEDHOST_TEST_PYTHON", python);
    // Most end-to-end tests wait on other processes, so one thread a core leaves cores idle.
    if env::var_os("RUST_TEST_THREADS").is_none() {
        let threads = thread::available_parallelism()?.get().max(4);
        suite.env("RUST_TEST_THREADS", threads.to_string());
    }
    // Debian has only the old `docker-compose`, and most users have `docker compose`.
    if tools::exists("docker")
        && let Some(compose) = tools::conda("compose", &["docker-compose>=5"])?
    {
        suite.env("SCHEDHOST_TEST_COMPOSE", compose.join("bin/docker-compose"));
    }
    suite.env("SCHEDHOST_TEST_COMPONENTIZE", tools::venv("componentize", &COMPONENTIZE)?);
    if let Some(toolchain) = tools::wasm_toolchain(wants_all)? {
        suite.env("SCHEDHOST_TEST_WASM", toolchain);
    }
    if wants_all || tools::target_folder()?.join("tools/tensorflow/.recipe").exists() {
        suite.env("SCHEDHOST_TEST_TENSORFLOW", tools::venv("tensorflow", &TENSORFLOW)?);
    }
    if let Some(torch) = torch {
        tools::pip_install(torch, &TRAINER)?;
        suite.env("SCHEDHOST_TEST_TORCH", torch);
    }
    Ok(suite)
}

fn skip_log() -> Result<PathBuf> {
    Ok(tools::target_folder()?.join("tools/skipped.txt"))
}

fn in_parallel<A, B: Send>(
    foreground: impl FnOnce() -> A,
    background: impl FnOnce() -> B + Send,
) -> (A, B) {
    thread::scope(|scope| {
        let background = scope.spawn(background);
        (foreground(), background.join().unwrap_or_else(|panic| panic::resume_unwind(panic)))
    })
}

/// Returns an environment with PyTorch, if one is wanted or already installed. conda-forge is
/// preferred because it has a build without CUDA, which is a tenth of the size.
pub fn torch(is_wanted: bool) -> Result<Option<PathBuf>> {
    if !is_wanted && !tools::target_folder()?.join("tools/torch/.recipe").exists() {
        return Ok(None);
    }
    match tools::conda("torch", &TORCH_PACKAGES)? {
        Some(environment) => Ok(Some(environment)),
        None => tools::venv("torch", &["torch", "numpy", "pytest", "safetensors"]).map(Some),
    }
}

fn pytest(environment: &Path, arguments: &[&str]) -> Command {
    let mut pytest = Command::new(environment.join("bin/python"));
    pytest.args(["-m", "pytest", "-q", "-p", "no:cacheprovider"]).args(arguments);
    pytest.current_dir(tools::root()).env("PYTHONDONTWRITEBYTECODE", "1");
    pytest
}
