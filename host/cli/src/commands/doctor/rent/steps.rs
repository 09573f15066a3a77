//! Runs the steps between a test rental's order and its destruction.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use itertools::Itertools;
use schedhost_core::{
    Defect, Enforcer, Hardware, Instance, InstanceStatus, Offer, Timestamp, dollars,
    format_duration,
};
use schedhost_fleet::{Checkup, StopProgress};
use schedhost_runtime::now;
use schedhost_sim::conformance::clouds::TestRental;
use tokio::{runtime::Handle, time::sleep};

use super::{
    connection::Connection,
    context::Context,
    findings::{Findings, Step},
    plan::Plan,
};

/// Providers round their prices, and the scheduler too allows this much.
const PRICE_TOLERANCE: f64 = 1.02;
const SAMPLE_BYTES: usize = 8 << 20;
/// The timeout for one command or transfer on the machine.
const COMMAND_TIMEOUT: Duration = Duration::from_mins(3);
/// The timeout for a stop or a start, unless the cloud's `boot` is less. Neither pulls an image.
const POWER_TIMEOUT: Duration = Duration::from_mins(6);
/// How often a wait checks its condition, and checks for an interruption.
const TICK: Duration = Duration::from_millis(50);

const REPORT: &str = "please attach the recording to a bug report";
const OTHER_MACHINE: &str = "a job would get another machine; if every one is like this, check the \
                             `image` in the cloud's settings";

pub struct Steps<'a, 'b> {
    context: &'a Context<'a>,
    rental: &'a mut TestRental<'b>,
    findings: &'a mut Findings,
    offer: Offer,
    expiry: Option<Timestamp>,
}

impl<'a, 'b> Steps<'a, 'b> {
    /// Reports on the steps in order, until one fails that the rest depend on.
    pub fn run(
        context: &'a Context,
        plan: &Plan,
        rental: &'a mut TestRental<'b>,
        findings: &'a mut Findings,
    ) -> Option<()> {
        let ordered = now();
        let (offer, instance) = match rental.rent(&plan.offers, ordered, plan.lifetime) {
            Ok(rented) => rented,
            Err(why) => {
                let remedy =
                    "check the account's credit, quota and permissions, or try again later";
                findings.fail(Step::Order, why, remedy);
                return None;
            }
        };
        let expiry = (offer.price > 0.0).then(|| ordered + plan.lifetime);
        let mut steps = Self { context, rental, findings, offer, expiry };
        steps.order(&instance, now().since(ordered));
        let connection = steps.login(instance)?;
        steps.python(&connection.checkup);
        steps.hardware(&connection.checkup)?;
        let sample = steps.transfers(&connection.checkup);
        if steps.offer.enforcer == Enforcer::Nobody {
            let why = format!("a machine of {} has no watchdog, and cannot stop", context.cloud);
            steps.findings.skip_until(Some(Step::Destruction), &why);
            return Some(());
        }
        steps.stop(connection)?;
        steps.start(sample.as_deref())
    }

    /// Reports a step, whose outcome holds a value for later steps and the text of its line.
    fn report<T>(&mut self, step: Step, outcome: Result<(T, String)>, remedy: &str) -> Option<T> {
        let (value, found) = match outcome {
            Ok(passed) => passed,
            Err(why) => {
                self.findings.fail(step, why, remedy);
                return None;
            }
        };
        self.findings.pass(step, found);
        Some(value)
    }

    fn order(&mut self, instance: &Instance, took: Duration) {
        let offered = self.offer.price;
        let price = instance.price.unwrap_or(self.offer.price);
        if price > offered * PRICE_TOLERANCE {
            let why = format!("it costs {} an hour, not {}", dollars(price), dollars(offered));
            return self.findings.fail(Step::Order, why, REPORT);
        }
        let label = &instance.label;
        let price = dollars(price);
        let took = format_duration(took);
        let found = format!("{label} runs after {took}: {} at {price} an hour", self.offer);
        self.findings.pass(Step::Order, found);
    }

    fn login(&mut self, instance: Instance) -> Option<Connection> {
        let began = Instant::now();
        let connected = self.connect(instance, self.context.rules.boot);
        let outcome = connected.map(|connection| {
            (connection, format!("SSH works after {}", format_duration(began.elapsed())))
        });
        let remedy = "check that no firewall, here or at the provider, blocks SSH to the machine";
        self.report(Step::Login, outcome, remedy)
    }

    /// Waits for a login. The provider is polled meanwhile, as its adapter may have a key to attach
    /// or a new address.
    fn connect(&mut self, mut instance: Instance, timeout: Duration) -> Result<Connection> {
        let began = Instant::now();
        let context = self.context;
        let mut connection = Connection::open(context, &instance, self.expiry);
        while !self.pause_until(context.rules.poll, || connection.poll_login())? {
            if began.elapsed() > timeout {
                let why = connection.last_error.as_deref().unwrap_or("it did not answer");
                let status = format!("{:?}", instance.status).to_lowercase();
                bail!("no login within {}, and it is {status}: {why}", format_duration(timeout));
            }
            instance = self.poll()?;
            if !instance.routes.is_empty() {
                connection.update(context, &instance, self.expiry);
            }
        }
        Ok(connection)
    }

    fn python(&mut self, checkup: &Checkup) {
        match self.on_machine(checkup.python(&self.context.blob_store)) {
            Ok(python) if python.has_venv => self.findings.pass(Step::Python, python.description),
            Ok(python) => {
                let found = format!(
                    "{}, which lacks `venv` or `ensurepip`, so a package list may fail to install",
                    python.description
                );
                self.findings.warn(Step::Python, found);
            }
            Err(why) => {
                let remedy = "set `image` in the cloud's settings to one that has Python 3";
                self.findings.fail(Step::Python, why, remedy);
            }
        }
    }

    fn hardware(&mut self, checkup: &Checkup) -> Option<()> {
        let hardware = match self.inspect(checkup) {
            Ok(hardware) => hardware,
            Err(why) => {
                self.findings.fail(Step::Driver, why, REPORT);
                return None;
            }
        };
        let [driver, gpus, disk] = self.compare(&hardware);
        if self.offer.has_nvidia_gpus() {
            let cuda = hardware.cuda.map(|version| format!(", and runs CUDA {version:.1}"));
            let has_driver = !matches!(driver, Err(Defect::Driver(_)));
            self.report_part(Step::Driver, driver, format!("it works{}", cuda.unwrap_or_default()));
            let kinds = hardware.gpus.iter().map(|gpu| (&gpu.model, gpu.memory_mib));
            let mut kinds = (kinds.dedup_with_count())
                .map(|(count, (model, mib))| format!("{count} x {model} ({mib} MiB)"));
            if has_driver {
                self.report_part(Step::Gpu, gpus, kinds.join(", "))
            } else {
                self.findings.skip(Step::Gpu, "the driver does not work")
            }
        } else {
            let why = format!("{} offers no NVIDIA GPU", self.context.cloud);
            self.findings.skip_until(Some(Step::Disk), &why);
        }
        match hardware.disk_bytes {
            Some(bytes) => {
                self.report_part(Step::Disk, disk, format!("{:.0} GB", bytes as f64 / 1e9))
            }
            None => self.findings.warn(Step::Disk, "`df` did not report the disk's size"),
        }
        Some(())
    }

    /// Reads the machine's hardware, and allows as long for a driver to load as the scheduler does.
    fn inspect(&self, checkup: &Checkup) -> Result<Hardware> {
        let began = Instant::now();
        let rules = self.context.rules;
        loop {
            let hardware = self.wait(COMMAND_TIMEOUT, checkup.0.hardware())?;
            let mut defects = self.compare(&hardware).into_iter().filter_map(Result::err);
            if !defects.any(|defect| defect.may_clear()) || began.elapsed() > rules.startup_grace()
            {
                return Ok(hardware);
            }
            self.pause_until(rules.poll, || false)?;
        }
    }

    fn compare(&self, hardware: &Hardware) -> [Result<(), Defect>; 3] {
        let offer = &self.offer;
        [
            hardware.check_driver(offer, offer.cuda),
            hardware.check_gpus(offer),
            hardware.check_disk(offer),
        ]
    }

    fn report_part(&mut self, step: Step, verdict: Result<(), Defect>, found: String) {
        self.report(step, verdict.map(|()| ((), found)).map_err(Into::into), OTHER_MACHINE);
    }

    /// Tests an upload and a download. Returns the bytes that are now on the machine's disk.
    fn transfers(&mut self, checkup: &Checkup) -> Option<Vec<u8>> {
        const REMEDY: &str = "check this computer's network, or raise the cloud's `min_bandwidth`";
        let mut sample = vec![0; SAMPLE_BYTES];
        fastrand::fill(&mut sample);
        let uploaded = timed(|| {
            let path = self.context.scratch.join("sent");
            fs::write(&path, &sample).context("cannot write a temporary file")?;
            self.on_machine(checkup.upload(&path))
        });
        if self.report(Step::Upload, uploaded, REMEDY).is_none() {
            self.findings.skip(Step::Download, "nothing was uploaded");
            return None;
        }
        let downloaded = timed(|| self.download(checkup, &sample));
        self.report(Step::Download, downloaded, REMEDY).map(|()| sample)
    }

    fn download(&self, checkup: &Checkup, expected: &[u8]) -> Result<()> {
        let path = self.context.scratch.join("received");
        self.on_machine(checkup.download(&path, expected.len() as u64))?;
        ensure!(fs::read(path)? == expected, "the downloaded file differs from the uploaded one");
        Ok(())
    }

    /// Stops the machine through its own watchdog, because an adapter has no call that stops one.
    fn stop(&mut self, connection: Connection) -> Option<()> {
        const RISK: &str = "until that works, a machine that is left unattended is billed in full, \
                            so please attach the recording to a bug report";
        let began = Instant::now();
        let accepted = self.stop_through_watchdog(&connection.checkup, began);
        let found = "it runs, and the machine may stop itself".to_owned();
        self.report(Step::Watchdog, accepted.map(|()| ((), found)), RISK)?;
        drop(connection);
        let stopped = self.await_stopped(began);
        let found =
            format!("the provider shows it stopped after {}", format_duration(began.elapsed()));
        self.report(Step::Stop, stopped.map(|()| ((), found)), RISK)
    }

    fn stop_through_watchdog(&mut self, checkup: &Checkup, began: Instant) -> Result<()> {
        let rules = self.context.rules;
        // The machine may go down before it answers, so silence is no failure from here on.
        let short = rules.poll.max(Duration::from_secs(2));
        if let Ok(requested) = self.wait(short * 3, checkup.request_stop()) {
            requested?;
        }
        while self.poll()?.status != InstanceStatus::Stopped {
            match self.wait(short, checkup.stop_progress()) {
                Ok(Ok(StopProgress::Accepted)) => break,
                Ok(Ok(StopProgress::Failed(why))) => bail!("`stop_machine` failed with {why}"),
                Ok(Ok(StopProgress::Unnoticed))
                    if began.elapsed() > rules.startup_grace() + short * 3 =>
                {
                    bail!("it does not run on the machine")
                }
                _ => self.pause_for_power(began, "`stop_machine` did not end")?,
            }
        }
        Ok(())
    }

    fn await_stopped(&mut self, began: Instant) -> Result<()> {
        while self.poll()?.status != InstanceStatus::Stopped {
            self.pause_for_power(began, "the provider did not show it stopped")?;
        }
        Ok(())
    }

    fn start(&mut self, sample: Option<&[u8]>) -> Option<()> {
        let began = Instant::now();
        let outcome = self.restart(began).and_then(|connection| {
            let found = format!("SSH works again after {}", format_duration(began.elapsed()));
            let Some(sample) = sample else { return Ok(((), found)) };
            self.download(&connection.checkup, sample).context("its files did not survive")?;
            Ok(((), found + ", and its files have survived"))
        });
        let remedy = "the results on such a machine could not be fetched; somebody else may have \
                      rented its GPU meanwhile, so try again, and report it if it persists";
        self.report(Step::Start, outcome, remedy)
    }

    fn restart(&mut self, began: Instant) -> Result<Connection> {
        self.rental.start()?;
        for polls in 1_u32.. {
            let instance = self.poll()?;
            match instance.status {
                InstanceStatus::Running => return self.connect(instance, self.power_timeout()),
                // The scheduler too repeats a start that has had no effect.
                InstanceStatus::Stopped if polls % 8 == 0 => self.rental.start()?,
                _ => {}
            }
            self.pause_for_power(began, "it did not run again")?;
        }
        bail!("it did not run again")
    }

    /// Polls the provider for the instance. Fails if the machine will never run again.
    fn poll(&mut self) -> Result<Instance> {
        let instance = self.rental.poll()?;
        match &instance.status {
            InstanceStatus::Failed(why) => bail!("the machine has failed: {why}"),
            InstanceStatus::Gone if self.expiry.is_some_and(|expiry| expiry <= now()) => {
                bail!("the machine has expired")
            }
            InstanceStatus::Gone => bail!("the provider has deleted the machine"),
            _ => Ok(instance),
        }
    }

    fn power_timeout(&self) -> Duration {
        POWER_TIMEOUT.min(self.context.rules.boot)
    }

    fn pause_for_power(&self, began: Instant, failure: &str) -> Result<()> {
        let timeout = self.power_timeout();
        ensure!(began.elapsed() < timeout, "{failure} within {}", format_duration(timeout));
        self.pause_until(self.context.rules.poll / 2, || false).map(drop)
    }

    /// Returns whether `condition` became true within `span`. Fails if the check is interrupted.
    fn pause_until(&self, span: Duration, mut condition: impl FnMut() -> bool) -> Result<bool> {
        let began = Instant::now();
        while !condition() {
            ensure!(!self.context.interruption.is_set(), "it was interrupted");
            if began.elapsed() >= span {
                return Ok(false);
            }
            std::thread::sleep(TICK);
        }
        Ok(true)
    }

    fn on_machine<T>(
        &self,
        work: impl Future<Output = Result<T, schedhost_fleet::Error>>,
    ) -> Result<T> {
        Ok(self.wait(COMMAND_TIMEOUT, work)??)
    }

    /// Blocks until `work` is done. Fails at the timeout, or if the check is interrupted.
    fn wait<T>(&self, timeout: Duration, work: impl Future<Output = T>) -> Result<T> {
        let interrupted = async {
            while !self.context.interruption.is_set() {
                sleep(TICK).await;
            }
        };
        Handle::current().block_on(async {
            tokio::select! {
                biased;
                () = interrupted => Err(anyhow!("it was interrupted")),
                value = work => Ok(value),
                () = sleep(timeout) => Err(anyhow!("timed out after {}", format_duration(timeout))),
            }
        })
    }
}

/// Runs a transfer of the sample, and describes its rate.
fn timed(transfer: impl FnOnce() -> Result<()>) -> Result<((), String)> {
    let began = Instant::now();
    transfer()?;
    let rate = SAMPLE_BYTES as f64 * 8e-6 / began.elapsed().as_secs_f64();
    Ok(((), format!("{} MiB at {rate:.1} Mbit/s", SAMPLE_BYTES >> 20)))
}
