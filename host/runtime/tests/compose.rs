//! Tests the Compose adapter against a real Docker, with each form of Compose.
#![allow(clippy::unwrap_used)]

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::PathBuf,
    process::Command,
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures::{executor::block_on, future::join_all};
use schedhost_core::{
    CloudCall, CloudReply, CloudRules, CloudSpec, Fault, Instance, InstanceStatus, Needs, Offer,
    PluginRef, Purchase, Query,
};
use schedhost_fleet::Variables;
use schedhost_runtime::{Adapter, Plugins, RenterIdentity};
use schedhost_snapshot::BlobStore;
use schedhost_test_support::{
    docker::{self, BASE_IMAGE, Project, docker},
    http::{Server, reply},
    sshd, suite, wait,
};
use tempfile::TempDir;

const SUITE: &str = "the Compose adapter";

/// The plugins are shared, so that the adapter is compiled once. Their blob store stays empty.
static PLUGINS: LazyLock<Plugins> = LazyLock::new(|| {
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("empty-vault");
    Plugins::new(BlobStore::open(&folder).unwrap()).unwrap()
});

#[derive(Clone, Copy)]
enum Form {
    /// `docker compose`
    Plugin,
    /// `docker-compose`
    Standalone,
}

/// One state folder's view of Docker.
struct Harness {
    project: Project,
    folder: TempDir,
    environment: Variables,
}

impl Harness {
    /// Creates a harness whose `PATH` and Docker config have only this form of Compose, unless the
    /// system adds another.
    fn new(form: Form) -> Option<Self> {
        docker::base_image(SUITE)?;
        let (compose, place, name) = match form {
            Form::Plugin => (
                env::var_os("SCHEDHOST_TEST_COMPOSE").map(PathBuf::from),
                "cli-plugins",
                "Compose 5",
            ),
            Form::Standalone => (suite::program("docker-compose"), "bin", "docker-compose"),
        };
        let (Some(compose), Some(_)) = (compose, suite::program("ssh")) else {
            suite::skip(SUITE, &format!("{name} and ssh"));
            return None;
        };
        let folder = tempfile::Builder::new().prefix("a project ").tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        for name in ["bin", "cli-plugins", "code"] {
            fs::create_dir(path(name)).unwrap();
        }
        symlink(suite::program("docker").unwrap(), path("bin/docker")).unwrap();
        symlink(compose, path(place).join("docker-compose")).unwrap();
        sshd::keygen(&path("key"), &[]);
        let mut environment: Variables =
            env::vars().filter(|(name, _)| name == "DOCKER_HOST").collect();
        for (name, place) in [("PATH", "bin"), ("DOCKER_CONFIG", ""), ("HOME", "")] {
            environment.insert(name.into(), path(place).display().to_string());
        }
        let project = Project(format!("schedhost-test{:08x}", fastrand::u32(..)));
        Some(Self { project, folder, environment })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn adapter(&self) -> Adapter {
        let mut plugin = PluginRef::builtin("compose");
        plugin.settings.insert("image".into(), BASE_IMAGE.into());
        let folder = self.path("code");
        let rules = CloudRules::default();
        let spec = CloudSpec { plugin, allow: Vec::new(), credential: None, folder, rules };
        let public_key = sshd::public_key(&self.path("key"));
        let renter = RenterIdentity {
            project: self.project.0.clone(),
            scratch: self.path("scratch"),
            public_key,
        };
        Adapter::open(&PLUGINS, &spec, renter, Arc::new(self.environment.clone())).unwrap()
    }

    fn call(&self, call: CloudCall) -> Result<CloudReply, Fault> {
        block_on(self.adapter().call(call))
    }

    fn offers(&self, needs: Needs) -> Result<Vec<Offer>, Fault> {
        let query = Query { needs, ..Query::default() };
        let CloudReply::Offers(offers) = self.call(CloudCall::Offers(query.clone()))? else {
            panic!()
        };
        assert!(offers.iter().all(|offer| query.objection(offer).is_none() && offer.price == 0.0));
        Ok(offers)
    }

    fn order(&self, number: usize, offer: &Offer, image: Option<&str>) -> CloudCall {
        CloudCall::Create(Box::new(Purchase {
            offer: offer.clone(),
            label: format!("{}-{number}", self.project.0),
            price: 0.0,
            image: image.map(String::from),
            expiry: None,
            unattended: Duration::MAX,
        }))
    }

    /// Orders all of the offers at once, as the host does for a gang, and waits for them to boot.
    fn rent(&self, offers: &[Offer], image: Option<&str>) -> Vec<Instance> {
        let adapter = self.adapter();
        let orders = offers.iter().enumerate().map(|(n, offer)| self.order(n, offer, image));
        let replies = block_on(join_all(orders.map(|order| adapter.call(order))));
        replies.into_iter().map(|reply| self.booted(&instance(reply))).collect()
    }

    fn poll(&self, machine: &Instance) -> Instance {
        instance(self.call(CloudCall::Poll { handle: machine.handle.clone() }))
    }

    fn booted(&self, machine: &Instance) -> Instance {
        assert!(!matches!(machine.status, InstanceStatus::Failed(_)), "{machine:?}");
        let machine = wait::for_value("the container has started", || {
            Some(self.poll(machine)).filter(|now| now.status != InstanceStatus::Starting)
        });
        assert_eq!(machine.status, InstanceStatus::Running);
        machine
    }

    fn destroy(&self, machine: &Instance) {
        let reply = self.call(CloudCall::Destroy { handle: machine.handle.clone() });
        assert_eq!(reply, Ok(CloudReply::Done));
        assert_eq!(self.poll(machine).status, InstanceStatus::Gone);
    }

    /// Logs in with our key, and trusts only the host key that the adapter gave.
    fn ssh(&self, machine: &Instance, command: &str) -> String {
        let route = &machine.routes[0];
        let line = format!("[{}]:{} {}", route.host, route.port, machine.host_keys[0]);
        fs::write(self.path("known_hosts"), line).unwrap();
        let mut ssh = Command::new("ssh");
        ssh.args(["-Fnone", "-ikey", "-oBatchMode=yes", "-oIdentityAgent=none"])
            .args(["-oUserKnownHostsFile=known_hosts", "-oStrictHostKeyChecking=yes"])
            .args([format!("-p{}", route.port), format!("{}@{}", route.user, route.host)])
            .arg(command)
            .current_dir(self.path(""));
        let output = wait::for_value("sshd answers", || {
            let output = ssh.output().unwrap();
            let stderr = String::from_utf8_lossy(&output.stderr);
            let is_early = ["closed by", "reset by"].iter().any(|words| stderr.contains(words));
            assert!(is_early || output.status.success(), "{stderr}");
            (!is_early).then_some(output.stdout)
        });
        String::from_utf8(output).unwrap()
    }
}

#[track_caller]
fn instance(reply: Result<CloudReply, Fault>) -> Instance {
    let CloudReply::Instance(instance) = reply.unwrap() else { panic!() };
    *instance
}

fn read_ssh_banner(host: &str) -> String {
    format!("python3 -c 'import socket; print(socket.create_connection((\"{host}\", 22)).recv(7))'")
}

fn assert_only_ssh_is_published(machine: &Instance) {
    let expected = format!("22/tcp -> 127.0.0.1:{}", machine.routes[0].port);
    assert_eq!(docker(&["port", &machine.label]), expected);
}

fn containers_are_created_restarted_and_destroyed(harness: &Harness) {
    let needs = Needs { cpus: 64_000, memory_mib: 1 << 20, ..Needs::default() };
    assert_eq!(harness.offers(Needs { gpus: 1, ..needs.clone() }), Ok(Vec::new()));
    let [offer] = &harness.offers(needs).unwrap()[..] else {
        panic!("one offer, to rent many times")
    };
    let [first, second] = &harness.rent(&[offer.clone(), offer.clone()], None)[..] else {
        panic!()
    };
    assert_ne!(first.host_keys, second.host_keys);
    assert_only_ssh_is_published(first);
    assert!(harness.adapter().peers());
    assert_eq!(
        harness.ssh(first, &read_ssh_banner(second.address.as_ref().unwrap())),
        "b'SSH-2.0'\n"
    );

    assert_eq!(
        &instance(harness.call(harness.order(0, offer, None))),
        first,
        "an order heard twice"
    );

    harness.ssh(second, "echo kept >note");
    docker(&["kill", &second.label]);
    wait::until("it has stopped", || harness.poll(second).status == InstanceStatus::Stopped);
    harness.call(CloudCall::Start { handle: second.handle.clone(), expiry: None }).unwrap();
    let restarted = harness.booted(second);
    assert_eq!((&restarted.id, &restarted.host_keys), (&second.id, &second.host_keys));
    assert_eq!(harness.ssh(&restarted, "cat note"), "kept\n");

    harness.destroy(first);
    assert_eq!(harness.ssh(&restarted, "echo still here"), "still here\n");
    harness.destroy(second);
    harness.destroy(second);
    harness.project.assert_nothing_left();
}

fn the_projects_own_workers_are_the_offers(harness: &Harness) {
    let file = format!(
        r#"
services:
  database: {{ image: {BASE_IMAGE} }}
  worker-1: {{ build: ., user: nobody, volumes: ["cache:/cache"] }}
  worker-0:
    image: {BASE_IMAGE}
    depends_on: [database]
    ports: ["127.0.0.1::8000"]
    volumes: [".:/code:ro"]
    environment: {{ MOTTO: "it's\ntwo $$lines" }}
volumes: {{ cache: {{}} }}
"#
    );
    fs::write(harness.path("code/docker-compose.yml"), file).unwrap();
    let dockerfile = format!("FROM {BASE_IMAGE}\nENV PATH=/opt/tools:/usr/bin:/bin\n");
    fs::write(harness.path("code/Dockerfile"), &dockerfile).unwrap();

    let offers = harness.offers(Needs::default()).unwrap();
    let units: Vec<_> = offers.iter().map(|offer| offer.unit.as_deref()).collect();
    assert_eq!(units, [Some("worker-0"), Some("worker-1")]);
    let [zero, one] = &harness.rent(&offers, None)[..] else { panic!() };
    let built = docker(&["inspect", "--format={{.Config.Image}}", &one.label]);
    assert_eq!(harness.project.containers().len(), 2);
    assert_only_ssh_is_published(zero);
    assert_eq!(harness.ssh(zero, "echo \"$MOTTO\""), "it's\ntwo $lines\n");
    assert_eq!(harness.ssh(zero, "cat /code/Dockerfile"), dockerfile);
    assert_eq!(harness.ssh(one, "test -d /cache && echo $PATH"), "/opt/tools:/usr/bin:/bin\n");
    assert_eq!(harness.ssh(one, &read_ssh_banner("worker-0")), "b'SSH-2.0'\n");

    harness.destroy(zero);
    harness.destroy(one);
    docker(&["rmi", &built]);
    harness.project.assert_nothing_left();

    fs::write(harness.path("code/docker-compose.yml"), "services: [").unwrap();
    let fault = harness.offers(Needs::default());
    assert!(
        matches!(&fault, Err(Fault::Invalid(why)) if why.contains("project_file")),
        "{fault:?}"
    );
}

fn a_container_that_cannot_run_says_why_and_leaves_nothing(harness: &Harness) {
    let file = format!(
        "services: {{ worker-0: {{ image: {BASE_IMAGE}, read_only: true }}, \
         worker-1: {{ image: {BASE_IMAGE}, runtime: absent }} }}"
    );
    fs::write(harness.path("code/compose.yaml"), file).unwrap();
    let offers = harness.offers(Needs::default()).unwrap();
    let machine = instance(harness.call(harness.order(0, &offers[0], None)));
    let fault = wait::for_value("it has failed", || match harness.poll(&machine).status {
        InstanceStatus::Failed(fault) => Some(fault),
        _ => None,
    });
    assert!(fault.to_string().contains("Read-only file system"), "{fault}");
    harness.destroy(&machine);

    let fault = harness.call(harness.order(1, &offers[1], None));
    assert!(matches!(&fault, Err(Fault::Invalid(why)) if why.contains("absent")), "{fault:?}");
    harness.project.assert_nothing_left();
}

macro_rules! with_each_form {
    ($($test:ident),*) => {$(
        mod $test {
            use super::{Form, Harness};

            #[test]
            fn plugin() {
                Harness::new(Form::Plugin).inspect(super::$test);
            }

            #[test]
            fn standalone() {
                Harness::new(Form::Standalone).inspect(super::$test);
            }
        }
    )*};
}

with_each_form!(
    containers_are_created_restarted_and_destroyed,
    the_projects_own_workers_are_the_offers,
    a_container_that_cannot_run_says_why_and_leaves_nothing
);

#[test]
fn another_state_folder_finds_and_releases_the_containers() {
    let Some((lost, finder)) = Harness::new(Form::Standalone).zip(Harness::new(Form::Standalone))
    else {
        return;
    };
    let machine = lost.rent(&lost.offers(Needs::default()).unwrap(), None).remove(0);
    fs::remove_dir(finder.path("code")).unwrap();
    let Ok(CloudReply::Listing(listing)) = finder.call(CloudCall::List) else { panic!() };
    let found = listing.instances.iter().find(|found| found.label == machine.label).unwrap();
    assert_eq!(found, &machine);
    finder.destroy(found);
    lost.project.assert_nothing_left();
}

#[test]
fn a_container_that_was_removed_by_hand_is_gone_and_so_is_its_network() {
    let Some(harness) = Harness::new(Form::Standalone) else { return };
    let machine = harness.rent(&harness.offers(Needs::default()).unwrap(), None).remove(0);
    docker(&["rm", "--force", &machine.label]);
    assert_eq!(harness.poll(&machine).status, InstanceStatus::Gone);
    harness.project.assert_nothing_left();
}

#[test]
fn an_image_without_sshd_gets_it_once() {
    let Some(harness) = Harness::new(Form::Plugin) else { return };
    let bare = &harness.project.0;
    let purge = format!("RUN dpkg --purge openssh-server && touch /{bare}");
    fs::write(harness.path("code/Dockerfile"), format!("FROM {BASE_IMAGE}\n{purge}")).unwrap();
    docker(&["build", "--tag", bare, harness.path("code").to_str().unwrap()]);

    let offer = harness.offers(Needs::default()).unwrap().remove(0);
    let machines = harness.rent(&[offer.clone(), offer], Some(bare));
    let image_of = |machine: &Instance| docker(&["inspect", "--format={{.Image}}", &machine.label]);
    let derived = image_of(&machines[0]);
    assert_eq!(image_of(&machines[1]), derived);
    assert_eq!(
        harness.ssh(&machines[0], "ls -d /schedhost-* /etc/ssh/*_key; :"),
        format!("/{bare}\n")
    );
    machines.iter().for_each(|machine| harness.destroy(machine));
    docker(&["rmi", &derived, bare]);
}

#[test]
fn an_unavailable_image_is_invalid() {
    let Some(harness) = Harness::new(Form::Standalone) else { return };
    let registry = Server::start(|_| reply(404, &[], ""));
    let absent = registry.origin().replace("http://", "") + "/absent";
    let offer = harness.offers(Needs::default()).unwrap().remove(0);
    for (image, words) in
        [(&*absent, "cannot pull the image"), ("--help", "not a valid image name")]
    {
        let fault = harness.call(harness.order(0, &offer, Some(image)));
        assert!(matches!(&fault, Err(Fault::Invalid(why)) if why.contains(words)), "{fault:?}");
    }
    harness.project.assert_nothing_left();
}

#[test]
fn a_missing_docker_is_denied_with_the_remedy_and_is_never_an_empty_list() {
    let Some(mut harness) = Harness::new(Form::Standalone) else { return };
    let socket = format!("unix://{}", harness.path("stopped.sock").display());
    harness.environment.insert("DOCKER_HOST".into(), socket);
    for remedy in ["start it", "install Docker"] {
        for call in [CloudCall::List, CloudCall::Offers(Query::default())] {
            let fault = harness.call(call);
            assert!(matches!(&fault, Err(Fault::Denied(why)) if why.contains(remedy)), "{fault:?}");
        }
        fs::remove_file(harness.path("bin/docker")).ok();
    }
}
