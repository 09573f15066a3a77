//! Creates a VM for an order.

use schedhost_sdk::cloud::{Fault, Instance, Order, Status};
use serde_json::{Value, json};

use crate::{
    api,
    catalog::Shape,
    instance::{Handle, LABEL_KEY},
    name::region,
    operation::Operation,
    scheduling::{DELETION_WAIT_SECONDS, Scheduling, termination_time},
    settings::Gce,
    vm_client::VmClient,
};

const CPU_IMAGE: &str = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64";
const GPU_IMAGE: &str = "projects/ubuntu-os-accelerator-images/global/images/family/\
                         ubuntu-accelerator-2404-amd64-with-nvidia-580";

/// Those images have Python without its `venv`, and may lack the compiler and `Python.h` that
/// `torch.compile` needs. cloud-init runs `bootcmd` before it lets anybody log in, so no job can
/// get ahead of it.
const ADD_PACKAGES: &str = "#cloud-config
bootcmd:
  - >-
    dpkg -s python3-venv python3-dev g++ >/dev/null 2>&1 || timeout 300 sh -c 'apt-get update -q &&
    DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
    apt-get install -qy --no-install-recommends python3-venv python3-dev g++'
";

/// The VM that an order asks for.
pub struct NewVm<'a> {
    pub settings: &'a Gce,
    pub order: &'a Order,
}

impl NewVm<'_> {
    pub fn insert(&self) -> Result<Instance, Fault> {
        let Self { settings, order } = self;
        let mut handle = Handle::new(&settings.project()?, &order.offer.zone, &order.label);
        let path = format!("{}/instances", handle.zone_path());
        let request = settings
            .api()
            .request("POST", &path)
            .query("requestId", &order.request_id)
            .json(&self.description(&handle)?);
        let reply = api::send(request)?;
        if reply.is_conflict() {
            return self.adopt(&handle);
        }
        // The VM may never appear, because a lack of stock shows only later, in the operation.
        handle.insert = Some(reply.read::<Operation>()?.name);
        Ok(handle.instance(Status::Starting))
    }

    /// Handles a name that is already taken, most likely by an earlier delivery of this request.
    fn adopt(&self, handle: &Handle) -> Result<Instance, Fault> {
        let name = &handle.name;
        match VmClient::new(self.settings.api(), handle).get() {
            Ok(Some(vm)) if vm.is_ours() => Ok(handle.instance(Status::Starting)),
            Ok(Some(_)) => Err(Fault::Unavailable(format!("somebody else's VM is named {name}"))),
            _ => {
                Err(Fault::Unknown(format!("Google says that {name} exists, but does not show it")))
            }
        }
    }

    /// Builds the VM's description. The VM has no service account, so that jobs get no token.
    fn description(&self, handle: &Handle) -> Result<Value, Fault> {
        let Self { settings, order } = self;
        let zone = &order.offer.zone;
        let shape = settings.shape(&order.offer)?;
        let image = self.image(shape)?;
        let labels = json!({ LABEL_KEY: order.label });
        let termination_time = termination_time(order.now, order.expiry, settings.shortest_run);
        let mut description = json!({
            "name": order.label,
            "labels": labels,
            "machineType": format!("zones/{zone}/machineTypes/{}", shape.machine_type),
            "scheduling": Scheduling::new(order.offer.spot, shape.gpus > 0, termination_time),
            "disks": [{
                "boot": true,
                "autoDelete": true,
                "initializeParams": {
                    "sourceImage": image,
                    "diskSizeGb": order.offer.disk_gb.to_string(),
                    "diskType": format!("zones/{zone}/diskTypes/{}", settings.disk_type(shape)),
                    "labels": labels,
                },
            }],
            "networkInterfaces": [self.interface(zone)],
            "tags": { "items": Vec::from_iter(settings.tags.iter().map(|tag| &tag.0)) },
            "metadata": { "items": self.metadata(image) },
        });
        if let Some(accelerator) = &shape.accelerator {
            description["guestAccelerators"] = json!([{
                "acceleratorType": format!("{}/acceleratorTypes/{accelerator}", handle.zone_path()),
                "acceleratorCount": shape.gpus,
            }]);
        }
        Ok(description)
    }

    fn image(&self, shape: &Shape) -> Result<&str, Fault> {
        match self.order.image.as_ref().or(self.settings.image.as_ref()) {
            None => Ok(if shape.gpus > 0 { GPU_IMAGE } else { CPU_IMAGE }),
            Some(image) if image.contains("global/images/") => Ok(image),
            Some(image) => Err(Fault::Invalid(format!(
                "`{image}` is not a disk image: Compute Engine boots those, like {CPU_IMAGE}, \
                 and not containers"
            ))),
        }
    }

    /// Builds the network interface. A bare network name refers to this project, and a path, as for
    /// a shared network, is used as it is.
    fn interface(&self, zone: &str) -> Value {
        let path = |folder: &str, name: &str| {
            if name.contains('/') { json!(name) } else { json!(format!("{folder}/{name}")) }
        };
        let mut interface = json!({});
        if let Some(name) = &self.settings.subnetwork {
            interface["subnetwork"] = path(&format!("regions/{}/subnetworks", region(zone)), name);
        }
        // A subnetwork implies its network.
        let default_network = self.settings.subnetwork.is_none().then_some("default");
        if let Some(name) = self.settings.network.as_deref().or(default_network) {
            interface["network"] = path("global/networks", name);
        }
        if self.settings.external_ip {
            interface["accessConfigs"] =
                json!([{ "type": "ONE_TO_ONE_NAT", "name": "External NAT" }]);
        }
        interface
    }

    fn metadata(&self, image: &str) -> Vec<Value> {
        let user = &self.settings.user.0;
        // The VM has no token with which to delete itself, so its run limit does that. Google
        // clears the limit of a VM that is off, so it powers off only if the deletion never comes.
        let functions = format!(
            "stop_machine() {{ poweroff; }}\n\
             destroy_machine() {{ sleep {DELETION_WAIT_SECONDS}; poweroff; }}\n\
             login_home() {{ getent passwd {user} | cut -d: -f6; }}"
        );
        let items = [
            ("ssh-keys", &*format!("{user}:{}", self.order.public_key.trim())),
            // OS Login, which a project may turn on, would ignore that key.
            ("enable-oslogin", "FALSE"),
            ("block-project-ssh-keys", "TRUE"),
            ("enable-guest-attributes", "TRUE"),
            ("startup-script", &format!("#!/bin/sh\n{}", self.order.watchdog_script(&functions))),
        ];
        let is_default = [CPU_IMAGE, GPU_IMAGE].contains(&image);
        let items = items.into_iter().chain(is_default.then_some(("user-data", ADD_PACKAGES)));
        items.map(|(key, value)| json!({ "key": key, "value": value })).collect()
    }
}
