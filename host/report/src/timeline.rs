//! Turns recorded spans, which may overlap, into lanes on which each instant is counted once.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    iter::Sum,
    time::Duration,
};

use itertools::Itertools;
use schedhost_core::{EventKind, Job, Member, Phase, Stage, Timestamp};

use crate::{History, format};

/// A [`Phase`], or the waiting between two phases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Setup,
    Send,
    Train,
    Receive,
    Wait,
}

impl Activity {
    pub const ALL: [Self; 5] = [Self::Setup, Self::Send, Self::Train, Self::Receive, Self::Wait];
}

impl From<Phase> for Activity {
    fn from(phase: Phase) -> Self {
        match phase {
            Phase::Setup => Self::Setup,
            Phase::Send => Self::Send,
            Phase::Train => Self::Train,
            Phase::Receive => Self::Receive,
        }
    }
}

/// A period of time. A window that ends before it starts is empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Window {
    pub start: Timestamp,
    pub end: Timestamp,
}

impl Window {
    /// Returns the shortest window that contains all of `windows`.
    pub fn around(windows: impl IntoIterator<Item = Self>) -> Option<Self> {
        windows
            .into_iter()
            .reduce(|a, b| Self { start: a.start.min(b.start), end: a.end.max(b.end) })
    }

    pub fn length(self) -> Duration {
        self.end.since(self.start)
    }

    pub fn clip(self, bounds: Self) -> Self {
        Self { start: self.start.max(bounds.start), end: self.end.min(bounds.end) }
    }

    /// Returns how far through the window `at` is, from 0 to 1.
    pub fn fraction(self, at: Timestamp) -> f64 {
        ratio(at.since(self.start), self.length()).map_or(0.0, |fraction| fraction.min(1.0))
    }

    /// Splits the window into equal parts. Each part lasts at least a millisecond, so the parts of
    /// a very short window repeat.
    fn split(self, parts: usize) -> impl Iterator<Item = Self> {
        let millis = self.length().as_millis();
        let edge = move |n| Timestamp(self.start.0 + (millis * n as u128 / parts as u128) as u64);
        (0..parts).map(move |n| {
            let start = edge(n);
            Self { start, end: edge(n + 1).max(start + Duration::from_millis(1)) }
        })
    }
}

fn ratio(part: Duration, whole: Duration) -> Option<f64> {
    (!whole.is_zero()).then(|| part.div_duration_f64(whole))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Segment {
    pub window: Window,
    pub activity: Activity,
    pub round: Option<u32>,
}

/// The total time spent in each activity.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals([Duration; Activity::ALL.len()]);

impl Totals {
    pub fn of(self, activity: Activity) -> Duration {
        self.0[activity as usize]
    }

    pub fn all(self) -> Duration {
        self.0.into_iter().fold(Duration::ZERO, Duration::saturating_add)
    }

    pub fn share(self, activity: Activity) -> Option<f64> {
        ratio(self.of(activity), self.all())
    }
}

impl Sum<Segment> for Totals {
    fn sum<I: Iterator<Item = Segment>>(segments: I) -> Self {
        let mut totals = Self::default();
        for segment in segments {
            let total = &mut totals.0[segment.activity as usize];
            *total = total.saturating_add(segment.window.length());
        }
        totals
    }
}

/// The moment at which a slot got another member.
pub struct Handover {
    pub at: Timestamp,
    pub text: String,
}

/// The timeline of one slot, across all the members that filled it.
pub struct Lane {
    pub name: String,
    pub machines: String,
    pub handovers: Vec<Handover>,
    /// The lane's segments, which are in order and do not overlap.
    segments: Vec<Segment>,
}

impl Lane {
    fn new(job: &Job, slot: u32, members: Vec<(&Member, Vec<Segment>)>, now: Timestamp) -> Self {
        let machines = members.iter().map(|(member, _)| format::name(&member.placement.machine));
        let machines = format::line(&machines.unique().join(", "), 60);
        let mut all = Vec::new();
        let mut handovers = Vec::new();
        let mut previous = None::<&Member>;
        let mut vacated = Timestamp::default();
        for (member, mut spans) in members {
            spans.extend(current_span(job, member, &spans, vacated, now));
            if let Some(life) = Window::around(spans.iter().map(|span| span.window)) {
                if let Some(previous) = previous {
                    let machine = format::name(&member.placement.machine);
                    let text = if previous.attempt == member.attempt {
                        format!("replaced on {machine}")
                    } else {
                        format!("attempt {} on {machine}", member.attempt)
                    };
                    handovers.push(Handover { at: life.start, text });
                }
                all.extend(spans);
                all.push(Segment { window: life, activity: Activity::Wait, round: None });
                vacated = life.end;
            }
            previous = Some(member);
        }
        let name = format::name(&job.spec.slot_name(slot));
        Self { name, machines, handovers, segments: flatten(all) }
    }

    /// Returns the lane's segments, clipped to `window`.
    pub fn within(&self, window: Window) -> impl Iterator<Item = Segment> {
        let first = self.segments.partition_point(|segment| segment.window.end <= window.start);
        self.segments[first..]
            .iter()
            .take_while(move |segment| segment.window.start < window.end)
            .map(move |&segment| Segment { window: segment.window.clip(window), ..segment })
    }

    pub fn totals(&self) -> Totals {
        self.segments.iter().copied().sum()
    }

    /// Returns the lane's time by activity in each of `count` equal parts of `window`.
    pub fn columns(&self, window: Window, count: usize) -> impl Iterator<Item = Totals> {
        window.split(count).map(|column| self.within(column).sum())
    }

    pub fn handovers_in(&self, window: Window) -> impl Iterator<Item = &Handover> {
        self.handovers.iter().filter(move |h| (window.start..=window.end).contains(&h.at))
    }
}

/// Returns the span that a member is in now. A span is recorded only when it ends, so this one is
/// inferred from the member's stage. The stage does not show which part of a round is under way, so
/// rounds count only once they are recorded.
fn current_span(
    job: &Job,
    member: &Member,
    recorded: &[Segment],
    vacated: Timestamp,
    now: Timestamp,
) -> Option<Segment> {
    let attempt = job.open_attempt().filter(|_| member.attempt == job.attempts.len())?;
    let has_run = || recorded.iter().any(|span| span.activity == Activity::Train);
    let (activity, earliest) = match (member.stage, job.spec.local_sgd) {
        _ if member.lost || member.joined => return None,
        (Stage::Preparing, _) | (Stage::Running, Some(_)) => (Activity::Setup, attempt.placed),
        (Stage::Running, None) if !has_run() => (Activity::Train, attempt.launched?),
        _ => return None,
    };
    let start = recorded.iter().map(|span| span.window.end).fold(earliest.max(vacated), Ord::max);
    (start < now).then_some(Segment { window: Window { start, end: now }, activity, round: None })
}

/// Assigns each instant to the shortest span that covers it, since that span is the most specific,
/// and to waiting only if no other covers it. A round's training outranks overlapping transfers.
fn flatten(mut spans: Vec<Segment>) -> Vec<Segment> {
    spans.sort_unstable();
    let edges = spans.iter().flat_map(|span| [span.window.start, span.window.end]).sorted().dedup();
    let mut upcoming = spans.into_iter().peekable();
    let mut active = BinaryHeap::new();
    let mut flat = Vec::<Segment>::new();
    for (start, end) in edges.tuple_windows() {
        while let Some(span) = upcoming.next_if(|span| span.window.start <= start) {
            let is_round = span.activity == Activity::Train && span.round.is_some();
            let rank = (!is_round, span.activity == Activity::Wait, span.window.length());
            active.push((Reverse(rank), span));
        }
        while active.peek().is_some_and(|(_, span)| span.window.end <= start) {
            active.pop();
        }
        let Some(&(_, Segment { activity, round, .. })) = active.peek() else { continue };
        match flat.last_mut() {
            Some(last)
                if (last.window.end, last.activity, last.round) == (start, activity, round) =>
            {
                last.window.end = end;
            }
            _ => flat.push(Segment { window: Window { start, end }, activity, round }),
        }
    }
    flat
}

/// One job's lanes.
pub struct Timeline {
    pub lanes: Vec<Lane>,
    /// The time from the job's first placement to its end or to now, if it was ever placed.
    pub window: Option<Window>,
    pub has_rounds: bool,
}

impl Timeline {
    pub fn new(&History { job, events, .. }: &History, now: Timestamp) -> Self {
        let mut members = job.members.iter().map(|member| (member, Vec::new())).collect_vec();
        for event in events {
            if let EventKind::Span(span) = event.what
                && let Some((_, spans)) = members.get_mut(span.member.index)
            {
                let window = Window { start: span.start, end: span.end.max(span.start) };
                spans.push(Segment { window, activity: span.phase.into(), round: span.round });
            }
        }
        let mut slots = BTreeMap::<_, Vec<_>>::new();
        for (member, spans) in members {
            slots.entry(member.slot()).or_default().push((member, spans));
        }
        let lanes = slots
            .into_iter()
            .map(|(slot, members)| Lane::new(job, slot, members, now))
            .collect_vec();

        // Members are stopped, and outputs downloaded, after the job's recorded end, so the
        // segments can extend the window.
        let end = job.ending.as_ref().map_or(now, |ending| ending.at);
        let attempts = job.attempts.iter().map(|attempt| Window { start: attempt.placed, end });
        let segments = lanes.iter().flat_map(|lane| &lane.segments).map(|segment| segment.window);
        let window = Window::around(attempts.chain(segments));
        Self { lanes, window, has_rounds: job.spec.local_sgd.is_some() }
    }

    pub fn wall_time(&self) -> Duration {
        self.window.map_or(Duration::ZERO, Window::length)
    }

    /// Returns the time by activity, summed over the lanes.
    pub fn totals(&self) -> Totals {
        self.lanes.iter().flat_map(|lane| &lane.segments).copied().sum()
    }

    /// Returns the window from the start of the first round, or of the command. It excludes the
    /// wait for another member's set-up, but includes a replacement's set-up.
    fn after_setup(&self) -> Option<Window> {
        let is_work = |s: &&Segment| matches!(s.activity, Activity::Send | Activity::Train);
        let firsts = self.lanes.iter().filter_map(|lane| lane.segments.iter().find(is_work));
        Some(Window { start: firsts.map(|first| first.window.start).min()?, end: self.window?.end })
    }

    pub fn training_share_after_setup(&self) -> Option<f64> {
        let window = self.after_setup()?;
        let totals: Totals = self.lanes.iter().flat_map(|lane| lane.within(window)).sum();
        totals.share(Activity::Train)
    }

    /// Returns the window of the rounds alone, if set-up is so long that they are hard to see.
    pub fn zoom(&self) -> Option<Window> {
        self.after_setup()
            .filter(|rounds| self.has_rounds && rounds.length() < self.wall_time() / 3)
    }

    /// Returns the activities that a job of this kind has, with their names.
    pub fn legend(&self) -> impl Iterator<Item = (Activity, &'static str)> {
        let kinds = Activity::ALL.into_iter().filter(|&a| self.has_rounds || a != Activity::Send);
        kinds.map(|activity| (activity, self.name_of(activity)))
    }

    pub fn name_of(&self, activity: Activity) -> &'static str {
        match activity {
            Activity::Setup => "set-up",
            Activity::Send => "send",
            Activity::Train if self.has_rounds => "train",
            Activity::Train => "run",
            Activity::Receive => "receive",
            Activity::Wait => "wait",
        }
    }

    /// Returns the word for the job's work, which follows "time spent" in the report.
    pub fn work_label(&self) -> &'static str {
        if self.has_rounds { "training" } else { "running" }
    }
}
