//! The Compose adapter, against a real Docker and each form of Compose.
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

/// Shared, so that the adapter is compiled once. Nothing is put in its vault.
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
struct Site {
    project: Project,
    folder: TempDir,
    environment: Variables,
}

impl Site {
    /// Its `PATH` and Docker's config have only this form of Compose, unless the system adds one.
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
        let (folder, rules) = (self.path("code"), CloudRules::default());
        let spec = CloudSpec { plugin, allow: Vec::new(), credential: None, folder, rules };
        let public_key = sshd::public_key(&self.path("key"));
        let tenant = RenterIdentity {
            project: self.project.0.clone(),
            scratch: self.path("scratch"),
            public_key,
        };
        Adapter::open(&PLUGINS, &spec, tenant, Arc::new(self.environment.clone())).unwrap()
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

    /// Orders all at once, as a gang is.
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
            let complaint = String::from_utf8_lossy(&output.stderr);
            let is_early = ["closed by", "reset by"].iter().any(|words| complaint.contains(words));
            assert!(is_early || output.status.success(), "{complaint}");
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

fn greet(host: &str) -> String {
    format!("python3 -c 'import socket; print(socket.create_connection((\"{host}\", 22)).recv(7))'")
}

fn assert_only_ssh_is_published(machine: &Instance) {
    let expected = format!("22/tcp -> 127.0.0.1:{}", machine.routes[0].port);
    assert_eq!(docker(&["port", &machine.label]), expected);
}

fn containers_live_and_die(site: &Site) {
    let needs = Needs { cpus: 64_000, memory_mib: 1 << 20, ..Needs::default() };
    assert_eq!(site.offers(Needs { gpus: 1, ..needs.clone() }), Ok(Vec::new()));
    let [offer] = &site.offers(needs).unwrap()[..] else { panic!("one offer, to rent many times") };
    let [first, second] = &site.rent(&[offer.clone(), offer.clone()], None)[..] else { panic!() };
    assert_ne!(first.host_keys, second.host_keys);
    assert_only_ssh_is_published(first);
    assert!(site.adapter().peers());
    assert_eq!(site.ssh(first, &greet(second.address.as_ref().unwrap())), "b'SSH-2.0'\n");

    assert_eq!(&instance(site.call(site.order(0, offer, None))), first, "an order heard twice");

    site.ssh(second, "echo kept >note");
    docker(&["kill", &second.label]);
    wait::until("it has stopped", || site.poll(second).status == InstanceStatus::Stopped);
    site.call(CloudCall::Start { handle: second.handle.clone(), expiry: None }).unwrap();
    let restarted = site.booted(second);
    assert_eq!((&restarted.id, &restarted.host_keys), (&second.id, &second.host_keys));
    assert_eq!(site.ssh(&restarted, "cat note"), "kept\n");

    site.destroy(first);
    assert_eq!(site.ssh(&restarted, "echo still here"), "still here\n");
    site.destroy(second);
    site.destroy(second);
    site.project.assert_nothing_left();
}

fn the_projects_own_workers_are_the_offers(site: &Site) {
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
    fs::write(site.path("code/docker-compose.yml"), file).unwrap();
    let dockerfile = format!("FROM {BASE_IMAGE}\nENV PATH=/opt/tools:/usr/bin:/bin\n");
    fs::write(site.path("code/Dockerfile"), &dockerfile).unwrap();

    let offers = site.offers(Needs::default()).unwrap();
    let units: Vec<_> = offers.iter().map(|offer| offer.unit.as_deref()).collect();
    assert_eq!(units, [Some("worker-0"), Some("worker-1")]);
    let [zero, one] = &site.rent(&offers, None)[..] else { panic!() };
    let built = docker(&["inspect", "--format={{.Config.Image}}", &one.label]);
    assert_eq!(site.project.containers().len(), 2);
    assert_only_ssh_is_published(zero);
    assert_eq!(site.ssh(zero, "echo \"$MOTTO\""), "it's\ntwo $lines\n");
    assert_eq!(site.ssh(zero, "cat /code/Dockerfile"), dockerfile);
    assert_eq!(site.ssh(one, "test -d /cache && echo $PATH"), "/opt/tools:/usr/bin:/bin\n");
    assert_eq!(site.ssh(one, &greet("worker-0")), "b'SSH-2.0'\n");

    site.destroy(zero);
    site.destroy(one);
    docker(&["rmi", &built]);
    site.project.assert_nothing_left();

    fs::write(site.path("code/docker-compose.yml"), "services: [").unwrap();
    let fault = site.offers(Needs::default());
    assert!(
        matches!(&fault, Err(Fault::Invalid(why)) if why.contains("project_file")),
        "{fault:?}"
    );
}

fn a_container_that_cannot_run_says_why_and_leaves_nothing(site: &Site) {
    let file = format!(
        "services: {{ worker-0: {{ image: {BASE_IMAGE}, read_only: true }}, \
         worker-1: {{ image: {BASE_IMAGE}, runtime: absent }} }}"
    );
    fs::write(site.path("code/compose.yaml"), file).unwrap();
    let offers = site.offers(Needs::default()).unwrap();
    let machine = instance(site.call(site.order(0, &offers[0], None)));
    let fault = wait::for_value("it has failed", || match site.poll(&machine).status {
        InstanceStatus::Failed(fault) => Some(fault),
        _ => None,
    });
    assert!(fault.to_string().contains("Read-only file system"), "{fault}");
    site.destroy(&machine);

    let fault = site.call(site.order(1, &offers[1], None));
    assert!(matches!(&fault, Err(Fault::Invalid(why)) if why.contains("absent")), "{fault:?}");
    site.project.assert_nothing_left();
}

macro_rules! with_each_form {
    ($($test:ident),*) => {$(
        mod $test {
            use super::{Form, Site};

            #[test]
            fn plugin() {
                Site::new(Form::Plugin).inspect(super::$test);
            }

            #[test]
            fn standalone() {
                Site::new(Form::Standalone).inspect(super::$test);
            }
        }
    )*};
}

with_each_form!(
    containers_live_and_die,
    the_projects_own_workers_are_the_offers,
    a_container_that_cannot_run_says_why_and_leaves_nothing
);

#[test]
fn another_state_folder_finds_and_releases_the_containers() {
    let Some((lost, finder)) = Site::new(Form::Standalone).zip(Site::new(Form::Standalone)) else {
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
    let Some(site) = Site::new(Form::Standalone) else { return };
    let machine = site.rent(&site.offers(Needs::default()).unwrap(), None).remove(0);
    docker(&["rm", "--force", &machine.label]);
    assert_eq!(site.poll(&machine).status, InstanceStatus::Gone);
    site.project.assert_nothing_left();
}

#[test]
fn an_image_without_sshd_gets_it_once() {
    let Some(site) = Site::new(Form::Plugin) else { return };
    let bare = &site.project.0;
    let purge = format!("RUN dpkg --purge openssh-server && touch /{bare}");
    fs::write(site.path("code/Dockerfile"), format!("FROM {BASE_IMAGE}\n{purge}")).unwrap();
    docker(&["build", "--tag", bare, site.path("code").to_str().unwrap()]);

    let offer = site.offers(Needs::default()).unwrap().remove(0);
    let machines = site.rent(&[offer.clone(), offer], Some(bare));
    let image_of = |machine: &Instance| docker(&["inspect", "--format={{.Image}}", &machine.label]);
    let derived = image_of(&machines[0]);
    assert_eq!(image_of(&machines[1]), derived);
    assert_eq!(
        site.ssh(&machines[0], "ls -d /schedhost-* /etc/ssh/*_key; :"),
        format!("/{bare}\n")
    );
    machines.iter().for_each(|machine| site.destroy(machine));
    docker(&["rmi", &derived, bare]);
}

#[test]
fn an_image_that_cannot_be_had_is_invalid() {
    let Some(site) = Site::new(Form::Standalone) else { return };
    let registry = Server::start(|_| reply(404, &[], ""));
    let absent = registry.origin().replace("http://", "") + "/absent";
    let offer = site.offers(Needs::default()).unwrap().remove(0);
    for (image, words) in [(&*absent, "cannot pull the image"), ("--help", "no name of an image")] {
        let fault = site.call(site.order(0, &offer, Some(image)));
        assert!(matches!(&fault, Err(Fault::Invalid(why)) if why.contains(words)), "{fault:?}");
    }
    site.project.assert_nothing_left();
}

#[test]
fn what_is_missing_is_denied_with_the_remedy_and_is_never_an_empty_list() {
    let Some(mut site) = Site::new(Form::Standalone) else { return };
    let socket = format!("unix://{}", site.path("stopped.sock").display());
    site.environment.insert("DOCKER_HOST".into(), socket);
    for remedy in ["start it", "install Docker"] {
        for call in [CloudCall::List, CloudCall::Offers(Query::default())] {
            let fault = site.call(call);
            assert!(matches!(&fault, Err(Fault::Denied(why)) if why.contains(remedy)), "{fault:?}");
        }
        _ = fs::remove_file(site.path("bin/docker"));
    }
}
