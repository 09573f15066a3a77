//! Tests how the reports compute shares of time, waits and overlapping spans.

use schedhost_core::{Phase::*, Role, Stage, Timestamp};
use schedhost_report::{gantt, summary};

use crate::{NOW, assert_line, fixture::*, outputs};

/// Returns a run in which worker 0 is ready early and waits, and worker 1 is slower at everything.
fn one_round() -> Run {
    let mut run = Run::new(1, "digits", Some(1));
    run.attempt(0);
    for (slot, ready, trained) in [(0, 20_000, 35_000), (1, 30_000, 39_000)] {
        let member = run.member(slot, "here");
        run.span(member, Setup, 0, ready);
        run.span(member, Send, 30_000, 31_000);
        run.span(member, Train, 31_000, trained);
        run.span(member, Receive, 39_000, 40_000);
    }
    run.round(30_000, 40_000, [(0, metric("loss", 1.0)), (1, metric("loss", 2.0))]);
    run.end(40_000, None);
    run
}

#[test]
fn gaps_are_waiting_and_shares_are_of_the_workers_time() {
    let [page, _, text] = outputs(&[one_round().history()]);
    assert!(text.starts_with("Summary\njob 1 (digits) succeeded\n"));
    assert_line(&text, "wall time 40s");
    assert_line(&text, "rounds 1 of 1");
    assert_line(&text, "training 15% of the workers' time, 60% after set-up");
    assert_line(&text, "worker 0 (here) 20s 50% 1s 2% 4s 10% 1s 2% 14s 35%");
    assert_line(&text, "all 50s 62% 2s 2% 12s 15% 2s 2% 14s 18%");
    for figure in ["<dd>15%</dd>", "60% after set-up", "<dd>1.500</dd>", "train 8s, round 1"] {
        assert!(page.contains(figure), "{figure}");
    }
}

#[test]
fn the_chart_is_to_scale_and_zooms_past_a_long_setup() {
    let expected = "\
Timeline
job 1 (digits)
worker 0 (here) │░░░░░░░░░░░░░░░░░░░░··········>████····<│
worker 1 (here) │░░░░░░░░░░░░░░░░░░░░░░░░░░░░░░>████████<│
                └┬─────────┬─────────┬─────────┬────────┬┘
                 0         10s       20s       30s
From the first round, 30s in
worker 0 (here) │>>>>████████████████················<<<<│
worker 1 (here) │>>>>████████████████████████████████<<<<│
                └┬───────────────────┬──────────────────┬┘
                 0                   5s
░ set-up  > send  █ train  < receive  · wait
";
    assert_eq!(gantt(&[one_round().history()], NOW, 58), expected);
}

#[test]
fn repeated_and_shuffled_spans_change_nothing() {
    let mut run = one_round();
    let before = outputs(&[run.history()]);
    run.events.extend(run.events.clone());
    fastrand::Rng::with_seed(1).shuffle(&mut run.events);
    assert_eq!(outputs(&[run.history()]), before);
}

#[test]
fn overlapping_spans_count_as_they_would_millisecond_by_millisecond() {
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..100 {
        let mut run = Run::new(1, "random", Some(1));
        run.attempt(0);
        let member = run.member(0, "here");
        // The lengths all differ, so that the shortest span over an instant is unique.
        let spans: Vec<_> = (0..8)
            .map(|n| (rng.u64(..300), n * 10 + rng.u64(1..10), rng.usize(..4)))
            .map(|(start, length, phase)| (start..start + length, phase))
            .collect();
        for (time, phase) in &spans {
            run.span(member, [Setup, Send, Train, Receive][*phase], time.start, time.end);
        }
        let is_alive = |&t: &u64| {
            spans.iter().any(|(s, _)| s.start <= t) && spans.iter().any(|(s, _)| t < s.end)
        };
        let mut expected = [0; 5];
        for t in (0..400).filter(is_alive) {
            let phases = spans.iter().filter(|(s, _)| s.contains(&t)).map(|span| span.1);
            // Training goes on during the transfers that overlap it.
            expected[phases.min_by_key(|&phase| phase != 2).unwrap_or(4)] += 1;
        }
        let text = summary(&[run.history()], NOW);
        let row = text.lines().last().unwrap().split_whitespace();
        let times: Vec<u64> =
            row.filter_map(|word| word.strip_suffix("ms")?.parse().ok()).collect();
        assert_eq!(times, expected, "{spans:?}");
    }
}

#[test]
fn a_slot_keeps_its_lane_and_its_vacancy_is_not_waiting() {
    let mut run = Run::new(1, "job", None);
    run.attempt(0);
    for (machine, start) in [("a", 0), ("b", 20_000), ("a", 40_000)] {
        if start == 40_000 {
            run.attempt(start);
        }
        let member = run.member(0, machine);
        run.span(member, Train, start, start + 10_000);
    }
    run.end(50_000, None);
    let [page, chart, text] = outputs(&[run.history()]);
    assert_line(&text, "set-up run receive wait");
    assert_line(&text, "worker 0 (a, b) 0ms 0% 30s 100% 0ms 0% 0ms 0%");
    assert_eq!(chart.lines().nth(2).unwrap().matches('+').count(), 2);
    assert!(page.contains("replaced on b") && page.contains("attempt 2 on a"));
}

#[test]
fn a_lane_is_named_by_its_role() {
    let mut run = Run::new(1, "job", None);
    let role = |name: &str| Role { name: name.into(), slots: 1, ..Role::default() };
    run.spec().roles = vec![role("ps"), role("worker")];
    run.attempt(0);
    for (slot, machine) in [(0, "a"), (1, "b")] {
        let member = run.member(slot, machine);
        run.span(member, Train, 0, 10_000);
    }
    run.end(10_000, None);
    let text = summary(&[run.history()], NOW);
    assert_line(&text, "ps 0 (a) 0ms 0% 10s 100% 0ms 0% 0ms 0%");
    assert_line(&text, "worker 0 (b) 0ms 0% 10s 100% 0ms 0% 0ms 0%");
}

#[test]
fn a_member_that_still_runs_is_counted_until_now() {
    let mut run = Run::new(1, "job", None);
    run.attempt(60_000);
    let member = run.member(0, "here");
    run.job.members[0].stage = Stage::Preparing;
    assert_line(&summary(&[run.history()], NOW), "worker 0 (here) 40s 100% 0ms 0% 0ms 0% 0ms 0%");

    run.span(member, Setup, 60_000, 70_000);
    run.job.attempts[0].launched = Some(Timestamp(80_000));
    run.job.members[0].stage = Stage::Running;
    assert_line(&summary(&[run.history()], NOW), "worker 0 (here) 10s 25% 20s 50% 0ms 0% 10s 25%");
}

#[test]
fn a_bar_of_short_rounds_shows_their_true_shares() {
    let mut run = Run::new(1, "job", Some(1000));
    run.attempt(0);
    let member = run.member(0, "here");
    for start in (0..100_000).step_by(100) {
        run.span(member, Send, start, start + 25);
        run.span(member, Train, start + 25, start + 100);
    }
    let chart = gantt(&[run.history()], NOW, 118);
    let bar = chart.lines().nth(2).unwrap();
    assert_eq!((bar.matches('>').count(), bar.matches('█').count()), (25, 75));
}
