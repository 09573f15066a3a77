//! Builds the sbatch command and the batch script.

use schedhost_sdk::{
    Needs, WHOLE,
    delegation::{Handover, argv, exec_line, quote},
    launcher::{Launch, Plan, Process},
};

use crate::settings::Slurm;

/// Options that would hide the job from us, or make it more than one job.
const RESERVED_OPTIONS: [(&str, &str); 9] = [
    ("--job-name", "-J"),
    ("--output", "-o"),
    ("--error", "-e"),
    ("--array", "-a"),
    ("--clusters", "-M"),
    ("--wait", "-W"),
    ("--nodes", "-N"),
    ("--wrap", "--wrap"),
    ("--test-only", "--test-only"),
];

pub struct Batch<'a> {
    settings: &'a Slurm,
    launch: &'a Launch,
    handover: &'a Handover,
    needs: &'a Needs,
    /// The processes of each node. All nodes have the same number.
    nodes: Vec<Vec<&'a Process>>,
}

impl<'a> Batch<'a> {
    pub const FILE: &'static str = "job.sh";

    pub fn new(
        settings: &'a Slurm,
        launch: &'a Launch,
        plan: &'a Plan,
        handover: &'a Handover,
    ) -> Result<Self, String> {
        let on_node =
            |slot| plan.processes.iter().filter(|process| process.slot == slot).collect::<Vec<_>>();
        let nodes: Vec<_> = (0..launch.slots).map(on_node).collect();
        let roles = &launch.roles;
        let needs = &roles[0].needs;
        let problem = if roles.iter().any(|role| role.needs != *needs) {
            "Slurm gives each node the same resources; let all roles ask for the same CPUs, memory \
             and GPUs"
        } else if roles.iter().any(|role| role.leads()) && roles.iter().any(|role| !role.leads()) {
            "a Slurm job ends when all its nodes have, so no role can lead"
        } else if needs.gpus > 0 && needs.gpu_share < WHOLE {
            "it asks Slurm for whole GPUs only; \
             for a share, put your cluster's `--gres=shard:N` in `args`"
        } else if needs.vram_mib > 0 {
            "Slurm does not choose GPUs by their memory; give `gpu` or the setting `constraint`"
        } else if plan.processes.iter().any(|process| process.clean_up.is_some()) {
            "Slurm cannot end the containers of an earlier launcher; \
             put your cluster's own options for containers in `srun_args`"
        } else if nodes.iter().any(|processes| processes.len() != nodes[0].len()) {
            "an earlier launcher, such as mpi, starts several nodes from one process; \
             leave that to srun, with the setting `tasks_per_node`"
        } else if settings.tasks_per_node.is_some() && nodes[0].len() > 1 {
            "an earlier launcher starts several processes on a node; remove `tasks_per_node`"
        } else {
            return Ok(Self { settings, launch, handover, needs, nodes });
        };
        Err(problem.into())
    }

    pub fn submit(&self) -> Result<Vec<String>, String> {
        let Self { settings, handover, needs, .. } = *self;
        let is_reserved = |argument: &&String| {
            let option = argument.split('=').next().unwrap_or_default();
            RESERVED_OPTIONS
                .iter()
                .any(|(long, short)| option == *long || argument.starts_with(short))
        };
        if let Some(argument) = settings.args.iter().find(is_reserved) {
            return Err(format!(
                "with {argument} the launcher could not track the job; remove that"
            ));
        }
        let model = needs.gpu_models.iter().flatten().next();
        let model = model.map(|model| format!("{model}:")).unwrap_or_default();
        let minutes = handover.max_run.map(|limit| limit.div_ceil(60_000).max(1).to_string());
        let options = [
            ("job-name", Some(handover.name.clone())),
            ("output", Some(handover.log.replace('%', "%%"))),
            ("open-mode", Some("append".into())),
            // The secrets travel this way, whatever the cluster's default is.
            ("export", Some("ALL".into())),
            ("nodes", Some(self.nodes.len().to_string())),
            ("ntasks-per-node", Some(self.tasks_per_node().to_string())),
            ("cpus-per-task", self.cpus_per_task().map(|cpus| cpus.to_string())),
            ("mem", (needs.memory_mib > 0).then(|| format!("{}M", needs.memory_mib))),
            ("gres", (needs.gpus > 0).then(|| format!("gpu:{model}{}", needs.gpus))),
            ("time", settings.time.clone().or(minutes)),
            ("partition", settings.partition.clone()),
            ("account", settings.account.clone()),
            ("qos", settings.qos.clone()),
            ("constraint", settings.constraint.clone()),
        ];
        let mut words = argv(["sbatch", "--parsable"]);
        words.extend(
            options.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?))),
        );
        words.extend((!handover.may_restart).then(|| "--no-requeue".into()));
        words.extend(settings.args.iter().cloned().chain([self.path()]));
        Ok(words)
    }

    /// Returns the batch script. Slurm runs the script once, and the script has srun run it again
    /// as each task, with the names of the nodes as arguments.
    pub fn script(&self) -> String {
        let mut srun = argv(["srun", "--export=ALL", "--kill-on-bad-exit=1"]);
        srun.extend(self.settings.srun_args.iter().map(|argument| quote(argument)));
        let addresses = self.launch.members.iter().filter_map(|member| member.address.as_deref());
        let node_arguments: Vec<_> = (addresses.zip(1..))
            .filter(|_| self.nodes.len() > 1)
            .map(|(placeholder, node)| (placeholder, format!("{node}")))
            .collect();
        let mut script = format!(
            "#!/bin/sh
if [ \"${{1-}}\" != task ]; then
    # Since Slurm 22.05, srun does not take this from its job.
    [ -z \"${{SLURM_CPUS_PER_TASK-}}\" ] || export SRUN_CPUS_PER_TASK=\"$SLURM_CPUS_PER_TASK\"
    nodes=$(scontrol show hostnames) || exit
    exec {} sh {} task $nodes
fi
shift
case $SLURM_NODEID.$SLURM_LOCALID in
",
            srun.join(" "),
            quote(&self.path()),
        );
        for (node, processes) in self.nodes.iter().enumerate() {
            for (task, process) in processes.iter().enumerate() {
                let task = if processes.len() == 1 { "*".into() } else { task.to_string() };
                script += &format!("{node}.{task}) {} ;;\n", exec_line(process, &node_arguments));
            }
        }
        script + "esac\necho 'Slurm started more tasks than the job has' >&2\nexit 1\n"
    }

    fn path(&self) -> String {
        format!("{}/{}", self.handover.folder, Self::FILE)
    }

    fn tasks_per_node(&self) -> u32 {
        self.settings.tasks_per_node.map_or(self.nodes[0].len() as u32, |count| count.get().into())
    }

    fn cpus_per_task(&self) -> Option<u32> {
        (self.needs.cpus > 0).then(|| self.needs.cpus.div_ceil(WHOLE * self.tasks_per_node()))
    }
}
