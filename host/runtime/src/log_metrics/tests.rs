use schedhost_core::MetricFormat;
use schedhost_test_support::fuzz;

use super::*;

fn read(log: &[u8], piece: usize) -> Vec<(String, f64)> {
    let mut lines = Lines::default();
    let mut scanner = Scanner::new(&[]);
    log.chunks(piece).for_each(|piece| lines.feed(piece, |line| scanner.scan(line)));
    lines.finish(|line| scanner.scan(line));
    scanner.progress.into_iter().collect()
}

fn metrics_file(total_steps: u64) -> MetricsFile {
    MetricsFile::new(&[("SCHEDHOST_STEPS".into(), total_steps.to_string())].into())
}

fn both(progress: f64, throughput: f64) -> Vec<(String, f64)> {
    vec![("progress".into(), progress), ("throughput".into(), throughput)]
}

#[test]
fn a_log_gives_the_same_metrics_however_it_is_chunked() {
    let long = format!("schedhost: progress=0.9 {}\n", "x".repeat(20_000));
    let log = [
        b"\xff\n12:00 INFO schedhost: progress=10% throughput=3\r\n 50%|##\r".as_slice(),
        b"schedhost: progress=1/4\n",
        long.as_bytes(),
        b"progress=1\nschedhost: throughput=1.25e1",
    ];
    for piece in [1, 7, 4096, 1 << 20] {
        assert_eq!(read(&log.concat(), piece), both(0.9, 12.5), "in pieces of {piece}");
    }
}

#[test]
fn an_invalid_value_leaves_the_last_valid_one() {
    let log = "schedhost: progress=40%, throughput=2\n\
        schedhost: progress=40 progress=0/0 progress=-1/-2 progress=\n\
        schedhost: throughput=inf throughput=NaN throughput=-1 val_throughput=9\n";
    assert_eq!(read(log.as_bytes(), 64), both(0.4, 2.0));
}

#[test]
fn throughput_is_that_of_the_last_ten_seconds() {
    let mut log = metrics_file(400);
    assert!(log.metrics().is_empty());
    let slow = (0..20).map(f64::from);
    let fast = (0..80).map(|step| 20.0 + f64::from(step) / 4.0);
    slow.chain(fast).for_each(|time| log.feed(format!("{} 64.0\n", 1.7e9 + time).as_bytes()));
    log.feed(b"17000");
    assert_eq!(Vec::from_iter(log.metrics()), both(0.25, 4.0));

    assert_eq!(log.sync_offset(10), 0, "a file that has shrunk is read again");
    log.feed(b"100 1\n100 1\n");
    assert_eq!(log.metrics().get("throughput"), None);
    log.feed(b"160 1\n220 1\n");
    assert_eq!(log.metrics()["throughput"], 1.0 / 60.0);
}

#[test]
fn fuzz_metrics_in_logs() {
    let named = [("loss", MetricFormat::Raw), ("val acc", MetricFormat::Percentage)];
    let named = named.map(|(name, format)| LogMetric { name: name.into(), format });
    let sample = "1.5 schedhost: progress=4/10 throughput=2\r2.5 \x1b[1mloss\x1b[0m: tensor(-1e-3)\n\
                  3.5 'val acc': 1,024/2048 loss=nan\n│ epoch │ loss │\n│ 1 │ 1,5k │\nval loss:\n 1 200";
    fuzz::run(2000, &[sample], |log| {
        let mut lines = Lines::default();
        let mut scanner = Scanner::new(&named);
        lines.feed(log, |line| scanner.scan(line));
        let mut steps = metrics_file(3);
        steps.feed(log);
        for metrics in [&scanner.progress, &steps.metrics()] {
            assert!(metrics.get("progress").is_none_or(|done| (0.0..=1.0).contains(done)));
            assert!(
                metrics.get("throughput").is_none_or(|rate| (0.0..f64::INFINITY).contains(rate))
            );
        }
        scanner.candidates[0].latest("loss").is_some()
    });
}
