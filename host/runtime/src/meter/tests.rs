use schedhost_core::MetricFormat;
use schedhost_test_support::fuzz;

use super::*;

fn read(log: &[u8], piece: usize) -> Vec<(String, f64)> {
    let (mut lines, mut latest) = (Lines::default(), Metrics::new());
    log.chunks(piece).for_each(|piece| lines.feed(piece, |line| scan(line, &[], &mut latest)));
    lines.finish(|line| scan(line, &[], &mut latest));
    latest.into_iter().collect()
}

fn both(progress: f64, throughput: f64) -> Vec<(String, f64)> {
    vec![("progress".into(), progress), ("throughput".into(), throughput)]
}

#[test]
fn a_log_says_the_same_in_whatever_pieces_it_comes() {
    let long = format!("schedhost: progress=0.9 {}\n", "x".repeat(20_000));
    let log = [
        b"\xff\n12:00 INFO schedhost: progress=10% throughput=3\r\n 50%|##\r".as_slice(),
        b"schedhost: progress=1/4\n",
        long.as_bytes(),
        b"progress=1\nschedhost: throughput=1.25e1",
    ];
    for piece in [1, 7, 4096, 1 << 20] {
        assert_eq!(read(&log.concat(), piece), both(0.25, 12.5), "in pieces of {piece}");
    }
}

#[test]
fn nonsense_leaves_the_last_good_value() {
    let log = "schedhost: progress=40%, throughput=2\n\
        schedhost: progress=40 progress=0/0 progress=-1/-2 progress=\n\
        schedhost: throughput=inf throughput=NaN throughput=-1 val_throughput=9\n";
    assert_eq!(read(log.as_bytes(), 64), both(0.4, 2.0));
}

#[test]
fn throughput_is_that_of_the_last_ten_seconds() {
    let mut log = ThroughputLog::new(Some(400));
    assert!(log.metrics().is_empty());
    let slow = (0..20).map(f64::from);
    let fast = (0..80).map(|step| 20.0 + f64::from(step) / 4.0);
    slow.chain(fast).for_each(|time| log.feed(format!("{} 64.0\n", 1.7e9 + time).as_bytes()));
    log.feed(b"17000");
    assert_eq!(Vec::from_iter(log.metrics()), both(0.25, 4.0));

    assert_eq!(log.offset(10), 0, "a file that has shrunk is read again");
    log.feed(b"100 1\n100 1\n");
    assert_eq!(log.metrics().get("throughput"), None);
    log.feed(b"160 1\n220 1\n");
    assert_eq!(log.metrics()["throughput"], 1.0 / 60.0);
}

#[test]
fn a_named_metric_is_read_as_scripts_print_it() {
    let named = ["loss", "val loss", "acc:PERCENTAGE", "train/lr"].map(|it| it.parse().unwrap());
    let cases: [(&str, &[(&str, f64)]); 24] = [
        ("loss=-0.5", &[("loss", -0.5)]),
        ("loss: 1e-3, acc: 0", &[("loss", 0.001), ("acc", 0.0)]),
        ("loss = +2.5E+2.", &[("loss", 250.0)]),
        ("loss: −.25", &[("loss", -0.25)]),
        ("loss: 0.1 - val_loss: 0.2 - aux-loss: 3 - eval/loss=4 lossy=5", &[("loss", 0.1)]),
        ("val_loss=0.2 loss_scale=1.5 Loss: 3", &[]),
        ("step 0: train loss 4.25, val loss 4.5", &[("loss", 4.25), ("val loss", 4.5)]),
        ("the loss 3 times, and the acc 2.", &[]),
        ("loss=1 loss=2 loss=none", &[("loss", 2.0)]),
        (r#"{"loss": 0.5, "train/lr": 5e-05}"#, &[("loss", 0.5), ("train/lr", 5e-5)]),
        ("{'loss': '3.25', 'epoch': '1'}", &[("loss", 3.25)]),
        ("loss=tensor(0.75, device='cuda:0')", &[("loss", 0.75)]),
        ("loss: np.float32(0.75)", &[("loss", 0.75)]),
        (" 50%|##  | 5/10 [00:01<00:01, 4.9it/s, loss=0.31]", &[("loss", 0.31)]),
        ("\x1b[1mloss\x1b[0m: \x1b[32m0.4\x1b[0m", &[("loss", 0.4)]),
        ("acc: 93.5%", &[("acc", 0.935)]),
        ("acc 50 %", &[("acc", 0.5)]),
        ("acc: 9841/10000 (98%)", &[("acc", 0.9841)]),
        ("loss: 3/4", &[("loss", 3.0)]),
        ("loss=1,234.5", &[("loss", 1234.5)]),
        ("loss=1,2345", &[("loss", 1.0)]),
        ("loss=0,acc=1", &[("loss", 0.0), ("acc", 1.0)]),
        ("loss=-inf", &[("loss", f64::NEG_INFINITY)]),
        ("loss: information", &[]),
    ];
    for (line, expected) in cases {
        let read = named_metrics(line, &named);
        assert!(
            read.iter().map(|(name, value)| (&**name, *value)).eq(expected.iter().copied()),
            "{line}: {read:?}"
        );
    }
}

#[test]
fn fuzz_metrics_in_logs() {
    let named = [("loss", MetricFormat::Raw), ("val acc", MetricFormat::Percentage)];
    let named = named.map(|(name, format)| LogMetric { name: name.into(), format });
    let sample = "1.5 schedhost: progress=4/10 throughput=2\r2.5 \x1b[1mloss\x1b[0m: tensor(-1e-3)\n\
                  3.5 'val acc': 1,024/2048 loss=nan\n";
    fuzz::run(2000, &[sample], |log| {
        let (mut lines, mut latest) = (Lines::default(), Metrics::new());
        lines.feed(log, |line| scan(line, &named, &mut latest));
        let mut steps = ThroughputLog::new(Some(3));
        steps.feed(log);
        for metrics in [&latest, &steps.metrics()] {
            assert!(metrics.get("progress").is_none_or(|done| (0.0..=1.0).contains(done)));
            assert!(
                metrics.get("throughput").is_none_or(|rate| (0.0..f64::INFINITY).contains(rate))
            );
        }
        latest.contains_key("loss")
    });
}
