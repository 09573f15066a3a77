//! Tests the reports with untrusted text, unusual records and very large records.

use schedhost_core::{Level, MemberId, Phase::*, Timestamp};
use schedhost_report::{gantt, html};

use crate::{NOW, assert_line, fixture::*, outputs};

/// Returns a failed run that has `text` in every field that a report shows.
fn run_filled_with(text: &str) -> Run {
    let mut run = Run::new(1, text, Some(1));
    run.spec().roles[0].name = text.into();
    run.spec().roles[0].command.push(text.into());
    run.spec().roles.extend_from_within(..);
    run.spec().matrix.insert(text.into(), text.into());
    run.spec().env.insert("TOKEN".into(), "hunter2".into());
    run.attempt(0);
    for start in [0, 1000] {
        let member = run.member(0, text);
        run.span(member, Train, start, start + 1000);
    }
    run.round(0, 2000, [(0, metric(text, 1.0))]);
    run.note(5, Level::Warning, text);
    run.job.metrics = metric(text, 2.0);
    run.error_output = Some(text.into());
    run.end(2000, Some(text));
    run
}

#[test]
fn markup_is_escaped_and_the_environment_is_not_shown() {
    let run = run_filled_with("\"><script>&");
    for jobs in [1, 2, 30] {
        let page = html(&vec![run.history(); jobs], NOW);
        assert!(page.contains("&quot;&gt;&lt;script&gt;&amp;") && !page.contains("<script"));
        assert!(page.contains("default-src 'none'") && !page.contains("hunter2"));
    }
}

#[test]
fn control_characters_reach_no_output() {
    let run = run_filled_with("a\x1b[2Jb\x07\0\u{202e}c\r\nd\u{9b}");
    for output in outputs(&[run.history()]) {
        assert!(output.contains("(abc  d)") || output.contains("<h1>abc  d</h1>"), "{output}");
        assert!(!output.contains(|c: char| c.is_control() && c != '\n' || c == '\u{202e}'));
    }
}

#[test]
fn the_chart_keeps_to_its_width() {
    let run = run_filled_with(&"名前".repeat(100));
    for width in [0, 40, 41, 42, 43, 80, 133] {
        let chart = gantt(&[run.history()], NOW, width);
        for line in chart.lines() {
            let line_width = console::measure_text_width(line);
            let width = width.max(40);
            assert!(
                if line.ends_with(['│', '┘']) {
                    line_width == width
                } else {
                    line_width <= width
                },
                "{chart}"
            );
        }
    }
}

#[test]
fn a_job_that_never_started_says_why() {
    let mut run = Run::new(1, "big", Some(3));
    run.end(5, Some("no machine has 9 GPUs"));
    let [page, chart, text] = outputs(&[run.history()]);
    assert!(page.contains("no machine has 9 GPUs") && page.contains("has not started"));
    assert_eq!(chart, "No job has started.\n");
    assert_eq!(text, "Summary\njob 1 (big) failed: no machine has 9 GPUs\n  not started\n");
    assert_line(&outputs(&[])[2], "0 jobs");
}

#[test]
fn empty_backward_endless_and_stray_spans_are_drawn() {
    for (start, end) in [(0, 0), (7, 7), (0, 1), (9, 3), (0, u64::MAX), (u64::MAX, u64::MAX)] {
        let mut run = Run::new(1, "odd", Some(1));
        run.attempt(start);
        let member = run.member(0, "here");
        run.span(member, Train, start, end);
        run.span(MemberId { index: 99, ..member }, Train, 0, 50);
        run.round(start, end, []);
        run.end(end, None);
        for output in outputs(&[run.history()]).iter().chain(&outputs(&[run.history(); 2])) {
            assert!(output.contains("odd") && !output.contains("NaN"), "{output}");
        }
        assert!(html(&[run.history()], Timestamp(u64::MAX)).contains("As of 9999"));
    }
}

#[test]
fn a_curve_has_a_dot_for_each_finite_value() {
    let cases: [&[f64]; 6] = [
        &[0.5],
        &[0.0, 0.0],
        &[-3.0, -1e-12],
        &[f64::MIN, f64::MAX],
        &[f64::NAN, 1.0, f64::INFINITY],
        &[f64::NAN],
    ];
    for values in cases {
        let mut run = Run::new(1, "job", Some(3));
        for &value in values {
            run.round(0, 1, [(0, metric("loss", value))]);
        }
        let page = html(&[run.history()], NOW);
        let (_, curves) = page.split_once("Metrics by round").unwrap();
        let (curves, _) = curves.split_once("</section>").unwrap();
        let finite = values.iter().filter(|value| value.is_finite()).count();
        assert_eq!(curves.matches("<circle").count(), finite);
        assert!(!curves.contains("NaN") && !curves.contains("inf"), "{curves}");
    }
}

#[test]
fn a_long_run_makes_a_small_page_that_keeps_its_warning() {
    let mut rng = fastrand::Rng::with_seed(3);
    let mut run = Run::new(1, "long", Some(10_000));
    run.attempt(0);
    let members: Vec<_> = (0..16).map(|slot| run.member(slot, "here")).collect();
    for start in (0..10_000).map(|round| round * 1000) {
        for &member in &members {
            let trained = start + rng.u64(300..900);
            run.span(member, Send, start, start + 100);
            run.span(member, Train, start + 100, trained);
            run.span(member, Receive, trained, trained + 100);
        }
        run.note(start, Level::Info, "all is well");
        run.round(start, start + 1000, (0..16).map(|slot| (slot, metric("loss", rng.f64()))));
    }
    run.note(9_999_999, Level::Warning, "the disk is nearly full");
    let page = html(&[run.history()], NOW);
    assert!(page.len() < 150_000, "{} bytes", page.len());
    assert!(page.contains("<td>10000</td>") && page.contains("the disk is nearly full"));
}

#[test]
fn a_sweep_lists_every_job_and_details_the_failed_one_first() {
    let runs: Vec<_> = (1..=2000)
        .map(|id| {
            let mut run = Run::new(id, "sweep", None);
            run.spec().matrix.insert("seed".into(), format!("s{id}").into());
            run.attempt(id * 10);
            let member = run.member(0, "here");
            run.span(member, Train, id * 10, id * 10 + 10);
            run.end(id * 10 + 10, (id == 1999).then_some("it diverged"));
            run
        })
        .collect();
    let [page, chart, text] = outputs(&runs.iter().map(Run::history).collect::<Vec<_>>());
    assert!(page.len() < 700_000, "{} bytes", page.len());
    assert_eq!(page.matches("<td>s").count(), 2000);
    assert_eq!(page.matches(r#"y="0.00%" width="0.30%""#).count(), 2000, "all on one track");
    assert_eq!(page.matches("<details").count(), 10);
    assert!(page.split("<details").nth(1).unwrap().contains("it diverged"));
    assert_eq!(chart.lines().nth(1), Some("job 1999 (sweep)"));
    assert_line(&chart, "… and 1988 more jobs");
    assert_line(&text, "2000 jobs, 1999 succeeded, 1 failed, wall time 20s");
}
