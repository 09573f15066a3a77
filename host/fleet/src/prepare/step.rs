//! Runs commands whose result a machine caches: installing packages, fetching data and `setup`.
//!
//! One run of such a command is called a *try*, to keep it apart from a job's attempt. A try is a
//! detached process in a numbered folder, and works in a fresh copy of a template. Claiming the
//! folder is the lock, so hosts that share the machine, and a host that was restarted, wait for the
//! same try. Another member's failed try is followed by one of our own.

use schedhost_core::Level;
use schedhost_protocol::{
    RawPath, Request,
    command::Task,
    files::{Apply, FileOperation, FindModified},
    member::FindCurrentTry,
    process::Program,
};

use super::{context::Context, key::digest, send_inputs::send_inputs, template::Template};
use crate::{Error, ErrorKind, Logs, Process, error::with_error_line};

/// This counts the tries that fail for other members too. Each leaves logs on the host.
const MAX_TRIES: usize = 100;

pub(super) struct Step<'a> {
    pub context: Context<'a>,
    /// The cache folder, whose name is the step's key.
    pub folder: String,
    /// The step's name in messages, such as "running setup".
    pub activity: String,
}

/// What a step runs. Both functions are given the folder of the try.
pub(super) struct Commands<'a> {
    /// The template that is first copied to `template` in the try's folder.
    pub template: Option<&'a Template>,
    /// Whether that copy also gets the outputs of earlier jobs.
    pub reads_inputs: bool,
    pub task: &'a (dyn Fn(&str) -> Task + Sync),
    /// What is done once after a success.
    pub finish: &'a (dyn Fn(&str) -> Vec<FileOperation> + Sync),
}

impl Step<'_> {
    /// Returns the folder of the try that succeeded, if one has.
    pub async fn result(&self) -> Result<Option<String>, Error> {
        let member = self.context.member;
        let uses = member.file("uses").into();
        self.call(Apply::all([
            FileOperation::CreateFolder((&self.folder).into()),
            FileOperation::CreateFolder(member.path().into()),
            FileOperation::Touch(self.file("used")),
            FileOperation::Append { path: uses, text: format!("{}\n", self.folder) },
        ]))
        .await?;
        let done = member.link().read_text(format!("{}/done", self.folder)).await?;
        let number = done.and_then(|text| text.parse::<u32>().ok());
        Ok(number.map(|number| format!("{}/{number}", self.folder)))
    }

    /// Removes the step's result if a file in these folders has changed, and returns whether it
    /// did. Jobs have hard links to those files, so a job that writes to one in place changes the
    /// cache.
    pub async fn discard_if_modified(&self, root: &str, folders: &[String]) -> Result<bool, Error> {
        let folders = folders.iter().map(Into::into).collect();
        let Some(file) = self.call(FindModified { root: root.into(), folders }).await? else {
            return Ok(false);
        };
        let file = file.display();
        let text =
            format!("an earlier job changed the shared file {file}; {} again", self.activity);
        (self.context.request.note)(Level::Warning, text);
        self.discard().await?;
        Ok(true)
    }

    /// Removes the step's folder. What vouches for its contents goes first.
    pub async fn discard(&self) -> Result<(), Error> {
        let paths = ["done", "upload", "missing"].map(|name| self.file(name));
        let paths = paths.into_iter().chain([(&self.folder).into()]);
        self.call(Apply::all(paths.map(FileOperation::Remove))).await.map(drop)
    }

    /// Removes the step's other versions, since the disk may not hold two.
    pub async fn drop_other_versions(&self) -> Result<(), Error> {
        let workdir = (&self.context.member.facts().workdir).into();
        let operation = FileOperation::DropVersions { kept: (&self.folder).into(), workdir };
        self.call(Apply::all([operation])).await.map(drop)
    }

    /// Ensures that the commands have succeeded once, and returns the folder of that try.
    pub async fn complete(&self, commands: Commands<'_>) -> Result<String, Error> {
        let Context { member, spawner, request, .. } = self.context;
        self.context.announce(&self.activity);
        let create = FileOperation::CreateFolder((&self.folder).into());
        self.call(Apply::all([create, FileOperation::Touch(self.file("used"))])).await?;
        let first = self.call(FindCurrentTry((&self.folder).into())).await?;
        for number in (first..u32::MAX).take(MAX_TRIES) {
            let folder = format!("{}/{number}", self.folder);
            if let Some(template) = commands.template {
                self.copy(template, &folder, commands.reads_inputs).await?;
            }
            let process = spawner.process_in(folder.clone()).masking(request.secrets);
            let process = process.notifying(request.log_listener.cloned());
            let program = Program::Task((commands.task)(&folder));
            spawner.spawn(&process, program, request.secrets).await?;
            let is_ours = process.watch().until(|_| true).await.mark == Some(member.mark());
            let logs = Logs::at(&request.logs.join(format!("setup-{}", digest([&folder]))));
            let status = if is_ours {
                process.follow(&logs).await?
            } else {
                process.watch().until(|status| status.has_ended()).await
            };
            if status.code == Some(0) {
                self.finish(number, (commands.finish)(&folder)).await?;
                return Ok(folder);
            }
            let remove = FileOperation::Remove(format!("{folder}/template").into());
            self.call(Apply::all([remove.ignoring_failure()])).await?;
            // With no exit code it was the machine that failed, not the command.
            if is_ours && let Some(code) = status.code {
                process.copy_remaining_logs(&logs, Process::FINAL_OUTPUT_TIMEOUT).await?;
                let error_line = logs.error_line();
                let mut headline = format!("{} failed with code {code}", self.activity);
                if status.follows_memory_kill {
                    headline += ", just after the machine killed a process for lack of memory";
                }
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
        let file = |name: &str| RawPath::from(format!("{folder}/{name}"));
        let copy = format!("{folder}/template");
        let finish = FileOperation::write(file("id"), snapshot.id());
        let mut operations = vec![
            FileOperation::Remove(file("template")),
            FileOperation::CopyTemplate(template.copy(member.facts(), &copy, snapshot.id()).into()),
        ];
        // Without inputs this is one request, since another host may share this step and must not
        // copy again.
        operations.extend((!reads_inputs).then(|| finish.clone()));
        let request =
            Apply { lock: Some(file("busy")), unless: vec![file("pid"), file("id")], operations };
        let has_copied = self.call(request).await?;
        if has_copied && reads_inputs {
            send_inputs(self.context, template, &copy).await?;
            self.call(Apply::all([finish])).await?;
        }
        Ok(())
    }

    /// Carries out `operations` and marks the step as done, unless that has been done.
    pub async fn finish(
        &self,
        number: u32,
        mut operations: Vec<FileOperation>,
    ) -> Result<(), Error> {
        operations.push(FileOperation::write(self.file("done"), number));
        let request =
            Apply { lock: Some(self.file("busy")), unless: vec![self.file("done")], operations };
        self.call(request).await.map(drop)
    }

    pub fn file(&self, name: &str) -> RawPath {
        format!("{}/{name}", self.folder).into()
    }

    async fn call<R: Request>(&self, request: R) -> Result<R::Reply, Error> {
        self.context.link().call(request).await.map_err(|error| error.during(&self.activity))
    }
}
