//! The catalog of machine types and their prices, which Google's API does not report.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::name::Name;

/// The built-in prices are those listed for these regions in late 2026.
const LISTED_REGIONS: [&str; 3] = ["us-central1", "us-east1", "us-west1"];
/// Most other regions cost less than this many times as much.
const OTHER_REGION_FACTOR: f64 = 1.3;
/// Spot prices vary. In late 2026 they were at most about this share of the on-demand prices.
const SPOT_SHARE: f64 = 0.6;

/// A model, its memory in GB, and its accelerator type if it is not part of the machine type.
type Gpu = (&'static str, f64, Option<&'static str>);
const NONE: Gpu = ("", 0.0, None);
const T4: Gpu = ("NVIDIA Tesla T4", 16.0, Some("nvidia-tesla-t4"));
const L4: Gpu = ("NVIDIA L4", 24.0, None);
const A100: Gpu = ("NVIDIA A100 SXM4 40GB", 40.0, None);
const A100_80: Gpu = ("NVIDIA A100 SXM4 80GB", 80.0, None);
const H100: Gpu = ("NVIDIA H100 SXM 80GB", 80.0, None);
const PRO_6000: Gpu = ("NVIDIA RTX PRO 6000", 96.0, None);

/// Each row has a name, CPUs, memory in GB, the GPU count, the GPU, and dollars an hour on demand.
const BUILT_IN: [(&str, u32, f64, u32, Gpu, f64); 33] = [
    ("e2-standard-2", 2, 8.0, 0, NONE, 0.068),
    ("e2-standard-4", 4, 16.0, 0, NONE, 0.135),
    ("e2-standard-8", 8, 32.0, 0, NONE, 0.269),
    ("e2-standard-16", 16, 64.0, 0, NONE, 0.537),
    ("e2-standard-32", 32, 128.0, 0, NONE, 1.073),
    ("n1-standard-4+t4", 4, 15.0, 1, T4, 0.54),
    ("n1-standard-8+t4", 8, 30.0, 1, T4, 0.73),
    ("n1-standard-8+2t4", 8, 30.0, 2, T4, 1.08),
    ("n1-standard-16+4t4", 16, 60.0, 4, T4, 2.16),
    ("g2-standard-4", 4, 16.0, 1, L4, 0.707),
    ("g2-standard-8", 8, 32.0, 1, L4, 0.854),
    ("g2-standard-12", 12, 48.0, 1, L4, 1.001),
    ("g2-standard-16", 16, 64.0, 1, L4, 1.148),
    ("g2-standard-32", 32, 128.0, 1, L4, 1.735),
    ("g2-standard-24", 24, 96.0, 2, L4, 2.001),
    ("g2-standard-48", 48, 192.0, 4, L4, 4.002),
    ("g2-standard-96", 96, 384.0, 8, L4, 8.004),
    ("a2-highgpu-1g", 12, 85.0, 1, A100, 3.674),
    ("a2-highgpu-2g", 24, 170.0, 2, A100, 7.347),
    ("a2-highgpu-4g", 48, 340.0, 4, A100, 14.694),
    ("a2-highgpu-8g", 96, 680.0, 8, A100, 29.388),
    ("a2-ultragpu-1g", 12, 170.0, 1, A100_80, 5.069),
    ("a2-ultragpu-2g", 24, 340.0, 2, A100_80, 10.138),
    ("a2-ultragpu-4g", 48, 680.0, 4, A100_80, 20.276),
    ("a2-ultragpu-8g", 96, 1360.0, 8, A100_80, 40.551),
    ("a3-highgpu-1g", 26, 234.0, 1, H100, 11.062),
    ("a3-highgpu-2g", 52, 468.0, 2, H100, 22.123),
    ("a3-highgpu-4g", 104, 936.0, 4, H100, 44.245),
    ("a3-highgpu-8g", 208, 1872.0, 8, H100, 88.491),
    ("g4-standard-48", 48, 180.0, 1, PRO_6000, 4.5),
    ("g4-standard-96", 96, 360.0, 2, PRO_6000, 9.0),
    ("g4-standard-192", 192, 720.0, 4, PRO_6000, 18.0),
    ("g4-standard-384", 384, 1440.0, 8, PRO_6000, 36.0),
];
const SPOT_ONLY: [&str; 3] = ["a3-highgpu-1g", "a3-highgpu-2g", "a3-highgpu-4g"];

/// The built-in shapes, overridden by the user's `prices`. A shape's name is its machine type,
/// optionally followed by `+` and a suffix that tells it from other shapes of that type.
#[derive(Deserialize)]
#[serde(try_from = "BTreeMap<String, Entry>")]
pub struct Catalog(pub BTreeMap<String, Shape>);

#[derive(Default)]
pub struct Shape {
    pub machine_type: String,
    pub cpus: u32,
    /// The memory in GB, which is also the unit of `vram`.
    pub memory: f64,
    pub gpus: u32,
    pub gpu: String,
    pub vram: f64,
    pub accelerator: Option<String>,
    on_demand: Option<Price>,
    spot: Option<Price>,
}

#[derive(Clone, Copy)]
enum Price {
    Listed(f64),
    Given(f64),
}

/// One of the user's `prices`. A built-in shape keeps its values for the fields that are left out.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    on_demand: Option<f64>,
    spot: Option<f64>,
    cpus: Option<u32>,
    memory: Option<f64>,
    gpus: Option<u32>,
    gpu: Option<String>,
    vram: Option<f64>,
    accelerator: Option<Name>,
}

impl Default for Catalog {
    fn default() -> Self {
        let shapes = BUILT_IN.map(|(name, cpus, memory, gpus, (gpu, vram, accelerator), price)| {
            let shape = Shape {
                machine_type: machine_type(name).into(),
                cpus,
                memory,
                gpus,
                gpu: gpu.into(),
                vram,
                accelerator: accelerator.map(Into::into),
                on_demand: (!SPOT_ONLY.contains(&name)).then_some(Price::Listed(price)),
                spot: Some(Price::Listed(price * SPOT_SHARE)),
            };
            (name.into(), shape)
        });
        Self(shapes.into())
    }
}

impl TryFrom<BTreeMap<String, Entry>> for Catalog {
    type Error = String;

    fn try_from(entries: BTreeMap<String, Entry>) -> Result<Self, String> {
        let mut catalog = Self::default();
        for (name, entry) in entries {
            let shape = catalog.0.entry(name.clone()).or_default();
            shape.machine_type = Name::try_from(machine_type(&name).to_owned())?.0;
            shape.apply_override(entry).map_err(|problem| format!("`{name}` {problem}"))?;
        }
        Ok(catalog)
    }
}

impl Shape {
    /// Returns the hourly price without the disk, or `None` if the shape is not rented that way.
    pub fn price(&self, region: &str, spot: bool) -> Option<f64> {
        let price = if spot { self.spot? } else { self.on_demand? };
        Some(match price {
            Price::Listed(price) => price * regional_factor(region),
            Price::Given(price) => price,
        })
    }

    fn apply_override(&mut self, entry: Entry) -> Result<(), &'static str> {
        if [entry.on_demand, entry.spot].iter().flatten().any(|price| *price <= 0.0) {
            return Err("needs prices above 0");
        }
        self.on_demand = entry.on_demand.map(Price::Given).or(self.on_demand);
        self.spot = entry.spot.map(Price::Given).or(self.spot);
        self.cpus = entry.cpus.unwrap_or(self.cpus);
        self.memory = entry.memory.unwrap_or(self.memory);
        self.gpus = entry.gpus.unwrap_or(self.gpus);
        self.vram = entry.vram.unwrap_or(self.vram);
        self.accelerator = entry.accelerator.map(|name| name.0).or(self.accelerator.take());
        if let Some(gpu) = entry.gpu {
            self.gpu = gpu;
        }

        let names_gpu = !self.gpu.is_empty() || self.accelerator.is_some();
        if self.cpus == 0 || self.memory <= 0.0 || self.on_demand.or(self.spot).is_none() {
            Err("is not built in, so it needs `cpus`, `memory`, and `on_demand` or `spot`")
        } else if (names_gpu || self.gpus > 0)
            && (self.gpus == 0 || self.gpu.is_empty() || self.vram <= 0.0)
        {
            Err("needs all of `gpus`, `gpu` and `vram`, or none")
        } else {
            Ok(())
        }
    }
}

pub fn regional_factor(region: &str) -> f64 {
    if LISTED_REGIONS.contains(&region) { 1.0 } else { OTHER_REGION_FACTOR }
}

fn machine_type(name: &str) -> &str {
    name.split_once('+').map_or(name, |(machine_type, _)| machine_type)
}
