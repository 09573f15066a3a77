//! The commands that run, signal and remove one process's container.

use schedhost_sdk::launcher::{Launch, Member, Mount, Process};

use crate::{class::ClassOptions, mounts, settings::Docker};

/// A script that writes a marker beside the container's id file, `$0`, to show that the command was
/// reached. It also adds the `schedhost` module to the image's own Python path.
const START: &str =
    r#"echo >>"$0.ran"; PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$SCHEDHOST_PYTHONPATH exec "$@""#;
/// A script that takes the id file and a `docker run`, and fails if the marker stays empty. An
/// entry point that ignores its arguments would otherwise look like a successful job. The container
/// may have any user, so everybody may write the marker.
const CHECK_START: &str = concat!(
    r#"(umask 0; : >"$0.ran"); "$@" || exit; [ -s "$0.ran" ] || [ ! -s "$0" ] || "#,
    r#"{ echo "error: the image's entry point did not run the job's command; "#,
    r#"drop it with the setting args = [\"--entrypoint=\"]" >&2; exit 126; }"#
);
const SIGNAL: &str = include_str!("signal.sh");

/// A script that removes the container, given its name and its id file. It succeeds if Docker is
/// absent or refused us, because then there is no container and the job should end with that error.
const REMOVE: &str = r#"docker rm --force --volumes "$1" || [ ! -s "$2" ] || exit"#;

/// A script that follows [`REMOVE`]. It takes the arguments of a `docker run`, and ignores failure.
const RESTORE_OWNER: &str = r#"; file=$2; shift 2; [ ! -s "$file" ] || docker run --rm "$@" || :"#;

pub struct Container<'a> {
    pub settings: &'a Docker,
    pub launch: &'a Launch,
    pub member: &'a Member,
    pub process: &'a Process,
    pub image: &'a str,
    pub cpuset: Option<&'a str>,
    pub class: &'a ClassOptions,
}

impl Container<'_> {
    pub fn plan(&self) -> Process {
        let Process { slot, rank, env, .. } = self.process;
        let is_for_host = |variable: &&(String, String)| {
            self.is_passed_by_name(variable) || variable.0.starts_with("SCHEDHOST_")
        };
        Process {
            rank: *rank,
            env: env.iter().filter(is_for_host).cloned().collect(),
            signal: Some(
                ["docker", "exec", &self.name(), "sh", "-c", SIGNAL].map(String::from).into(),
            ),
            clean_up: Some(self.clean_up()),
            ..Process::new(*slot, self.run())
        }
    }

    fn name(&self) -> String {
        let Launch { job, run_id, .. } = self.launch;
        let run = run_id.get(..12).unwrap_or(run_id);
        format!("schedhost-{job}-{run}-{}-{}", self.member.number, self.process.rank)
    }

    /// Returns the id file's path, which is beside the project to keep it out of the job's files.
    fn id_file(&self) -> String {
        format!("{}/container-{}", self.member_folder(), self.process.rank)
    }

    fn member_folder(&self) -> &str {
        self.member.folder.rsplit_once('/').map_or(&self.member.folder, |(above, _)| above)
    }

    fn user(&self) -> &str {
        self.settings.user.as_ref().or(self.class.user.as_ref()).unwrap_or(&self.member.user)
    }

    fn run(&self) -> Vec<String> {
        let Self { settings, member, class, .. } = *self;
        let mut options = vec![
            ("--name", self.name()),
            ("--cidfile", self.id_file()),
            ("--label", format!("schedhost.run={}", self.launch.run_id)),
            // The host keeps the log, and masks the secrets in it.
            ("--log-driver", "none".into()),
            ("--network", settings.network.clone()),
            ("--ipc", settings.ipc.clone()),
            ("--user", self.user().into()),
            ("--workdir", member.folder.clone()),
        ];
        // The inner quotes keep Docker from splitting the list at its commas.
        let devices = format!("\"device={}\"", member.device_ids.join(","));
        options.extend(self.has_gpus().then_some(("--gpus", devices)));
        options.extend(self.cpuset.map(|cpus| ("--cpuset-cpus", cpus.into())));
        let cpus = (f64::from(member.cpus) / 1000.0).to_string();
        options.extend(settings.limit_cpus.then_some(("--cpus", cpus)));
        options.extend(class.nice.filter(|&n| n < 0).map(|_| ("--cap-add", "sys_nice".into())));

        let chosen = settings.mounts.iter().chain(&class.mounts).map(|bind| &bind.0);
        let all = member.mounts.iter().chain(&self.process.mounts).chain(chosen);
        options.extend(mounts::distinct(all).into_iter().map(|m| ("--mount", mounts::option(m))));
        options.extend(self.variables().into_iter().map(|variable| ("--env", variable)));

        let nice = class.nice.map(|level| ["nice".into(), "-n".into(), level.to_string()]);
        let id_file = self.id_file();
        (["sh", "-c", CHECK_START, &id_file, "docker", "run", "--init"]
            .map(String::from)
            .into_iter())
        .chain(options.into_iter().flat_map(|(option, value)| [option.into(), value]))
        .chain(class.args.iter().chain(&settings.args).cloned())
        .chain([self.image, "sh", "-c", START, &id_file].map(String::from))
        .chain(nice.into_iter().flatten())
        .chain(self.process.argv.iter().cloned())
        .collect()
    }

    fn has_gpus(&self) -> bool {
        self.settings.pass_gpus && !self.member.device_ids.is_empty()
    }

    /// Returns the values of `--env`, where the last one for a name wins. A bare name passes on the
    /// value that the host gives to `docker` itself, which other users of the machine cannot see.
    fn variables(&self) -> Vec<String> {
        let mut variables = vec!["SCHEDHOST_CONTAINER=1"];
        if !self.has_gpus() {
            // CUDA images ask for every GPU, and get them where NVIDIA's runtime is the default.
            variables.push("NVIDIA_VISIBLE_DEVICES=void");
        }
        if self.user() == self.member.user && !self.member.user.starts_with("0:") {
            // The image has no entry for this account.
            variables.extend(["HOME=/tmp", "USER=schedhost"]);
        }
        // A container has only its own devices, numbered afresh.
        let from_host = self.member.variables.iter().filter(|name| *name != "CUDA_VISIBLE_DEVICES");
        let planned = self.process.env.iter().map(|variable @ (name, value)| {
            if self.is_passed_by_name(variable) { name.clone() } else { format!("{name}={value}") }
        });
        (variables.into_iter().map(String::from))
            .chain(from_host.chain(&self.launch.secrets).cloned())
            .chain(self.class.env.iter().map(|(name, value)| format!("{name}={value}")))
            .chain(planned)
            .collect()
    }

    /// Returns whether a variable is passed by its name alone. The user's own variables are, except
    /// for `PYTHONPATH`, which the host adds to.
    fn is_passed_by_name(&self, variable: &(String, String)) -> bool {
        variable.0 != "PYTHONPATH" && self.launch.env.contains(variable)
    }

    /// Returns the command that removes the container. If the container ran as another user, a
    /// second container makes the member's user the owner of the files again.
    fn clean_up(&self) -> Vec<String> {
        let name = self.name();
        let id_file = self.id_file();
        let folder = self.member_folder();
        if self.user() == self.member.user {
            return ["sh", "-c", REMOVE, "sh", &name, &id_file].map(String::from).into();
        }
        let script = [REMOVE, RESTORE_OWNER].concat();
        let mount = mounts::option(&Mount::writable(folder, folder));
        // The owner is looked up inside the container, since rootless Docker maps it to another id.
        // Files that are the member's already are left alone, or they would count as its outputs.
        let chown =
            r#"find "$0" ! -user "$(stat -c %u "$0")" -exec chown -h "$(stat -c %u:%g "$0")" {} +"#;
        let options =
            ["--pull=never", "--network=none", "--user=0", "--entrypoint=sh", "--mount", &mount];
        (["sh", "-c", &script, "sh", &name, &id_file].into_iter())
            .chain(options)
            .chain([self.image, "-c", chown, folder])
            .map(String::from)
            .collect()
    }
}
