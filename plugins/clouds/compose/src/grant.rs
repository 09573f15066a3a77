//! Every command that this adapter can run.
//!
//! The host ensures that `{project}` is the state folder's own, and that `{label}`, whether it
//! names a container, a project, a network or a volume, begins with `schedhost-`.

use schedhost_sdk::cloud::{Access, Command};

pub const DOCKERFILE: &str = include_str!("Dockerfile");
pub const INSTALL_SSHD: &str = include_str!("install-sshd.sh");
const BOOT: &str = concat!(include_str!("install-sshd.sh"), include_str!("boot.sh"));

/// The two ways to call Compose, best first.
pub const COMPOSE_PROGRAMS: [&str; 2] = ["docker compose", "docker-compose"];

/// The format for `inspect`. It selects only what is needed, because variables may be secrets.
const INSPECT_FORMAT: &str = concat!(
    r#"--format={"Id":{{json .Id}},"State":{{json .State}},"Network":{{json .NetworkSettings}},"#,
    r#""Project":{{json (index .Config.Labels "com.docker.compose.project")}}}"#,
);

pub fn access() -> Access {
    let files = [
        ("compose.yaml", include_str!("compose.yaml")),
        ("Dockerfile", DOCKERFILE),
        ("install-sshd.sh", INSTALL_SSHD),
    ];
    Access {
        commands: docker().chain(COMPOSE_PROGRAMS.into_iter().flat_map(compose)).collect(),
        files: files.map(|(name, text)| (name.into(), text.into())).into(),
        ..Access::default()
    }
}

fn docker() -> impl Iterator<Item = Command> {
    let of_project = "--filter=label=com.docker.compose.project={label}";
    let lines = [
        ("version", "version"),
        ("image", "image inspect --format={{.Id}} {image}"),
        ("pull", "pull --quiet {image}"),
        ("derive", "build --force-rm --tag=schedhost-sshd:{tag} --build-arg=BASE={image} {files}"),
        ("list", "container ls --all --format={{.Names}} --filter=label=schedhost.machine"),
        ("host key", "exec {label} cat /var/lib/schedhost/host_key.pub"),
        ("logs", "logs --tail=5 {label}"),
        ("start", "start {label}"),
        ("remove container", "rm --force --volumes {label}"),
        ("remove network", "network rm {label}"),
        ("remove volume", "volume rm {label}"),
        ("list container", &format!("container ls --all --quiet {of_project}")),
        ("list network", &format!("network ls --format={{{{.Name}}}} {of_project}")),
        ("list volume", &format!("volume ls --quiet {of_project}")),
    ];
    let command = |(name, line): (&str, &str)| Command::new(name, words(&format!("docker {line}")));
    let inspect =
        Command::new("inspect", ["docker", "container", "inspect", INSPECT_FORMAT, "{label}"]);
    let own_project = [
        "docker",
        "network",
        "ls",
        r#"--format={{.Label "com.docker.compose.project"}}"#,
        "--filter=label=com.docker.compose.project={project}",
    ];
    lines.map(command).into_iter().chain([inspect, Command::new("own project", own_project)])
}

/// Returns the Compose commands. Without `--file`, Compose reads the project's own file, and `run`
/// publishes none of that file's ports.
fn compose(program: &str) -> [Command; 5] {
    let command = |name: &str, line: &str| {
        let argv = words(&format!("{program} --project-name={{project}} {line}"));
        Command::new(&format!("{program} {name}"), argv)
    };
    let run = |name: &str, file: &str, service: &str| {
        let options = "--detach -T --no-deps --use-aliases --name={label} --user=root \
                       --label=schedhost.machine=true --publish=127.0.0.1::22 --entrypoint=sh \
                       -e SCHEDHOST_PUBLIC_KEY={key}";
        let mut run = command(name, &format!("{file} run {options} {service} -c"));
        run.argv.push(BOOT.into());
        // Compose must not treat the project's other machines as orphans.
        run.env("COMPOSE_IGNORE_ORPHANS", "true").env("COMPOSE_REMOVE_ORPHANS", "false")
    };
    [
        command("version", "version"),
        command("services", "config --services"),
        command("build service", "build worker-{number}"),
        run("run service", "", "worker-{number}"),
        run("run image", "--file={files}/compose.yaml", "worker")
            .env("SCHEDHOST_IMAGE_TAG", "{tag}"),
    ]
}

fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(String::from).collect()
}
