//! The one definition of each job key. [`job_keys`] explains the notation.
//!
//! To add a key, add it here, use it in `draft`, and run `cargo xtask docs`.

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
        /// The command that each member runs. A list gives the program and its arguments, and a
        /// string is run by `sh`.
        command: Option<Command> {
            role: Option<Command> => replace,
        }
        /// A [job module](python.md#job-modules) to run instead of `command`.
        script: Option<ProjectPath> {}
        /// The number of members, or a [range](../concepts/roles.md) such as `{ min = 1, max = 4
        /// }`. schedhost spreads them over the machines, and several members share a machine that
        /// has room.
        nodes: Option<Nodes> {
            default: "1",
            role: Option<Nodes> => replace,
            flag:
                /// The number of members, which start together [default: 1, or 2 with --script]
                #[arg(long, value_name = "N")]
                Option<NonZero<u16>> => replace,
        }
        /// A table for each [kind of member](#roles), in a job that has several kinds.
        roles: IndexMap<String, Role> {}
        /// What happens when a [member is lost](../concepts/roles.md#lost-members): `"restart"`,
        /// `"replace"` or `"continue"`. For a role with `follows_checkpoint`, the default is
        /// `"replace"`.
        on_loss: Option<LossRule> {
            default: r#""restart""#,
            role: Option<LossRule> => replace,
        }
        /// The [GPUs](../concepts/resources.md#gpus) for each member: a count, a share of one GPU
        /// such as `0.5`, or `"auto"`. The default is 1 if you give `gpu` or `vram`, and `"auto"`
        /// for a `script`.
        gpus: Option<Gpus> {
            default: "0",
            role: Option<Gpus> => replace,
            flag:
                /// GPUs for each member: a count, a share of one GPU, or `auto`
                /// [default: 0; 1 with --gpu or --vram; auto with --script]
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
        /// The least memory that each GPU must have.
        vram: Option<Memory> {
            role: Option<Memory> => replace,
            flag:
                /// The minimum GPU memory [default with --script: 8, if the fleet has such a GPU]
                #[arg(long, value_name = "GB")]
                Option<Memory> => replace,
        }
        /// The CPUs that each member claims. The claim decides where the job fits, and is not
        /// enforced. If you give `cpus`, it also sets the [number of
        /// threads](../concepts/resources.md#threads).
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
        /// The names of the machines that the job may use, in order of preference. By default it
        /// may use any.
        on: Many<String> {
            flag:
                /// Use only this machine; may be repeated
                #[arg(long, value_name = "MACHINE")]
                Vec<String> => replace_list,
        }
        /// The launcher that starts the command, such as [`torchrun`](../concepts/distributed.md),
        /// [`docker`](../concepts/containers.md) or [`slurm`](../concepts/external-schedulers.md).
        /// Write its name, or `{ plugin = "...", settings = { ... } }`, or a list of these to apply
        /// in order. Its flag is `--launcher`.
        launcher: LauncherList {}
        /// Values that schedhost passes to every plugin, such as a container's `image` or a [GPU
        /// sharing `class`](gpu-sharing.md#classes).
        params: Map<String, Value> {
            flag:
                /// Set an entry of the job's `params`, which every plugin receives
                #[arg(long = "param", value_name = "KEY=VALUE", value_parser = parse_setting)]
                Vec<(String, Value)> => insert_entries,
        }
        /// Environment variables for the job's processes.
        env: BTreeMap<Variable, Text> {
            flag:
                /// Set an environment variable
                #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_assignment)]
                Vec<(Variable, Text)> => insert_entries,
        }
        /// The names of environment variables that hold [secrets](../concepts/secrets.md).
        /// schedhost passes their values to the job, and never stores them.
        secrets: Many<Variable> {
            flag:
                /// Pass this environment variable to the job, and never store its value
                #[arg(long = "secret", value_name = "NAME")]
                Vec<Variable> => append,
        }
        /// Labels by which commands can [select the job](command-line.md#selecting-jobs).
        tags: Many<String> {
            flag:
                /// Add a tag by which commands can select the job
                #[arg(long = "tag", value_name = "TAG")]
                Vec<String> => append,
        }
        /// A job with a higher priority starts sooner.
        priority: Option<i32> {
            default: "0",
            flag:
                /// A job with a higher priority starts sooner [default: 0]
                #[arg(long, value_name = "N", allow_negative_numbers = true)]
                Option<i32> => replace,
        }
        /// How many more attempts the job gets after a failure, a timeout or a lost machine. Each
        /// attempt starts from a fresh copy of the project.
        retries: Option<u32> {
            default: "0",
            flag:
                /// How many times to try again after a failure [default: 0]
                #[arg(long, value_name = "N")]
                Option<u32> => replace,
        }
        /// The longest that the job may wait in the queue before it fails. The time counts from
        /// when its `after` jobs have succeeded.
        max_wait: Option<Period> {
            flag:
                /// Fail the job if it waits in the queue for this long, such as 30m
                #[arg(long, value_name = "TIME")]
                Option<Period> => replace,
        }
        /// The longest that an attempt may run before it is stopped. The time counts from the start
        /// of its processes, so setup does not count.
        max_run: Option<Period> {
            flag:
                /// Stop an attempt that has run for this long, such as 12h
                #[arg(long, value_name = "TIME")]
                Option<Period> => replace,
        }
        /// How long you expect the job to run. [Policies](placement-policies.md) use it to plan,
        /// and nothing enforces it.
        estimate: Option<Period> {
            flag:
                /// How long you expect the job to run, for policies that plan ahead, such as 2h
                #[arg(long, value_name = "TIME")]
                Option<Period> => replace,
        }
        /// How soon after its submission the job should have ended. Only the [`deadline`
        /// policy](acquisition-policies.md#deadline) acts on it.
        deadline: Option<Period> {
            flag:
                /// How soon from now the job should have ended, for the `deadline` policy
                #[arg(long, value_name = "TIME")]
                Option<Period> => replace,
        }
        /// How long the job's processes have to exit after a stop signal, before they are killed.
        grace: Option<Period> {
            default: r#""10s""#,
            flag:
                /// The time between a stop signal and KILL [default: 10s]
                #[arg(long, value_name = "TIME")]
                Option<Period> => replace,
        }
        /// The jobs that must succeed before this one starts: names from the same `run`, or the ids
        /// or names of earlier jobs. If one of them does not succeed, this job is cancelled. The
        /// job [starts with their outputs](../concepts/files.md#passing-files-to-later-jobs).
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
        /// A list of values for each parameter of a [sweep](../guides/sweeps.md). schedhost makes
        /// one job for each combination.
        matrix: Matrix {}
        /// The most jobs of the sweep that run at one time.
        max_parallel: Option<NonZero<u32>> {}
        /// The job's [data sets](../concepts/files.md#data-sets). Each key is the path at which the
        /// job finds the data, and each value is a table with `path`, `fetch` or `on_machine`.
        data: BTreeMap<ProjectPath, Data> {}
        /// The files and folders to [download](../concepts/files.md#outputs) when the job ends. By
        /// default schedhost downloads all that the job wrote. With `[]` it downloads nothing.
        outputs: Option<Many<ProjectPath>> {
            flag:
                /// Download this file or folder when the job ends, instead of all that the job
                /// wrote
                #[arg(long = "output", value_name = "PATH")]
                Vec<ProjectPath> => append_to_optional,
        }
        /// The most that schedhost [downloads](limits.md#what-a-machine-sends) of each log.
        max_log: Option<Memory> {
            default: r#""4 GiB""#,
        }
        /// The most that schedhost downloads of one member's outputs, one checkpoint, or the
        /// initial weights.
        max_download: Option<Memory> {
            default: r#""1 TiB""#,
        }
        /// The file or folder in which the job saves its [checkpoint](../concepts/checkpoints.md).
        /// schedhost downloads it as it changes, and restores it when the job starts again.
        checkpoint: Option<ProjectPath> {
            flag:
                /// Download this file or folder as it changes, and restore it when the job starts again
                #[arg(long, value_name = "PATH")]
                Option<ProjectPath> => replace,
        }
        /// How often schedhost checks whether the checkpoint has changed.
        checkpoint_every: Option<Period> {
            default: r#""10s""#,
        }
        /// Arguments that schedhost adds to the command when it has restored a checkpoint.
        resume_args: Many<Text> {
            role: Option<Many<Text>> => replace_whole,
        }
        /// The [metrics](../concepts/metrics.md) to read from the job's log, such as
        /// `["accuracy:PERCENTAGE", "loss"]`.
        metrics: Many<Metric> {
            flag:
                /// Read this metric from the job's log, such as loss or accuracy:PERCENTAGE
                #[arg(long = "metric", value_name = "NAME[:FORMAT]")]
                Vec<Metric> => append,
        }
        /// Ports of the first member to forward to `localhost` on this computer. Write `6006`, or
        /// `"16006:6006"` to choose the local port. If the local port is taken, schedhost uses a
        /// free one, and `run` and `show` say which.
        ports: Many<PortForward> {
            flag:
                /// Forward a port of the first member to this computer
                #[arg(long = "port", value_name = "[LOCAL:]PORT")]
                Vec<PortForward> => append,
        }
        /// A shell command that activates an existing [environment](../concepts/environments.md).
        /// schedhost then installs no packages.
        activate: Option<String> {
            flag:
                /// Use the environment that this command activates, and install nothing
                #[arg(long, value_name = "COMMAND", conflicts_with = "environment")]
                Option<String> => replace,
        }
        /// The file that lists the packages to install, or `"none"`. By default schedhost [finds
        /// the project's list](../concepts/environments.md).
        environment: Option<ProjectPath> {
            flag:
                /// The file that lists the packages to install, or `none`
                #[arg(long, value_name = "FILE")]
                Option<ProjectPath> => replace,
        }
        /// A command that runs [once on each machine](../concepts/environments.md#setup), before
        /// the job.
        setup: Option<Command> {
            flag:
                /// A shell command to run once on each machine, before the job
                #[arg(long, value_name = "COMMAND", value_parser = NonEmptyStringValueParser::new())]
                Option<String> => replace_with_shell,
        }
        /// The paths that `setup` depends on. `setup` runs again when one of them changes. By
        /// default it depends on the whole project.
        setup_inputs: Many<ProjectPath> {}
    }

    group LocalSgdFlags "Local SGD" {
        /// The number of rounds. Giving it makes the job a [local-SGD
        /// job](../concepts/local-sgd.md). A job module has 10 rounds by default.
        rounds: Option<NonZero<u32>> {
            flag:
                /// Rounds of local SGD [default with --script: 10]
                #[arg(long, value_name = "N")]
                Option<NonZero<u32>> => replace,
        }
        /// The steps that each worker takes in a round. If you give `round_time`, the default is no
        /// limit.
        local_steps: Option<NonZero<u64>> {
            default: "100",
            flag:
                /// Steps in each round [default: 100, or no limit with --round-time]
                #[arg(long, value_name = "N")]
                Option<NonZero<u64>> => replace,
        }
        /// The length of a round. Each worker takes as many steps as it can in this time.
        round_time: Option<Period> {
            flag:
                /// Give each worker as many steps as it can do in this time
                #[arg(long, value_name = "TIME")]
                Option<Period> => replace,
        }
        /// The fewest workers with which the job may start. By default it waits for all of them.
        min_nodes: Option<NonZero<u16>> {
            flag:
                /// Start with this many workers, and add the rest as there is room [default: all]
                #[arg(long, value_name = "N")]
                Option<NonZero<u16>> => replace,
        }
        /// Once this many workers have sent their weights, the round waits only `round_grace` for
        /// [the others](../concepts/local-sgd.md#unequal-machines).
        quorum: Option<NonZero<u16>> {
            flag:
                /// Once this many workers have sent their weights, wait only --round-grace for the
                /// rest
                #[arg(long, value_name = "N")]
                Option<NonZero<u16>> => replace,
        }
        /// How long a round waits for the other workers once it has a quorum. The default is a
        /// quarter of the time that the quorum took, and at least a second.
        round_grace: Option<Period> {
            flag:
                /// How long to wait after the quorum [default: a quarter of the time that the
                /// quorum took, and at least 1s]
                #[arg(long, value_name = "TIME")]
                Option<Period> => replace,
        }
        /// How the mean of a round [becomes the next
        /// model](../concepts/local-sgd.md#the-outer-step): `"mean"` or `"nesterov"`.
        outer: Option<Outer> {
            default: r#""mean""#,
            flag:
                /// How a round's mean becomes the next model [default: mean]
                #[arg(long, value_name = "RULE")]
                Option<Outer> => replace,
        }
        /// The learning rate of the Nesterov outer step.
        outer_lr: Option<Amount> {
            default: "0.7",
            flag:
                /// The learning rate of the Nesterov outer step [default: 0.7]
                #[arg(long, value_name = "RATE")]
                Option<Amount> => replace,
        }
        /// The momentum of the Nesterov outer step.
        outer_momentum: Option<Amount> {
            default: "0.9",
            flag:
                /// The momentum of the Nesterov outer step [default: 0.9]
                #[arg(long, value_name = "SHARE")]
                Option<Amount> => replace,
        }
        /// With `"bf16"`, `"int8"`, `"int2"` or `"sparse"`, each round [sends the change in the
        /// weights](../concepts/slow-links.md#compression) in that form, instead of the weights
        /// themselves.
        compress: Option<Compress> {
            default: r#""none""#,
            flag:
                /// Send each round's changes in this form, instead of the weights themselves
                /// [default: none]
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
        /// Whether the saved model includes the [frozen
        /// tensors](../concepts/local-sgd.md#frozen-tensors). By default it does if they take at
        /// most 256 MiB.
        save_frozen: Option<bool> {}
    }

    group RentalFlags "Renting" {
        /// The clouds on which the job may [rent machines](../concepts/renting.md). Without this
        /// key, nothing is rented.
        cloud: Many<String> {
            role: Option<Many<String>> => replace_whole,
            flag:
                /// Rent on this cloud: vast, gce, compose or one that the config names; may be
                /// repeated
                #[arg(long, value_name = "NAME")]
                Vec<String> => replace_list,
        }
        /// Whether to rent spot machines where they are cheaper. The provider may take a spot
        /// machine back at any time.
        spot: Option<bool> {
            default: "false",
            role: Option<bool> => replace,
            flag:
                /// Rent spot machines if they are cheaper; the provider may take them back
                #[arg(long, value_name = "BOOL")]
                #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
                Option<bool> => replace,
        }
        /// The most to pay for an hour of one machine, including its disk.
        max_price: Option<Dollars> {
            role: Option<Dollars> => replace,
            flag:
                /// The most to pay for an hour of one machine
                #[arg(long, value_name = "DOLLARS")]
                Option<Dollars> => replace,
        }
        /// The size of the disk to rent with each machine. By default the cloud adapter chooses.
        disk: Option<Memory> {
            role: Option<Memory> => replace,
            flag:
                /// The size of the disk to rent with each machine
                #[arg(long, value_name = "GB")]
                Option<Memory> => replace,
        }
        /// The image that rented machines start from. By default the cloud adapter chooses. If the
        /// job rents nothing, each launcher that has an `image` setting gets it, such as
        /// [`docker`](../concepts/containers.md).
        image: Option<String> {
            role: Option<String> => replace,
            flag:
                /// The image that rented machines start from; without a cloud, the image for
                /// `--launcher docker`
                #[arg(long, visible_alias = "docker-image")]
                Option<String> => replace,
        }
        /// The lowest CUDA version that a rented machine's driver must support.
        cuda: Option<Amount> {
            role: Option<Amount> => replace,
            flag:
                /// The minimum CUDA version that a machine's driver must support, such as 12.4
                #[arg(long, value_name = "VERSION")]
                Option<Amount> => replace,
        }
        /// The size of the model. schedhost uses it to estimate the
        /// [traffic](../concepts/renting.md#traffic) of rounds, checkpoints and outputs.
        model_size: Option<Memory> {
            default: r#""250 MB""#,
            flag:
                /// The size of the model, from which the traffic of rounds, checkpoints and outputs is estimated
                #[arg(long, value_name = "SIZE")]
                Option<Memory> => replace,
        }
    }

    role_only {
        /// Whether this is a leading role. The job ends when all its leading roles have ended.
        leads: Option<bool> { default: "false", }
        /// Whether the role's members receive the job's
        /// [checkpoint](../concepts/checkpoints.md#roles-that-follow-the-checkpoint) each time that
        /// it changes. Such a role does not inherit `resume_args`.
        follows_checkpoint: bool { default: "false", }
        /// How long a role with `follows_checkpoint` has to end by itself, once it has received the
        /// last checkpoint.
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
