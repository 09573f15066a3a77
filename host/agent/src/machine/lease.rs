//! Renews the lease that a rental's watchdog reads, and counts the machine's traffic.
//!
//! All three files are written in place and at a fixed length, since the disk may be full.

use std::{fs, path::PathBuf, time::Duration};

use schedhost_protocol::machine::{ConfirmRenewal, RenewLease, Renewal, TrafficReading};

use crate::{
    environment::base,
    failure::Result,
    files::basic::{self, create_folder, overwrite, read_text, touch},
    process::table,
};

/// Prefixes of interfaces whose traffic stays on the machine, or is counted again where it leaves.
const INTERNAL_INTERFACES: [&str; 6] = ["docker", "br-", "veth", "virbr", "cni", "podman"];

pub fn renew(RenewLease { remaining_seconds, nonce }: RenewLease) -> Result<Renewal> {
    create_folder(&file(""))?;
    let now = basic::now().as_secs();
    let lease = format!("{} {nonce}", now.saturating_add_signed(remaining_seconds));
    // The watchdog also takes a new time of change for a renewal.
    overwrite(&file("lease"), &format!("{lease:<40}\n")).or_else(|_| touch(&file("lease")))?;

    // Counters start afresh with the kernel, or with the container, whose first process is then new.
    let first_process = table::inspect(1).map(|process| process.start.to_string());
    let boot = format!("{}/{}", table::boot_id(), first_process.unwrap_or_default());
    let bytes = counters(&fs::read_to_string("/proc/net/dev").unwrap_or_default());
    let reading = TrafficReading { boot, bytes };
    Ok(compare(reading, &read_text(&file("traffic")), &read_text(&file("stopped-at")), now))
}

pub fn confirm(ConfirmRenewal(TrafficReading { boot, bytes }): ConfirmRenewal) -> Result {
    let reading = format!("{boot} {} {}", bytes[0], bytes[1]);
    // These take their disk blocks at the first renewal, and a failure then only loses a count.
    overwrite(&file("traffic"), &format!("{reading:<120}\n")).ok();
    overwrite(&file("stopped-at"), &" ".repeat(4096)).ok();
    Ok(())
}

fn file(name: &str) -> PathBuf {
    base::home().join(".schedhost").join(name)
}

/// Compares a reading with the last confirmed one. `note` is what the watchdog wrote when it
/// stopped the machine: the time, and then the counters.
fn compare(reading: TrafficReading, last: &str, note: &str, now: u64) -> Renewal {
    let mut last = last.split_whitespace();
    let last_boot = last.next();
    let at_stop = counters(note);
    let [received_bytes, sent_bytes] = [0, 1].map(|direction| {
        let Some(last) = last.next().and_then(|bytes| bytes.parse().ok()) else { return 0 };
        if last_boot == Some(&reading.boot) {
            reading.bytes[direction].saturating_sub(last)
        } else {
            at_stop[direction].saturating_sub(last).saturating_add(reading.bytes[direction])
        }
    });
    // The age is rounded down, since a stop that seems too early would hide a cost.
    let stopped_at = note.split_whitespace().next().and_then(|time| time.parse::<u64>().ok());
    let stopped_ago = stopped_at.map(|at| now.saturating_sub(at).saturating_sub(1));
    Renewal {
        received_bytes,
        sent_bytes,
        stopped_ago: stopped_ago.map(Duration::from_secs),
        reading,
    }
}

/// Sums the bytes received and sent over the lines of `/proc/net/dev`.
fn counters(devices: &str) -> [u64; 2] {
    let is_internal = |name: &str| {
        name == "lo" || INTERNAL_INTERFACES.iter().any(|prefix| name.starts_with(prefix))
    };
    let interface = |line: &str| {
        let (_, numbers) = line.split_once(':').filter(|(name, _)| !is_internal(name.trim()))?;
        let mut numbers = numbers.split_whitespace().map(str::parse::<u64>);
        Some([numbers.next()?.ok()?, numbers.nth(7)?.ok()?])
    };
    let add = |sum: [u64; 2], more: [u64; 2]| {
        [0, 1].map(|direction| sum[direction].saturating_add(more[direction]))
    };
    devices.lines().filter_map(interface).fold([0, 0], add)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn devices(received: u64, sent: u64) -> String {
        let line = |name| format!("{name:>6}:{received} 1 0 0 0 0 0 0 {sent} 1 0 0 0 0 0 0\n");
        let lines = ["lo", "eth0", "docker0", "br-1f", "veth9"].map(line).concat();
        format!("Inter-|   Receive |  Transmit\n face |bytes packets|bytes packets\n{lines}")
    }

    fn renewal(last: &str, note: &str) -> (u64, u64, Option<u64>) {
        let reading = TrafficReading { boot: "b/1".into(), bytes: counters(&devices(700, 90)) };
        let renewal = compare(reading, last, note, 5000);
        (renewal.received_bytes, renewal.sent_bytes, renewal.stopped_ago.map(|ago| ago.as_secs()))
    }

    #[test]
    fn traffic_counts_from_the_first_contact_and_only_on_outer_interfaces() {
        assert_eq!(renewal("", ""), (0, 0, None));
        assert_eq!(renewal("b/1 200 50   \n", "    "), (500, 40, None));
    }

    #[test]
    fn a_restart_loses_neither_the_traffic_before_the_stop_nor_its_time() {
        let note = format!("4899   \n{}   ", devices(4000, 1001));
        assert_eq!(renewal("b/0 1000 1000", &note), (3700, 91, Some(100)));
        assert_eq!(renewal("b/0 1000 1000", "-"), (700, 90, None));
    }
}
