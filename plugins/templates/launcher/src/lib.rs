//! Runs each process under nice, with as many threads as its member has CPUs.

use schedhost_sdk::launcher::{Launch, Launcher, Plan};

/// The fields are the plugin's settings.
#[derive(serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Polite {
    /// The niceness, from 0 to 19. A higher value yields more to other work.
    niceness: u8,
}

impl Default for Polite {
    fn default() -> Self {
        Self { niceness: 10 }
    }
}

impl Launcher for Polite {
    /// Revises the plan of the earlier launchers. At first, the plan has a process for each member.
    fn revise(&self, launch: &Launch, mut plan: Plan) -> Result<Plan, String> {
        for process in &mut plan.processes {
            let threads = launch.member_of(process)?.cpus.div_ceil(1000).max(1);
            process.default_env("OMP_NUM_THREADS", threads);
            // No shell reads these words, so nothing needs quoting.
            let nice = ["nice".into(), "-n".into(), self.niceness.to_string(), "--".into()];
            process.argv.splice(..0, nice);
        }
        Ok(plan)
    }
}

schedhost_sdk::export_launcher!(Polite);

#[cfg(test)]
mod tests {
    use schedhost_sdk::launcher::Member;

    use super::*;

    #[test]
    fn the_command_is_wrapped_and_given_its_threads() {
        let member = Member { cpus: 4000, ..Member::example(0).running(["python", "my train.py"]) };
        let launch = Launch::example([member]);
        let plan = Polite::default().revise(&launch, launch.plain_plan()).unwrap();
        assert_eq!(plan.processes[0].argv, ["nice", "-n", "10", "--", "python", "my train.py"]);
        assert_eq!(plan.processes[0].variable("OMP_NUM_THREADS"), Some("4"));
    }

    #[test]
    fn the_users_own_variable_stands() {
        let launch = Launch::example([Member::example(0)]).with_env("OMP_NUM_THREADS", "7");
        let plan = Polite::default().revise(&launch, launch.plain_plan()).unwrap();
        assert_eq!(plan.processes[0].variable("OMP_NUM_THREADS"), Some("7"));
    }
}
