//! A launcher that submits jobs to Kubernetes through Arena.

mod command;
mod logs;
mod replicas;
mod settings;
mod status;
#[cfg(test)]
mod tests;

use command::PodCommand;
use schedhost_sdk::{
    delegation::{Commands, Delegator, Excerpt, Handover, Output, Receipt, Status, argv},
    launcher::{Launch, Plan},
};
use settings::Arena;

impl Delegator for Arena {
    const SHARES_FILES: bool = false;

    fn delegate(
        &self,
        launch: &Launch,
        plan: Plan,
        handover: &Handover,
    ) -> Result<Commands, String> {
        if let Some(secret) = launch.secrets.first() {
            return Err(format!(
                "Arena takes variables only on its command line, where others could read {secret}; \
                 remove `secrets`, and have the job read it from a volume"
            ));
        }
        let PodCommand { line, env } = PodCommand::new(self.kind, launch, &plan)?;
        let mut submit = self.command(["submit", self.kind.name()]);
        submit.extend(self.submit_options(handover)?);
        submit.extend(replicas::options(self, launch)?);
        submit.extend(env.iter().map(|(name, value)| format!("--env={name}={value}")));
        submit.extend(self.args.iter().cloned().chain([line]));

        let job_command = |verb: &str, options: &[&str]| {
            let words = [verb, &handover.name, "--type", self.kind.name()];
            self.command(words.into_iter().chain(options.iter().copied()))
        };
        let from_cursor = argv(["sh", "-c", logs::FROM_CURSOR, "sh"]);
        Ok(Commands {
            logs: Some([from_cursor, job_command("logs", &["--timestamps"])].concat()),
            clean_up: (!self.keep).then(|| job_command("delete", &[])),
            pause: self.poll.0,
            ..Commands::new(submit, job_command("get", &["-o", "json"]), job_command("delete", &[]))
        })
    }

    fn read_receipt(&self, output: &Output) -> Receipt {
        status::parse_submit(output)
    }

    fn read_status(&self, _: &str, output: &Output) -> Result<Status, String> {
        status::parse_get(output)
    }

    fn read_logs(&self, cursor: &str, output: &Output) -> Result<Excerpt, String> {
        output.text().map(|_| logs::read(cursor, &output.stdout))
    }
}

schedhost_sdk::export_delegator!(Arena);
