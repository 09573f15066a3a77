//! Reads a rented machine's GPUs, driver and disk, to be compared with its offer.

use itertools::Itertools;
use schedhost_core::Hardware;

use super::{LIST_GPUS, MAX_DEVICES, parse_gpu};
use crate::{error::sanitize, link::Link, quote::sh, session::Lane};

/// This script follows [`LIST_GPUS`], which sets `$limit`. Only the header of nvidia-smi's summary
/// has the CUDA version.
const DESCRIBE_DRIVER: &str = "command -v nvidia-smi >/dev/null || echo no_driver
$limit nvidia-smi 2>/dev/null | sed -n '/CUDA.*Version/s/^/header /p'";

/// Waits for a connection, and reads the hardware anew instead of using the probe's facts.
pub(crate) async fn read(link: &Link) -> Hardware {
    let gpus = link.run(Lane::Quick, &[LIST_GPUS, DESCRIBE_DRIVER].concat()).await;
    let hardware = match gpus {
        Ok(output) => parse_gpus(&output),
        Err(error) => Hardware { driver_fault: Some(error.to_string()), ..Hardware::default() },
    };
    let disk = link.run(Lane::Quick, &sh!("df -Pk {}", link.facts().await.workdir)).await;
    Hardware { disk_bytes: disk.ok().as_deref().and_then(parse_disk), ..hardware }
}

fn parse_gpus(output: &str) -> Hardware {
    let all = |prefix| output.lines().filter_map(move |line| line.strip_prefix(prefix));
    let gpus = all("gpu ").filter_map(|line| parse_gpu(line, 0)).map(|(_, gpu)| gpu);
    let version = all("header ").find_map(cuda_version);
    let driver_fault = if all("no_driver").next().is_some() {
        Some("nvidia-smi is not installed".into())
    } else if let Some(fault) = all("gpu_fault ").next() {
        Some(format!("nvidia-smi failed: {}", sanitize(fault.as_bytes())))
    } else if version == Some("N/A") {
        // A container shows this if it was given the driver's tools without its CUDA library.
        Some("nvidia-smi finds no CUDA library".into())
    } else {
        None
    };
    Hardware {
        gpus: gpus.unique_by(|gpu| gpu.index).take(MAX_DEVICES).collect(),
        driver_fault,
        cuda: version.and_then(|text| text.parse().ok()).filter(|it| (1.0..1000.0).contains(it)),
        disk_bytes: None,
    }
}

/// Drivers from 610 on write `CUDA UMD Version: 13.3`, and older ones `CUDA Version: 12.8`.
fn cuda_version(header: &str) -> Option<&str> {
    let (_, rest) = header.split_once("CUDA")?;
    rest.split_once("Version:")?.1.split_whitespace().next()
}

/// Reads the size, the first number in the last line of `df -Pk`. Some file systems report 0.
fn parse_disk(output: &str) -> Option<u64> {
    let mut fields = output.lines().next_back()?.split_whitespace().skip(1);
    let kib = fields.find_map(|field| field.parse::<u64>().ok())?;
    kib.checked_mul(1024).filter(|&bytes| bytes > 0)
}

#[cfg(test)]
mod tests {
    use schedhost_test_support::fuzz::{self, assert_sanitized};

    use super::*;

    const GPU: &str = "gpu 0, GPU-aa11, 15360, Tesla T4\n";

    #[test]
    fn the_cuda_version_is_read_from_old_and_new_headers() {
        let read = |header: &str| parse_gpus(&format!("{GPU}header | NVIDIA-SMI {header} |\n"));
        assert_eq!(read("570.1  Driver Version: 570.1  CUDA Version: 12.8").cuda, Some(12.8));
        assert_eq!(read("610.4  KMD Version: 610.4  CUDA UMD Version: 13.3").cuda, Some(13.3));
        assert!(read("570.1  Driver Version: 570.1  CUDA Version: N/A").driver_fault.is_some());
        let unknown = read("700.1  CUDA Version: next");
        assert_eq!((unknown.cuda, unknown.driver_fault, unknown.gpus.len()), (None, None, 1));
    }

    #[test]
    fn a_disk_of_unknown_size_is_not_taken_for_a_small_one() {
        let heading = "Filesystem 1024-blocks Used Available Capacity Mounted on\n";
        assert_eq!(parse_disk(&format!("{heading}my disk 2048 1 2047 1% /\n")), Some(2 << 20));
        assert_eq!(parse_disk(&format!("{heading}none 0 0 0 - /\n")), None);
        assert_eq!(parse_disk(heading), None);
    }

    #[test]
    fn fuzz_hardware() {
        let sample = format!("{GPU}gpu_fault broken\nheader | CUDA Version: 12.8 |\n");
        fuzz::run(2000, &[sample], |output| {
            let output = String::from_utf8_lossy(output);
            let hardware = parse_gpus(&output);
            parse_disk(&output);
            assert!(hardware.cuda.is_none_or(f64::is_finite));
            if let Some(fault) = &hardware.driver_fault {
                assert_sanitized(fault, 4096);
            }
            !hardware.gpus.is_empty()
        });
    }
}
