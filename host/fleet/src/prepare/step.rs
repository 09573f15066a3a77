//! Runs commands whose result a machine caches: installing packages, fetching data and `setup`.
//!
//! One run of such a command is called a *try*, to keep it apart from a job's attempt. A try is a
//! detached process in a numbered folder, and works in a fresh copy of a template. Claiming the
//! folder is the lock, so hosts that share the machine, and a host that was restarted, wait for the
//! same try. Another member's failed try is followed by one of our own.

use schedhost_core::Level;

use super::{
    context::Context,
    key::digest,
    send_inputs::send_inputs,
    template::{COPY_FUNCTIONS, Template},
};
use crate::{
    Error, ErrorKind, Logs, Process, Variables, error::with_error_line, quote::sh, session::Lane,
};

/// This counts the tries that fail for other members too. Each leaves logs on the host.
const MAX_TRIES: usize = 100;

pub(super) struct Step<'a> {
    pub context: Context<'a>,
    /// The cache folder, whose name is the step's key.
    pub folder: String,
    /// The step's name in messages, such as "running setup".
    pub activity: String,
}

/// What a step runs. Both scripts are given the folder of the try.
pub(super) struct Commands<'a> {
    /// The template that is first copied to `template` in the try's folder.
    pub template: Option<&'a Template>,
    /// Whether that copy also gets the outputs of earlier jobs.
    pub reads_inputs: bool,
    /// Variables that may hold credentials, and so are kept out of the script.
    pub variables: Variables,
    pub script: &'a (dyn Fn(&str) -> String + Sync),
    /// The script that runs once after a success, with our shell functions available.
    pub finish: &'a (dyn Fn(&str) -> String + Sync),
}

impl Step<'_> {
    /// Returns the folder of the try that succeeded, if one has.
    pub async fn result(&self) -> Result<Option<String>, Error> {
        let member = self.context.member;
        let script = member.create_parent_script()
            + &sh!(
                r#"step={}; member={}; mkdir -p "$step" "$member"; true >"$step/used"
                printf '%s\n' "$step" >>"$member/uses"
                [ ! -e "$step/done" ] || cat "$step/done""#,
                self.folder,
                member.path()
            );
        let number = self.run(Lane::Quick, &script).await?.parse::<u32>().ok();
        Ok(number.map(|number| format!("{}/{number}", self.folder)))
    }

    /// Removes the step's result if a file in these folders has changed, and returns whether it
    /// did. Jobs have hard links to those files, so a job that writes to one in place changes the
    /// cache.
    pub async fn discard_if_modified(&self, root: &str, folders: &[String]) -> Result<bool, Error> {
        for folder in folders {
            let find = sh!("cd {}; find {} -type f -newer sealed | head -n 1", root, folder);
            let modified = self.run(Lane::Slow, &find).await?;
            if !modified.is_empty() {
                let file = modified.trim();
                let activity = &self.activity;
                let text =
                    format!("an earlier job changed the shared file {file}; {activity} again");
                (self.context.request.note)(Level::Warning, text);
                self.discard().await?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub async fn discard(&self) -> Result<(), Error> {
        let script = sh!(r#"step={}; rm -f "$step/done"; remove "$step""#, self.folder);
        self.run(Lane::Slow, &script).await.map(drop)
    }

    /// Ensures that the commands have succeeded once, and returns the folder of that try.
    pub async fn complete(&self, commands: Commands<'_>) -> Result<String, Error> {
        let Context { member, spawner, request, .. } = self.context;
        self.context.announce(&self.activity);
        let latest = sh!(
            r#"step={}; mkdir -p "$step"; true >"$step/used"; current_try "$step""#,
            self.folder
        );
        let first: u32 = self.run(Lane::Quick, &latest).await?.trim().parse().unwrap_or(1);
        let mut variables = request.secrets.clone();
        variables.extend(commands.variables.clone());

        for number in (first..u32::MAX).take(MAX_TRIES) {
            let folder = format!("{}/{number}", self.folder);
            if let Some(template) = commands.template {
                self.copy(template, &folder, commands.reads_inputs).await?;
            }
            let process = spawner.process_in(folder.clone()).masking(request.secrets);
            spawner.spawn(&process, &(commands.script)(&folder), &variables).await?;
            let is_ours = process.watch().until(|_| true).await.mark == Some(member.mark());
            let logs = Logs::at(&request.logs.join(format!("setup-{}", digest([&folder]))));
            let status = if is_ours {
                process.follow(&logs).await?
            } else {
                process.watch().until(|status| status.has_ended()).await
            };
            if status.code == Some(0) {
                self.finish(number, &(commands.finish)(&folder)).await?;
                return Ok(folder);
            }
            self.run(Lane::Slow, &sh!("remove {}/template || :", folder)).await?;
            // With no exit code it was the machine that failed, not the command.
            if is_ours && let Some(code) = status.code {
                process.copy_remaining_logs(&logs, Process::FINAL_OUTPUT_TIMEOUT).await?;
                let error_line = logs.error_line();
                let headline = format!("{} failed with code {code}", self.activity);
                let message = with_error_line(&headline, error_line.as_deref());
                return Err(Error::new(ErrorKind::CommandFailed { code, error_line }, message));
            }
        }
        let activity = &self.activity;
        Err(Error::on_machine(format!(
            "{activity} was interrupted {MAX_TRIES} times; check the machine"
        )))
    }

    /// Copies the template for a try. The file `id` names the copy's snapshot, as in a mirror.
    async fn copy(
        &self,
        template: &Template,
        folder: &str,
        reads_inputs: bool,
    ) -> Result<(), Error> {
        let Context { member, snapshot, .. } = self.context;
        let mut script = sh!(
            r#"mkdir -p {}; cd {}; hold_lock "$PWD/busy"
            [ ! -e pid ] && [ ! -e id ] || {{ echo copied; exit 0; }}
            remove template
            "#,
            folder,
            folder
        );
        let copy = format!("{folder}/template");
        script += &template.copy_script(member.facts(), &copy, None);
        let finish = sh!("replace_file {}/id {}", folder, snapshot.id());
        if !reads_inputs {
            // This is one request, since another host may share this step and must not copy again.
            return self.run(Lane::Slow, &(script + &finish)).await.map(drop);
        }
        if self.run(Lane::Slow, &script).await?.is_empty() {
            send_inputs(self.context, template, &copy).await?;
            self.run(Lane::Quick, &finish).await?;
        }
        Ok(())
    }

    async fn finish(&self, number: u32, finish: &str) -> Result<(), Error> {
        let begin = sh!(r#"cd {}; hold_lock "$PWD/busy"; [ ! -e done ] || exit 0"#, self.folder);
        let end = sh!("replace_file {}/done {}", self.folder, number);
        self.run(Lane::Slow, &format!("{COPY_FUNCTIONS}{begin}\n{finish}\n{end}")).await.map(drop)
    }

    async fn run(&self, lane: Lane, script: &str) -> Result<String, Error> {
        self.context.run(lane, script).await.map_err(|error| error.during(&self.activity))
    }
}
