//! Reads a rented machine's GPUs, driver and disk, to be compared with its offer.

use itertools::Itertools;
use schedhost_core::Hardware;
use schedhost_protocol::command::{BaseEnvironment, Command};

use super::{
    MAX_DEVICES,
    nvidia_smi::{self, GpuReport, parse_gpu},
};
use crate::link::{Link, quick_run, stdout_of};

/// Waits for a connection, and reads the hardware anew instead of using the probe's facts.
pub(crate) async fn read(link: &Link) -> Hardware {
    let gpus = link.retry_on_reconnect(|session| async move {
        let report = nvidia_smi::list_gpus(&session).await?;
        // Only the header of nvidia-smi's summary has the CUDA version.
        Ok(describe(report, &stdout_of(&nvidia_smi::run(&session, &[]).await?)))
    });
    let hardware = gpus.await.unwrap_or_else(|error| Hardware {
        driver_fault: Some(error.to_string()),
        ..Hardware::default()
    });
    let df = Command::new(["df", "-Pk", &link.facts().await.workdir]);
    let disk = link.call(quick_run(BaseEnvironment::default(), df)).await;
    Hardware {
        disk_bytes: disk.ok().and_then(|output| parse_disk(&stdout_of(&output))),
        ..hardware
    }
}

/// Reads the size, the first number in the last line of `df -Pk`. Some file systems report 0.
fn parse_disk(output: &str) -> Option<u64> {
    let mut fields = output.lines().next_back()?.split_whitespace().skip(1);
    let kib = fields.find_map(|field| field.parse::<u64>().ok())?;
    kib.checked_mul(1024).filter(|&bytes| bytes > 0)
}

fn describe(report: GpuReport, summary: &str) -> Hardware {
    let faulty = |fault: String| Hardware { driver_fault: Some(fault), ..Hardware::default() };
    let table = match report {
        GpuReport::NotInstalled => return faulty("nvidia-smi is not installed".into()),
        GpuReport::Failed(fault) => return faulty(fault),
        GpuReport::Listed { table, .. } => table,
    };
    let gpus = table.lines().filter_map(|line| parse_gpu(line, 0)).map(|(_, gpu)| gpu);
    let version = summary.lines().find_map(cuda_version);
    Hardware {
        gpus: gpus.unique_by(|gpu| gpu.index).take(MAX_DEVICES).collect(),
        // A container shows this if it was given the driver's tools without its CUDA library.
        driver_fault: (version == Some("N/A")).then(|| "nvidia-smi finds no CUDA library".into()),
        cuda: version.and_then(|text| text.parse().ok()).filter(|it| (1.0..1000.0).contains(it)),
        disk_bytes: None,
    }
}

/// Drivers from 610 on write `CUDA UMD Version: 13.3`, and older ones `CUDA Version: 12.8`.
fn cuda_version(header: &str) -> Option<&str> {
    let (_, rest) = header.split_once("CUDA")?;
    rest.split_once("Version:")?.1.split_whitespace().next()
}

#[cfg(test)]
mod tests {
    use schedhost_test_support::fuzz;

    use super::*;

    const GPU: &str = "0, GPU-aa11, 15360, Tesla T4\n";

    fn listed(table: &str) -> GpuReport {
        GpuReport::Listed { table: table.to_owned(), listing: String::new() }
    }

    #[test]
    fn the_cuda_version_is_read_from_old_and_new_headers() {
        let read = |header: &str| describe(listed(GPU), &format!("| NVIDIA-SMI {header} |\n"));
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
        fuzz::run(2000, &[format!("{GPU}| CUDA Version: 12.8 |\n")], |output| {
            let output = String::from_utf8_lossy(output);
            let hardware = describe(listed(&output), &output);
            assert_ne!(parse_disk(&output), Some(0));
            assert!(hardware.cuda.is_none_or(f64::is_finite));
            !hardware.gpus.is_empty()
        });
    }
}
