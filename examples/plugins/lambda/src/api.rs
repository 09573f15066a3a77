//! The parts of Lambda's API that this adapter uses.

use schedhost_sdk::cloud::{
    Fault,
    http::{Request, Response},
};
use serde::{Deserialize, de::DeserializeOwned};

#[derive(Deserialize)]
pub struct Success<T> {
    pub data: T,
    pub page_token: Option<String>,
}

#[derive(Deserialize)]
struct Failure {
    error: Error,
}

#[derive(Deserialize)]
struct Error {
    code: String,
    message: String,
    suggestion: Option<String>,
}

#[derive(Deserialize)]
pub struct Stock {
    pub instance_type: InstanceType,
    pub regions_with_capacity_available: Vec<Region>,
}

#[derive(Deserialize)]
pub struct InstanceType {
    pub name: String,
    /// The GPU's model and memory, such as "H100 (80 GB SXM5)".
    pub gpu_description: String,
    pub price_cents_per_hour: u32,
    pub specs: Specs,
    architecture: Option<String>,
}

#[derive(Deserialize)]
pub struct Specs {
    pub vcpus: u32,
    pub memory_gib: u32,
    pub storage_gib: u32,
    pub gpus: u32,
}

#[derive(Deserialize)]
pub struct Region {
    pub name: String,
}

#[derive(Deserialize)]
pub struct Vm {
    pub id: String,
    pub name: Option<String>,
    pub status: String,
    pub ip: Option<String>,
    pub instance_type: InstanceType,
}

#[derive(Deserialize)]
pub struct Key {
    pub name: String,
    pub public_key: String,
}

#[derive(Deserialize)]
pub struct Launched {
    pub instance_ids: [String; 1],
}

impl InstanceType {
    pub fn price(&self) -> f64 {
        f64::from(self.price_cents_per_hour) / 100.0
    }

    /// Older versions of the API give no `architecture`.
    pub fn is_arm(&self) -> bool {
        match &self.architecture {
            Some(name) => name.starts_with("arm") || name == "aarch64",
            None => self.name.contains("gh200"),
        }
    }

    /// Returns the memory of one GPU, which the API states only in a description.
    pub fn vram_gb(&self) -> Option<u32> {
        self.gpu_description.split_once('(')?.1.split_once("GB")?.0.trim().parse().ok()
    }
}

pub fn fetch<T: DeserializeOwned>(request: &Request) -> Result<Success<T>, Fault> {
    read(&request.send()?)
}

/// Sends a request. Returns `None` if Lambda says that the object does not exist.
pub fn find<T: DeserializeOwned>(request: &Request) -> Result<Option<T>, Fault> {
    let response = request.send()?;
    match response.json() {
        Ok(Failure { error }) if error.code == "global/object-does-not-exist" => Ok(None),
        _ => Ok(Some(read(&response)?.data)),
    }
}

fn read<T: DeserializeOwned>(response: &Response) -> Result<Success<T>, Fault> {
    if response.is_success() {
        return response.json();
    }
    // The host does not follow a redirect of a POST, so the request has had no effect.
    if let (301 | 302, Some(place)) = (response.status, response.header("location")) {
        let remedy = "set `endpoint` in the cloud's table to that host";
        return Err(Fault::Denied(format!("Lambda's API has moved to {place}; {remedy}")));
    }
    let Ok(Failure { error }) = response.json() else {
        let message = format!("Lambda says: {} (HTTP {})", response.excerpt(), response.status);
        return Err(response.fault(message));
    };
    let said = [Some(error.message), error.suggestion].into_iter().flatten();
    let message = format!("Lambda says: {}", Vec::from_iter(said).join(" "));
    Err(match error.code.as_str() {
        "instance-operations/launch/insufficient-capacity" => Fault::Unavailable(message),
        "global/quota-exceeded" | "global/invalid-address" => Fault::Denied(message),
        // Whatever their status, these errors leave open whether an instance was launched.
        code if code == "global/internal-error" || code.starts_with("provider/") => {
            Fault::Unknown(message)
        }
        _ => response.fault(message),
    })
}
