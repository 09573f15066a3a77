//! The Gantt chart and the summary, as plain text.

use std::iter;

use comfy_table::{CellAlignment, Table, presets};
use console::{Alignment, measure_text_width, pad_str};
use itertools::{Itertools, chain};
use schedhost_core::{LinkUse, Round, Timestamp, counted, format_duration};

use crate::{
    History, axis, format,
    timeline::{Activity, Lane, Timeline, Totals, Window},
    urgent_first,
};

const MAX_JOBS: usize = 12;
const MAX_LANES: usize = 64;
const HANDOVER: char = '+';

/// Draws each worker's time in a chart `width` columns wide (40 to 400), with an axis and a legend.
///
/// If there are many jobs, the chart shows only a few, failed ones first.
pub fn gantt(jobs: &[History], now: Timestamp, width: usize) -> String {
    let width = width.clamp(40, 400);
    let shown = urgent_first(jobs, MAX_JOBS, History::has_failed);
    let charts = shown.iter().map(|job| (title(job), Timeline::new(job, now))).collect_vec();
    let timelines = || charts.iter().map(|(_, timeline)| timeline);
    let Some(window) = Window::around(timelines().filter_map(|timeline| timeline.window)) else {
        return "No job has started.\n".into();
    };

    let layout = Layout::new(timelines(), window, width);
    let mut lines = vec!["Timeline".to_owned()];
    for (title, timeline) in &charts {
        lines.push(fit_to_width(title, width));
        lines.extend(layout.lanes(timeline));
    }
    lines.extend(layout.axis());
    if let [(_, timeline)] = &charts[..]
        && let Some(zoom) = timeline.zoom()
    {
        let layout = Layout { window: zoom, ..layout };
        lines.push(format!(
            "From the first round, {} in",
            format_duration(zoom.start.since(window.start))
        ));
        lines.extend(chain(layout.lanes(timeline), layout.axis()));
    }
    lines.extend(legend(timelines(), width));
    lines.extend(truncation_line(jobs.len(), MAX_JOBS, "more job"));
    join_lines(&lines)
}

/// The time window and the column widths that the lines of a chart share.
struct Layout {
    window: Window,
    label_width: usize,
    columns: usize,
}

impl Layout {
    fn new<'a>(
        timelines: impl Iterator<Item = &'a Timeline>,
        window: Window,
        width: usize,
    ) -> Self {
        let labels = timelines.flat_map(|timeline| &timeline.lanes).map(label);
        let widest = labels.map(|label| measure_text_width(&label)).max().unwrap_or(0);
        let label_width = widest.min(width / 3);
        Self { window, label_width, columns: width - label_width - " ││".chars().count() }
    }

    fn lanes(&self, timeline: &Timeline) -> Vec<String> {
        let lanes = timeline.lanes.iter().take(MAX_LANES);
        lanes
            .map(|lane| {
                format!("{} │{}│", fit_to_width(&label(lane), self.label_width), self.bar(lane))
            })
            .chain(truncation_line(timeline.lanes.len(), MAX_LANES, "more worker"))
            .collect()
    }

    /// Draws a lane. A column can show only one activity, so the others' time is carried over to
    /// later columns. A bar of many short rounds then shows their true shares, and not only the
    /// longest phase.
    fn bar(&self, lane: &Lane) -> String {
        let mut carried = [0.0; Activity::ALL.len()];
        let mut bar = Vec::new();
        for column in lane.columns(self.window, self.columns) {
            let present = Activity::ALL.into_iter().filter(|&a| !column.of(a).is_zero());
            for activity in present.clone() {
                carried[activity as usize] += column.share(activity).unwrap_or(0.0);
            }
            let chosen =
                present.max_by(|&a, &b| carried[a as usize].total_cmp(&carried[b as usize]));
            if let Some(activity) = chosen {
                carried[activity as usize] -= 1.0;
            }
            bar.push(chosen.map_or(' ', glyph));
        }
        for handover in lane.handovers_in(self.window) {
            bar[self.column(self.window.fraction(handover.at))] = HANDOVER;
        }
        bar.into_iter().collect()
    }

    fn column(&self, fraction: f64) -> usize {
        ((fraction * self.columns as f64) as usize).min(self.columns - 1)
    }

    fn axis(&self) -> [String; 2] {
        let mut rule = vec!['─'; self.columns];
        let mut labels = String::new();
        for tick in axis::time_ticks(self.window, (self.columns / 9) as u32) {
            let column = self.column(tick.fraction);
            rule[column] = '┬';
            if column + tick.label.len() <= self.columns + 1 {
                labels = format!("{labels:column$}{} ", tick.label);
            }
        }
        let margin = " ".repeat(self.label_width);
        [format!("{margin} └{}┘", String::from_iter(rule)), format!("{margin}  {labels}")]
    }
}

fn glyph(activity: Activity) -> char {
    match activity {
        Activity::Setup => '░',
        Activity::Send => '>',
        Activity::Train => '█',
        Activity::Receive => '<',
        Activity::Wait => '·',
    }
}

fn legend<'a>(timelines: impl Iterator<Item = &'a Timeline> + Clone, width: usize) -> Vec<String> {
    let mut lanes = timelines.clone().flat_map(|timeline| &timeline.lanes);
    let handover = lanes.any(|lane| !lane.handovers.is_empty());
    let activities = timelines.flat_map(Timeline::legend).sorted().dedup();
    activities
        .map(|(activity, name)| format!("{} {name}", glyph(activity)))
        .chain(handover.then(|| format!("{HANDOVER} replaced or retried")))
        .coalesce(|line, entry| match format!("{line}  {entry}") {
            longer if measure_text_width(&longer) <= width => Ok(longer),
            _ => Err((line, entry)),
        })
        .collect()
}

/// Summarizes wall time, rounds, the share of time spent training, and each worker's time by phase.
///
/// If there are many jobs, the summary counts all of them and describes a few, failed ones first.
pub fn summary(jobs: &[History], now: Timestamp) -> String {
    let mut lines = vec!["Summary".to_owned()];
    if jobs.len() != 1 {
        let windows = jobs.iter().filter_map(|history| Timeline::new(history, now).window);
        let wall = Window::around(windows)
            .map(|all| format!("wall time {}", format_duration(all.length())));
        let states = format::count_by_state(jobs).map(|(state, count)| format!("{count} {state}"));
        lines.push(chain!([counted(jobs.len(), "job")], states, wall).join(", "));
    }
    for history in urgent_first(jobs, MAX_JOBS, History::has_failed) {
        if jobs.len() > 1 {
            lines.push(String::new());
        }
        lines.extend(describe(history, &Timeline::new(history, now)));
    }
    lines.extend(truncation_line(jobs.len(), MAX_JOBS, "more job"));
    join_lines(&lines)
}

fn median_link_use(history: &History) -> Option<LinkUse> {
    let uses = history.rounds.iter().map(Round::link).sorted_by_key(|link| link.time);
    uses.into_iter().nth(history.rounds.len() / 2).filter(|link| link.received_bytes > 0)
}

fn describe(history: &History, timeline: &Timeline) -> Vec<String> {
    let reason = history.reason().map(|reason| format!(": {}", format::sentence(&reason)));
    let state = history.job.state();
    let mut lines = vec![format!("{} {state}{}", title(history), reason.unwrap_or_default())];
    if timeline.window.is_none() {
        lines.push("  not started".into());
        return lines;
    }
    lines.push(format!("  wall time  {}", format_duration(timeline.wall_time())));
    if let Some(sgd) = history.job.spec.local_sgd {
        lines.push(format!("  rounds     {} of {}", history.job.training.committed, sgd.rounds));
    }
    if let Some(LinkUse { sent_bytes, received_bytes, time }) = median_link_use(history) {
        let [sent, received] = [sent_bytes, received_bytes].map(format::bytes);
        let time = format_duration(time);
        lines.push(format!(
            "  link       {sent} sent and {received} received in {time}, in the median round"
        ));
    }
    if let Some(share) = timeline.totals().share(Activity::Train) {
        let after = (timeline.training_share_after_setup())
            .map(|share| format!(", {} after set-up", format::percent(Some(share))));
        let work = timeline.work_label();
        let share = format::percent(Some(share));
        lines
            .push(format!("  {work:9}  {share} of the workers' time{}", after.unwrap_or_default()));
        lines.extend(phase_table(timeline).lines());
        lines.extend(truncation_line(timeline.lanes.len(), MAX_LANES, "more worker"));
    }
    lines
}

fn phase_table(timeline: &Timeline) -> Table {
    let row = |label: String, totals: Totals| {
        iter::once(label).chain(timeline.legend().map(move |(activity, _)| {
            format!(
                "{} {:>4}",
                format_duration(totals.of(activity)),
                format::percent(totals.share(activity))
            )
        }))
    };
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.set_header(iter::once("").chain(timeline.legend().map(|(_, name)| name)));
    table.add_rows(
        timeline.lanes.iter().take(MAX_LANES).map(|lane| row(label(lane), lane.totals())),
    );
    if timeline.lanes.len() > 1 {
        table.add_row(row("all".into(), timeline.totals()));
    }
    for (n, column) in table.column_iter_mut().enumerate() {
        column.set_padding((2, 0));
        column.set_cell_alignment(if n == 0 { CellAlignment::Left } else { CellAlignment::Right });
    }
    table
}

fn title(history: &History) -> String {
    format!("job {} ({})", history.job.id, format::name(&history.job.spec.name))
}

fn label(lane: &Lane) -> String {
    format!("{} ({})", lane.name, lane.machines)
}

fn fit_to_width(text: &str, width: usize) -> String {
    let tail = (measure_text_width(text) > width).then_some("…");
    // Cutting before a wide character leaves a column to fill.
    let cut = pad_str(text, width, Alignment::Left, tail);
    pad_str(&cut, width, Alignment::Left, None).into_owned()
}

fn truncation_line(count: usize, limit: usize, noun: &str) -> Option<String> {
    (count > limit).then(|| format!("… and {}", counted(count - limit, noun)))
}

fn join_lines(lines: &[String]) -> String {
    lines.iter().flat_map(|line| [line.trim_end(), "\n"]).collect()
}
