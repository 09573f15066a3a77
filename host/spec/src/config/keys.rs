//! The one definition of each job key. [`job_keys`] explains the notation.
//!
//! To add a key, add it here, use it in `draft`, and run `cargo xtask keys`.

use std::{collections::BTreeMap, num::NonZero};

use clap::builder::NonEmptyStringValueParser;
use indexmap::IndexMap;
use serde_json::{Map, Value};

use super::{
    compound::{Command, Data, LauncherList, LossRule, Many, Matrix, Nodes},
    define::{KeyGroup, KeyInfo, is_unset, job_keys},
    merge,
    values::{
        Amount, Compress, Dollars, Gpus, Memory, Metric, Outer, Period, PortForward, ProjectPath,
        Text, Variable, parse_assignment, parse_setting,
    },
};

job_keys! {
    group GeneralFlags "Job" {
        /// What each member runs. A list is argv, and a string is run by `sh`.
        command: Option<Command> {
            role: Option<Command> => replace,
        }
        /// A [job module](local-sgd.md#job-modules) to run instead of `command`.
        script: Option<ProjectPath> {}
        /// The members of the gang, or a [range](roles.md) such as `{ min = 1, max = 4 }`. They are
        /// spread over machines, and several share one that has room.
        nodes: Option<Nodes> {
            default: "1",
            role: Option<Nodes> => replace,
            flag:
                /// Members of the gang [default: 1; 2 with --script]
                #[arg(long, value_name = "N")]
                Option<NonZero<u16>> => replace,
        }
        /// Tables for members of several kinds. See [roles](roles.md).
        roles: IndexMap<String, Role> {}
        /// What happens when a [member is lost](roles.md#lost-members): `"restart"`, `"replace"` or
        /// `"continue"`.
        on_loss: Option<LossRule> {
            default: r#""restart""#,
            role: Option<LossRule> => replace,
        }
        /// The [GPUs](configuration.md#gpus) for each member: a count, a share of one, or `"auto"`.
        gpus: Option<Gpus> {
            default: "0",
            role: Option<Gpus> => replace,
            flag:
                /// GPUs for each member: a count, a share of one, or `auto` [default: 0]
                #[arg(long, value_name = "N")]
                Option<Gpus> => replace,
        }
        /// The GPU model, such as `"RTX 4090"`.
        gpu: Option<String> {
            role: Option<String> => replace,
            flag:
                /// The GPU model, such as "RTX 4090"
                #[arg(long, value_name = "MODEL")]
                Option<String> => replace,
        }
        /// The minimum memory of each GPU.
        vram: Option<Memory> {
            role: Option<Memory> => replace,
            flag:
                /// The minimum GPU memory [default with --script: 8, if the fleet has such a GPU]
                #[arg(long, value_name = "GB")]
                Option<Memory> => replace,
        }
        /// The CPUs that each member claims. A claim decides placement and is not enforced, but an
        /// explicit `cpus` sets the [thread counts](configuration.md#threads).
        cpus: Option<Amount> {
            default: "1",
            role: Option<Amount> => replace,
            flag:
                /// CPUs for each member [default: 1]
                #[arg(long, value_name = "N")]
                Option<Amount> => replace,
        }
        /// The main memory that each member claims.
        memory: Option<Memory> {
            default: "0",
            role: Option<Memory> => replace,
            flag:
                /// Main memory for each member
                #[arg(long, value_name = "GB")]
                Option<Memory> => replace,
        }
        /// The machines that the job may use, best first. By default it may use any.
        on: Many<String> {
            flag:
                /// Use only this machine; may be repeated
                #[arg(long, value_name = "MACHINE")]
                Vec<String> => replace_list,
        }
        /// A [launcher](distributed.md) such as [`docker`](containers.md) or
        /// [`slurm`](delegation.md), `{ plugin = "...", settings = { ... } }`, or a list of them.
        /// `--launcher` replaces the list.
        launcher: LauncherList {}
        /// A table that is given to every plugin, such as a container's `image` or a [sharing
        /// `class`](tgs.md#classes).
        params: Map<String, Value> {
            flag:
                /// An entry of its `params`, which every plugin is given
                #[arg(long = "param", value_name = "KEY=VALUE", value_parser = parse_setting)]
                Vec<(String, Value)> => insert_entries,
        }
        /// Environment variables for the job's processes.
        env: BTreeMap<Variable, Text> {
            flag:
                /// Set a variable
                #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_assignment)]
                Vec<(Variable, Text)> => insert_entries,
        }
        /// The names of [secret](configuration.md#secrets) variables, which are passed on and never
        /// stored.
        secrets: Many<Variable> {
            flag:
                /// Pass on this variable without storing it
                #[arg(long = "secret", value_name = "NAME")]
                Vec<Variable> => append,
        }
        /// Tags to select the job by.
        tags: Many<String> {
            flag:
                /// A tag to select it by
                #[arg(long = "tag", value_name = "TAG")]
                Vec<String> => append,
        }
        /// A job with a higher priority starts sooner.
        priority: Option<i32> {
            default: "0",
            flag:
                /// Higher starts sooner [default: 0]
                #[arg(long, value_name = "N", allow_negative_numbers = true)]
                Option<i32> => replace,
        }
        /// The further attempts after a failure, a timeout or a lost machine. Each starts from a
        /// fresh copy.
        retries: Option<u32> {
            default: "0",
            flag:
                /// How often to try again after a failure [default: 0]
                #[arg(long, value_name = "N")]
                Option<u32> => replace,
        }
        /// The job fails if it is still queued this long after its dependencies succeeded.
        max_wait: Option<Period> {
            flag:
                /// Fail if it has not started by then, such as 30m
                #[arg(long, value_name = "TIME")]
                Option<Period> => replace,
        }
        /// An attempt is stopped this long after its processes started. Set-up does not count.
        max_run: Option<Period> {
            flag:
                /// Stop an attempt that has run for this long, such as 12h
                #[arg(long, value_name = "TIME")]
                Option<Period> => replace,
        }
        /// How long the job needs to run. [Policies](policies.md) plan by it, and nothing enforces
        /// it.
        estimate: Option<Period> {
            flag:
                /// How long it needs to run, for policies that plan ahead, such as 2h
                #[arg(long, value_name = "TIME")]
                Option<Period> => replace,
        }
        /// How long after its submission the job should have ended. Only the [`deadline`
        /// policy](acquisition.md) acts on it.
        deadline: Option<Period> {
            flag:
                /// When it should have ended, from now, for the `deadline` policy
                #[arg(long, value_name = "TIME")]
                Option<Period> => replace,
        }
        /// The time between a stop signal and `KILL`.
        grace: Option<Period> {
            default: r#""10s""#,
            flag:
                /// The time between a stop signal and KILL [default: 10s]
                #[arg(long, value_name = "TIME")]
                Option<Period> => replace,
        }
        /// The jobs that must succeed first: names in this run, or ids or names on record. If one
        /// does not, this job is cancelled. It [starts with their
        /// outputs](files.md#passing-files-to-later-jobs).
        after: Many<String> {
            flag:
                /// Start only once this job has succeeded
                #[arg(long, value_name = "JOB")]
                Vec<String> => append,
        }
        /// Whether `run` skips the job unless `--job` names it.
        manual: bool {
            default: "false",
        }
        /// The values of a [sweep](configuration.md#sweeps), which makes one job for each
        /// combination.
        matrix: Matrix {}
        /// How many jobs of the sweep run at once.
        max_parallel: Option<NonZero<u32>> {}
        /// The job's [data sets](files.md), by the path at which it finds them.
        data: BTreeMap<ProjectPath, Data> {}
        /// The paths to [download](files.md). By default all that the job wrote is downloaded, and
        /// with `[]` nothing is.
        outputs: Option<Many<ProjectPath>> {
            flag:
                /// Download this file or folder
                #[arg(long = "output", value_name = "PATH")]
                Vec<ProjectPath> => append_to_optional,
        }
        /// The [most that is downloaded](limits.md#what-a-machine-sends) of each log.
        max_log: Option<Memory> {
            default: r#""4 GiB""#,
        }
        /// The most that is downloaded of a member's outputs, a checkpoint or initial weights.
        max_download: Option<Memory> {
            default: r#""1 TiB""#,
        }
        /// The file or folder that is [downloaded as it changes](checkpoints.md), and restored when
        /// the job starts again.
        checkpoint: Option<ProjectPath> {
            flag:
                /// Download this file or folder as it changes, and restore it when the job starts again
                #[arg(long, value_name = "PATH")]
                Option<ProjectPath> => replace,
        }
        /// The time between checks for a changed checkpoint.
        checkpoint_every: Option<Period> {
            default: r#""10s""#,
        }
        /// Arguments that are added to the command once a checkpoint has been restored.
        resume_args: Many<Text> {
            role: Option<Many<Text>> => replace_whole,
        }
        /// The values to [read from the log](metrics.md), such as `["accuracy:PERCENTAGE",
        /// "loss"]`.
        metrics: Many<Metric> {
            flag:
                /// Read this metric from its log, such as loss or accuracy:PERCENTAGE
                #[arg(long = "metric", value_name = "NAME[:FORMAT]")]
                Vec<Metric> => append,
        }
        /// The ports of the first member to forward to this machine's loopback: `6006`, or
        /// `"16006:6006"`. If the local port is taken, a free one is used, which the run and `show`
        /// name.
        ports: Many<PortForward> {
            flag:
                /// Forward a port of the first member to this machine
                #[arg(long = "port", value_name = "[LOCAL:]PORT")]
                Vec<PortForward> => append,
        }
        /// A command that activates an existing [environment](environments.md). Nothing is then
        /// installed.
        activate: Option<String> {
            flag:
                /// Use the environment that this command activates, and install nothing
                #[arg(long, value_name = "COMMAND", conflicts_with = "environment")]
                Option<String> => replace,
        }
        /// The package list to install, or `"none"`. By default the project's own is
        /// [detected](environments.md).
        environment: Option<ProjectPath> {
            flag:
                /// The package list to install, or `none`
                #[arg(long, value_name = "FILE")]
                Option<ProjectPath> => replace,
        }
        /// A command to run [once on each machine](environments.md#setup), before the job.
        setup: Option<Command> {
            flag:
                /// A shell command to run once on each machine, before the job
                #[arg(long, value_name = "COMMAND", value_parser = NonEmptyStringValueParser::new())]
                Option<String> => replace_with_shell,
        }
        /// The project's paths that `setup` depends on. By default it depends on the whole project.
        setup_inputs: Many<ProjectPath> {}
    }

    group LocalSgdFlags "Local SGD" {
        /// The number of rounds, which makes the job a [local-SGD job](local-sgd.md). A job module
        /// has 10 by default.
        rounds: Option<NonZero<u32>> {
            flag:
                /// Rounds of local SGD [default with --script: 10]
                #[arg(long, value_name = "N")]
                Option<NonZero<u32>> => replace,
        }
        /// The steps in each round. With `round_time` there is no default limit.
        local_steps: Option<NonZero<u64>> {
            default: "100",
            flag:
                /// Steps in each round [default: 100, or no limit with --round-time]
                #[arg(long, value_name = "N")]
                Option<NonZero<u64>> => replace,
        }
        /// Each worker takes as many steps as it can in this time.
        round_time: Option<Period> {
            flag:
                /// Give each worker as many steps as it can do in this time
                #[arg(long, value_name = "TIME")]
                Option<Period> => replace,
        }
        /// How few workers the job may start with. By default it needs all of them.
        min_nodes: Option<NonZero<u16>> {
            flag:
                /// Start with this many workers, and add the rest as there is room [default: all]
                #[arg(long, value_name = "N")]
                Option<NonZero<u16>> => replace,
        }
        /// Once this many workers have delivered, [the rest](local-sgd.md#unequal-machines) have
        /// only `round_grace`.
        quorum: Option<NonZero<u16>> {
            flag:
                /// Once this many workers have delivered, wait only --round-grace for the rest
                #[arg(long, value_name = "N")]
                Option<NonZero<u16>> => replace,
        }
        /// The wait after the quorum. The default is a quarter of the time that the quorum took,
        /// and at least a second.
        round_grace: Option<Period> {
            flag:
                /// The wait after the quorum [default: a quarter of the time that it took, and at least 1s]
                #[arg(long, value_name = "TIME")]
                Option<Period> => replace,
        }
        /// How a round's mean [becomes the next model](local-sgd.md#the-outer-step): `"mean"` or
        /// `"nesterov"`.
        outer: Option<Outer> {
            default: r#""mean""#,
            flag:
                /// How a round's mean becomes the next model [default: mean]
                #[arg(long, value_name = "RULE")]
                Option<Outer> => replace,
        }
        /// The rate of the Nesterov step.
        outer_lr: Option<Amount> {
            default: "0.7",
            flag:
                /// The rate of the Nesterov step [default: 0.7]
                #[arg(long, value_name = "RATE")]
                Option<Amount> => replace,
        }
        /// The momentum of the Nesterov step.
        outer_momentum: Option<Amount> {
            default: "0.9",
            flag:
                /// Its momentum [default: 0.9]
                #[arg(long, value_name = "SHARE")]
                Option<Amount> => replace,
        }
        /// The type in which each round's changes are [sent](local-sgd.md#slow-links): `"bf16"` or
        /// `"int8"`.
        compress: Option<Compress> {
            default: r#""none""#,
            flag:
                /// Send each round's changes in this type, instead of whole weights [default: none]
                #[arg(long, value_name = "TYPE")]
                Option<Compress> => replace,
        }
        /// Whether workers keep training while a round's weights are transferred.
        overlap: Option<bool> {
            default: "false",
            flag:
                /// Keep training while a round's weights are transferred
                #[arg(long, value_name = "BOOL")]
                #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
                Option<bool> => replace,
        }
        /// A job module's learning rate.
        lr: Option<Amount> {
            default: "0.01",
            flag:
                /// A job module's learning rate [default: 0.01]
                #[arg(long, value_name = "RATE", allow_negative_numbers = true)]
                Option<Amount> => replace,
        }
        /// A job module's batch size.
        batch_size: Option<NonZero<u32>> {
            default: "64",
            flag:
                /// A job module's batch size [default: 64]
                #[arg(long, value_name = "N")]
                Option<NonZero<u32>> => replace,
        }
        /// Whether the saved model holds the [frozen tensors](local-sgd.md#frozen-tensors). By
        /// default it does up to 256 MiB.
        save_frozen: Option<bool> {}
    }

    group RentalFlags "Renting" {
        /// The clouds on which the job may [rent](renting.md).
        cloud: Many<String> {
            role: Option<Many<String>> => replace_whole,
            flag:
                /// Rent here: vast, gce, compose or one of the project's [clouds]; may be repeated
                #[arg(long, value_name = "NAME")]
                Vec<String> => replace_list,
        }
        /// Whether to take machines that the provider may take back, where they are cheaper.
        spot: Option<bool> {
            default: "false",
            role: Option<bool> => replace,
            flag:
                /// Take machines that the provider may take back, if they are cheaper
                #[arg(long, value_name = "BOOL")]
                #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
                Option<bool> => replace,
        }
        /// The most to pay for an hour of one machine, in dollars, with its disk.
        max_price: Option<Dollars> {
            role: Option<Dollars> => replace,
            flag:
                /// The most to pay for an hour of one machine
                #[arg(long, value_name = "DOLLARS")]
                Option<Dollars> => replace,
        }
        /// The disk to rent with each machine.
        disk: Option<Memory> {
            role: Option<Memory> => replace,
            flag:
                /// The disk to rent with each machine
                #[arg(long, value_name = "GB")]
                Option<Memory> => replace,
        }
        /// The image that rented machines start from. In a job that rents nothing, it goes to each
        /// launcher that has an `image` setting, such as [`docker`](containers.md).
        image: Option<String> {
            role: Option<String> => replace,
            flag:
                /// The image that rented machines start from; without a cloud, that of `--launcher docker`
                #[arg(long, visible_alias = "docker-image")]
                Option<String> => replace,
        }
        /// The minimum CUDA version that a rented machine's driver must run.
        cuda: Option<Amount> {
            role: Option<Amount> => replace,
            flag:
                /// The minimum CUDA version that a machine's driver must run, such as 12.4
                #[arg(long, value_name = "VERSION")]
                Option<Amount> => replace,
        }
        /// The size from which the [traffic](renting.md#traffic) of rounds, checkpoints and outputs
        /// is estimated.
        model_size: Option<Memory> {
            default: r#""250 MB""#,
            flag:
                /// The size of the model, from which the traffic of rounds, checkpoints and outputs is estimated
                #[arg(long, value_name = "SIZE")]
                Option<Memory> => replace,
        }
    }

    role_only {
        /// Whether the job ends when this role, and every other role that leads, has ended.
        leads: Option<bool> { default: "false", }
        /// Whether the role is sent the job's [checkpoint](checkpoints.md#several-members) as it
        /// changes. Such a role does not inherit `resume_args`.
        follows_checkpoint: bool { default: "false", }
        /// How long a follower has to end by itself, once it has the last checkpoint.
        linger: Option<Period> { default: r#""2m""#, }
    }
}

impl Job {
    /// Returns a copy of the job in which the role's keys override the job's.
    pub fn with_role(&self, role: &Role) -> Self {
        let mut job = self.clone();
        if role.gpus == Some(Gpus::Whole(0)) {
            job.gpu = None;
            job.vram = None;
            job.cuda = None;
        }
        if role.follows_checkpoint {
            job.resume_args = Many::default();
        }
        role.merge_into(&mut job);
        job
    }

    pub fn apply_general_flags(&mut self, flags: &GeneralFlags) {
        // These two keys exclude each other, so a flag for either replaces both.
        if flags.activate.is_some() || flags.environment.is_some() {
            self.activate = None;
            self.environment = None;
        }
        flags.merge_into(self);
    }

    pub fn apply_local_sgd_flags(&mut self, flags: &LocalSgdFlags) {
        flags.merge_into(self);
    }

    pub fn apply_rental_flags(&mut self, flags: &RentalFlags) {
        flags.merge_into(self);
        if !flags.cloud.is_empty() {
            self.rent_from(&flags.cloud);
        }
    }

    /// Returns every cloud that the job or one of its roles may rent from.
    pub fn clouds(&self) -> impl Iterator<Item = &String> {
        let of_roles = self.roles.values().filter_map(|role| role.cloud.as_ref());
        [&self.cloud].into_iter().chain(of_roles).flat_map(|clouds| &clouds.0)
    }

    /// Makes the job, and each of its roles that rents, rent only from these clouds.
    pub fn rent_from(&mut self, clouds: &[String]) {
        self.cloud.0 = clouds.to_vec();
        for role in self.roles.values_mut() {
            role.cloud.take_if(|own| !own.0.is_empty());
        }
    }
}
