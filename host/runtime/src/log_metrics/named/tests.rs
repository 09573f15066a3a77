//! The fixtures are the stdout of tiny training programs, run with transformers 5.27, Lightning
//! 2.6, Keras 3.16 and tabulate, and the stderr of one with tqdm 4.70.

use schedhost_core::MetricFormat;

use super::*;
use crate::log_metrics::lines::Lines;

fn log_metric(text: &str) -> LogMetric {
    match text.strip_suffix(":PERCENTAGE") {
        Some(name) => LogMetric { name: name.into(), format: MetricFormat::Percentage },
        None => LogMetric { name: text.into(), format: MetricFormat::Raw },
    }
}

/// Returns the value that the first of `metrics` has at the end of the log.
fn read(log: &str, metrics: &[&str]) -> Option<Result<f64, Ambiguity>> {
    let metrics: Vec<LogMetric> = metrics.iter().copied().map(log_metric).collect();
    let mut reader = Reader::new(&metrics);
    let mut candidates = Candidates::<()>::default();
    Lines::default().feed(format!("{log}\n").as_bytes(), |line| {
        for reading in reader.read(line).into_iter().filter(|reading| reading.metric == 0) {
            candidates.record(reading);
        }
    });
    candidates.latest(&metrics[0].name)
}

#[track_caller]
fn assert_values(cases: &[(&str, &str, f64)]) {
    let wrong = cases.iter().filter_map(|&(log, metrics, expected)| {
        let value = read(log, &metrics.split(',').collect::<Vec<_>>());
        (value != Some(Ok(expected))).then(|| format!("{metrics} in {log:.200}: {value:?}"))
    });
    assert_eq!(wrong.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_number_is_read_as_programs_print_it() {
    assert_values(&[
        ("loss=-0.5", "loss", -0.5),
        ("loss: 1e-3, acc: 0", "loss", 0.001),
        ("loss = +2.5E+2.", "loss", 250.0),
        ("loss: −.25", "loss", -0.25),
        ("loss=-inf", "loss", f64::NEG_INFINITY),
        ("loss=1 loss=2 loss=none", "loss", 2.0),
        (r#"{"loss": 0.5, "train/lr": 5e-05}"#, "train/lr", 5e-5),
        ("loss=tensor(0.75, device='cuda:0')", "loss", 0.75),
        ("loss: np.float32(0.75)", "loss", 0.75),
        ("\x1b[1mloss\x1b[0m: \x1b[32m0.4\x1b[0m", "loss", 0.4),
        ("acc: 93.5%", "acc:PERCENTAGE", 0.935),
        ("acc 50 %", "acc:PERCENTAGE", 0.5),
        ("acc: 9841/10000 (98%)", "acc:PERCENTAGE", 0.9841),
        ("accuracy: 9350 / 10000", "accuracy:PERCENTAGE", 0.935),
        ("accuracy 9,350 out of 10,000", "accuracy:PERCENTAGE", 0.935),
        ("Epoch 3/10", "Epoch", 3.0),
        ("loss=1,234.5", "loss", 1234.5),
        ("loss=1,234 lr=0.1", "loss", 1234.0),
        ("loss=0,acc=1", "loss", 0.0),
        ("loss: 0,532", "loss", 0.532),
        ("loss: 12,5; acc: 0,9", "loss", 12.5),
        ("tokens=1.2M", "tokens", 1.2e6),
        ("tokens=1.1k, loss=2", "tokens", 1100.0),
        ("tokens: 7B", "tokens", 7e9),
        ("Total params: 1.2 M", "params", 1.2e6),
        ("tokens=1_200_000", "tokens", 1.2e6),
        ("tokens=1,200", "tokens", 1200.0),
        ("tokens=1,200,000", "tokens", 1.2e6),
        ("| loss 2.5 | wps 1200 | ups 3", "wps", 1200.0),
        ("iter 10: loss 3.1, time 52.25ms, mfu 1.2%", "time", 52.25),
        ("D loss: 0.5 G loss: 0.3", "D loss", 0.5),
        ("    accuracy                           0.93     10000", "accuracy", 0.93),
    ]);
}

#[test]
fn the_series_that_the_job_names_is_chosen() {
    let nanogpt = "step 0: train loss 4.25, val loss 4.5\niter 1: loss 3.5, time 5.1ms\n\
                   step 2: train loss 1.9, val loss 2.4";
    let prefixed = "[train] epoch 1: loss=0.5 lr=0.1\n[valid] epoch 1: loss=0.7 lr=0.1";
    let mnist = "Train Epoch: 1 [0/60000 (0%)]\tLoss: 2.3\n\
                 Test set: Average loss: 0.04, Accuracy: 9841/10000 (98%)";
    assert_values(&[
        ("loss: 0.1 - val_loss: 0.2 - aux-loss: 3 - eval/loss=4 lossy=5", "loss", 0.1),
        ("train loss 0.5", "loss", 0.5),
        ("train loss 4.25, val loss 4.5", "loss,val loss", 4.25),
        ("Train loss: 0.10 | Test loss: 0.90", "Test loss", 0.9),
        ("train loss 0.5 acc 0.9 | val loss 0.6 acc 0.8", "val acc", 0.8),
        ("val loss 0.5, best val loss 0.4", "val loss", 0.5),
        ("accuracy=0.8 (best accuracy=0.9)", "accuracy", 0.8),
        ("INFO loss=0.5\nWARNING loss=0.4\nfinal loss: 0.3", "loss", 0.3),
        ("resumed, loss=2.3\nTrain epoch 2: loss=0.1", "loss", 0.1),
        ("1/2 [00:01<00:01, 4.9it/s, loss=0.31]step 2 loss=0.3", "loss", 0.3),
        ("step 1 lr=0.2\nstep 2 val loss 0.5 lr=0.1", "lr", 0.1),
        (nanogpt, "loss", 3.5),
        (nanogpt, "val loss", 2.4),
        (prefixed, "val loss", 0.7),
        (prefixed, "loss,val loss", 0.5),
        (prefixed, "lr", 0.1),
        (mnist, "loss", 0.04),
        (mnist, "Accuracy:PERCENTAGE", 0.9841),
        ("epoch,loss\n1,0.5\nsaved to a, b\n2,0.25", "loss", 0.25),
        ("Epoch\tTraining Loss\tValidation Loss\n1\t0.5\t0.7", "Validation Loss", 0.7),
    ]);
}

#[test]
fn other_words_give_nothing() {
    for log in [
        "val_loss=0.2 loss_scale=1.5 Loss: 3",
        "the loss 3 times, and the loss 2.",
        "loss: information",
        "computing loss now\n1 2 3",
    ] {
        assert_eq!(read(log, &["loss"]), None, "{log}");
    }
}

#[test]
fn an_ambiguous_log_gives_no_value_and_says_why() {
    for (log, cause) in [
        ("train loss 1.90, val loss 2.40", "`train loss` and `val loss`"),
        ("Train loss: 0.10 | Test loss: 0.90", "`train loss` and `test loss`"),
        ("train loss 1.90\nval loss 2.40", "`train loss` and `val loss`"),
        ("[train] loss=1\n[val] loss=2", "`train loss` and `val loss`"),
        ("{'train': {'loss': 1}, 'test': {'loss': 2}}", "`train loss` and `test loss`"),
        ("policy loss 0.1 value loss 0.3", "`policy loss` and `value loss`"),
        ("step 1 loss=0.5\nValidation: loss=0.9", "list `val loss` beside it"),
        ("G: loss=0.1 | D: loss=0.9", "more than one value"),
        ("loss=0.5\nloss=1,234", "`loss=1,234` could have a decimal comma"),
        ("loss: 3/4", "a count or a share"),
        ("loss: 0.5/0.7", "two values"),
        ("loss=0.5,0.7", "more than one number"),
        ("loss=1 200 000", "more than one number"),
        ("loss=1.2x10^-3", "more than one number"),
        ("loss=1:30", "more than one number"),
        ("loss=1.2Mtok", "several meanings"),
        ("loss=5m", "several meanings"),
        ("loss=900ms\nloss=1.2s", "in ms and in s"),
        ("split  loss\ntrain  0.5\ntest  0.7", "`train loss` and `test loss`"),
        ("epoch | loss | loss\n1 | 0.5 | 0.7", "several columns"),
    ] {
        let value = read(log, &["loss"]);
        assert!(
            matches!(&value, Some(Err(ambiguity)) if ambiguity.contains(cause)),
            "{log}: {value:?}"
        );
    }
}

#[test]
fn hugging_faces_trainer_is_read() {
    let log = include_str!("fixtures/trainer.txt");
    assert_values(&[
        (log, "loss", 0.6869),
        (log, "learning_rate", 0.0025),
        (log, "eval_loss", 0.6808),
        (log, "eval_accuracy:PERCENTAGE", 0.875),
        (log, "train_loss", 0.6903),
        (log, "train_runtime", 0.11),
        (log, "epoch", 2.0),
    ]);
}

#[test]
fn lightning_is_read() {
    let rich = include_str!("fixtures/lightning-rich.txt");
    for log in [rich, include_str!("fixtures/lightning-tqdm.txt")] {
        assert_values(&[
            (log, "train_loss", 0.519),
            (log, "val_loss", 0.814),
            (log, "val/acc", 0.75),
            (log, "test_acc", 0.875),
            (log, "test_loss", 0.814118504524231),
        ]);
    }
    let ambiguity = |log, metric| read(log, &[metric]).unwrap().unwrap_err();
    let two_loaders = include_str!("fixtures/lightning-two-loaders.txt");
    assert!(ambiguity(two_loaders, "test_loss").contains("several columns"));
    let long_names = include_str!("fixtures/lightning-long-names.txt");
    assert_values(&[(long_names, "val/acc", 0.75)]);
    assert!(ambiguity(long_names, "val_reconstruction_loss").contains("COLUMNS=200"));
}

#[test]
fn keras_is_read() {
    for log in [include_str!("fixtures/keras-bar.txt"), include_str!("fixtures/keras-lines.txt")] {
        assert_values(&[
            (log, "loss", 0.3093),
            (log, "accuracy", 0.8125),
            (log, "val_loss", 0.1761),
            (log, "val_accuracy", 0.9375),
        ]);
    }
}

#[test]
fn tqdm_and_tables_are_read() {
    let bar = include_str!("fixtures/tqdm.txt");
    let tables = include_str!("fixtures/tabulate.txt");
    assert_values(&[
        (bar, "loss", 0.25),
        (bar, "acc:PERCENTAGE", 0.925),
        (bar, "lr", 3e-5),
        (bar, "seen", 3.7e6),
        (bar, "tokens", 1.2e6),
        (tables, "val_loss", 0.4),
        (tables, "f1", 0.83),
        (tables, "ppl", 8.25),
        (tables, "bleu,f1", 0.31),
    ]);
}

#[test]
fn a_split_may_follow_the_value_or_be_named_as_a_verb() {
    let logs = [
        "{\"loss\": 0.1, \"split\": \"train\"}\n{\"loss\": 0.9, \"split\": \"val\"}",
        "loss=0.1 phase=train\nloss=0.9 phase=val",
        "loss: 0.1 (train)\nloss: 0.9 (val)",
        "Training: loss=0.1\nValidate: loss=0.9",
        "train_epoch 1: loss=0.1\nval_epoch 1: loss=0.9",
    ];
    for log in logs {
        assert!(matches!(read(log, &["loss"]), Some(Err(_))), "{log}");
        assert_values(&[(log, "train loss", 0.1), (log, "val loss", 0.9)]);
    }
}
