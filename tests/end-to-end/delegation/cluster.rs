//! Runs a real two-node Slurm cluster without accounting, in namespaces of its own, behind a
//! login node.

use std::{
    fs,
    process::{Child, Command, Stdio},
};

use schedhost_test_support::{sshd::Sshd, wait};

use crate::world::{GATE, World};

const CONFIG: &str = "\
ClusterName=test
SlurmctldHost=login(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
StateSaveLocation=@OUT@/slurm/state
SlurmdSpoolDir=@OUT@/slurm/%n
SlurmctldPidFile=@OUT@/slurm/controller.pid
SlurmdPidFile=@OUT@/slurm/%n.pid
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=10
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
ReturnToService=2
KillWait=5
GresTypes=gpu
NodeName=n1 NodeHostname=login NodeAddr=127.0.0.1 Port=7001 CPUs=4 RealMemory=1000 Gres=gpu:2
NodeName=n2 NodeHostname=login NodeAddr=127.0.0.1 Port=7002 CPUs=4 RealMemory=1000 Gres=gpu:2
PartitionName=main Nodes=n1,n2 Default=YES PriorityTier=1
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
PartitionName=shut Nodes=n1,n2 State=DOWN
";

/// The script that starts the cluster. It restarts a controller that is shut down, and the new
/// controller remembers no job.
const BOOT: &str = "\
ip link set lo up; ip address add 127.0.0.2/8 dev lo; hostname login
mount --bind hosts /etc/hosts; mkdir state n1 n2
slurmd -D -N n1 & slurmd -D -N n2 &
while :; do slurmctld -D -c; done";

pub struct Cluster {
    pub world: World,
    daemons: Child,
    _login: Sshd,
}

/// Starts a cluster, or skips the test if Slurm cannot run here.
macro_rules! require_slurm {
    ($world:expr) => {{
        crate::world::require_ssh!();
        schedhost_test_support::require!("Slurm", "slurmctld", "slurmd", "sbatch", "nsenter", "ip");
        if !crate::world::has_root("Slurm") {
            return;
        }
        super::cluster::Cluster::start($world)
    }};
}
pub(super) use require_slurm;

impl Cluster {
    /// Starts the cluster and adds the machine `login`, which has no CPU to claim. On that machine,
    /// each run of sbatch or squeue adds a line to the scratch file of the same name. If the
    /// scratch file `hold` exists, sbatch waits for the gate before it exits.
    pub fn start(world: World) -> Self {
        let folder = world.out("slurm");
        let programs = world.out("bin");
        world.write(folder.join("slurm.conf"), CONFIG);
        world.write(folder.join("gres.conf"), "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n");
        world.write(folder.join("hosts"), "127.0.0.1 localhost login n1\n127.0.0.2 n2\n");
        for (name, after) in
            [("sbatch", format!("[ ! -e @OUT@/hold ] || {GATE}")), ("squeue", ":".into())]
        {
            let real = schedhost_test_support::suite::program(name).unwrap();
            let script = format!(
                "#!/bin/sh\n{real:?} \"$@\"; code=$?; echo \"$*\" >>@OUT@/{name}; {after}; exit $code"
            );
            world.write(programs.join(name), &script);
        }
        // Before Slurm 22.05, scancel had no `--me`.
        let scancel = schedhost_test_support::suite::program("scancel").unwrap();
        let old_scancel = format!(
            "#!/bin/sh\ncase \" $* \" in *' --me '*) exit 1 ;; esac\nexec {scancel:?} \"$@\""
        );
        world.write(programs.join("scancel"), &old_scancel);
        let world = world.with_programs(&programs);

        let log = fs::File::create(folder.join("log")).unwrap();
        let daemons = Command::new("unshare")
            .args(["--net", "--uts", "--pid", "--mount-proc", "--kill-child", "sh", "-c", BOOT])
            .current_dir(&folder)
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .env("SLURM_CONF", folder.join("slurm.conf"))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()
            .unwrap();
        let enter = format!("nsenter --target {} --net --uts", daemons.id());
        let login = world.server(&[
            &format!("ForceCommand exec {enter} sh -c \"$SSH_ORIGINAL_COMMAND\""),
            &format!("SetEnv SLURM_CONF={}", folder.join("slurm.conf").display()),
        ]);
        world.add_machine_at("login", &login, login.port(), "cpus = 0");
        let cluster = Self { world, daemons, _login: login };
        // `daemons` is known to be in its namespaces only once the controller has started.
        wait::until("the controller has started", || folder.join("controller.pid").exists());
        cluster.await_nodes();
        cluster
    }

    /// Runs a Slurm command as another user of the cluster might, and returns its output.
    pub fn run(&self, line: &str) -> String {
        let output = Command::new("nsenter")
            .args(["--target", &self.daemons.id().to_string(), "--net", "--uts", "sh", "-c", line])
            .current_dir(self.world.out(""))
            .env("SLURM_CONF", self.world.out("slurm/slurm.conf"))
            .output();
        String::from_utf8_lossy(&output.unwrap().stdout).trim().to_owned()
    }

    /// Returns the states of all the jobs that Slurm remembers, oldest first.
    pub fn states(&self) -> String {
        self.run("squeue --noheader --states=all --sort=i --format=%T").replace('\n', " ")
    }

    pub fn submissions(&self) -> usize {
        self.world.read("sbatch").lines().count()
    }

    pub fn forget_every_job(&self) {
        let pid = || self.world.read("slurm/controller.pid");
        let old = pid();
        self.run("scontrol shutdown slurmctld");
        wait::until("a new controller runs", || !pid().is_empty() && pid() != old);
        wait::until("it answers", || self.run("scontrol ping").contains("UP"));
        assert_eq!(self.states(), "");
    }

    fn await_nodes(&self) {
        let idle = || self.run("sinfo --noheader --partition=main --format='%t %D'");
        wait::until("both nodes are idle", || idle() == "idle 2");
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("Slurm had said:\n{}", self.world.read("slurm/log"));
        }
        self.daemons.kill().and_then(|()| self.daemons.wait()).ok();
    }
}
