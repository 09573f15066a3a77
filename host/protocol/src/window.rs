//! Decides how many bytes of large messages may be on their way at once.
//!
//! SSH and TCP would buffer megabytes, and a signal or a log line would wait behind them all. So
//! the window follows the delay of frames, as in TCP Vegas, and is adjusted once in each round trip.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::Frame;

/// The longest that a frame should wait behind others.
const TARGET_DELAY: Duration = Duration::from_millis(20);
/// A queue this short means that the link has room to spare.
const NEGLIGIBLE_DELAY: Duration = Duration::from_millis(5);
pub(crate) const MIN_FRAME_BYTES: usize = 16 << 10;
const MIN_BYTES: usize = 2 * MIN_FRAME_BYTES;
pub(crate) const MAX_BYTES: usize = 8 << 20;

pub(crate) struct Window {
    size: usize,
    /// The cost of each frame that is on its way, and when it was sent.
    frames: VecDeque<(usize, Instant)>,
    in_flight: usize,
    /// The round trip of a frame that waits behind none of ours.
    base_delay: Duration,
    round: Option<Round>,
}

/// What has been seen since the window was last adjusted.
struct Round {
    began: Instant,
    /// Frames are sent in bursts, so only the shortest delay shows a lasting queue.
    least_delay: Duration,
    was_in_use: bool,
}

impl Window {
    pub fn new() -> Self {
        Self {
            size: MIN_BYTES,
            frames: VecDeque::new(),
            in_flight: 0,
            base_delay: Duration::MAX,
            round: None,
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns the length for the next frame's body. Several must fit, to keep the link busy.
    pub fn frame_bytes(&self) -> usize {
        (self.size / 8).clamp(MIN_FRAME_BYTES, Frame::MAX_BODY_BYTES)
    }

    pub fn has_room(&self) -> bool {
        self.in_flight < self.size
    }

    pub fn record_sent(&mut self, cost: usize, now: Instant) {
        self.frames.push_back((cost, now));
        self.in_flight += cost;
    }

    /// `limit` is the largest window for which both sides have the memory.
    pub fn record_arrival(&mut self, now: Instant, limit: usize) {
        let Some((cost, sent)) = self.frames.pop_front() else { return };
        let delay = now - sent;
        self.base_delay = self.base_delay.min(delay);
        let round =
            self.round.get_or_insert(Round { began: sent, least_delay: delay, was_in_use: false });
        round.least_delay = round.least_delay.min(delay);
        round.was_in_use |= self.in_flight >= self.size / 2;
        self.in_flight -= cost;
        if let Some(round) = self.round.take_if(|round| sent >= round.began) {
            self.adjust(&round);
            self.round = Some(Round { began: now, least_delay: Duration::MAX, was_in_use: false });
        }
        self.size = self.size.min(limit).clamp(MIN_BYTES, MAX_BYTES);
    }

    fn adjust(&mut self, round: &Round) {
        let queue = round.least_delay - self.base_delay;
        if queue > TARGET_DELAY && self.size == MIN_BYTES {
            // The queue is somebody else's. Yielding to it any further would starve the transfer.
            self.base_delay = round.least_delay;
            return;
        }
        let factor = if queue < NEGLIGIBLE_DELAY {
            2.0
        } else {
            (self.base_delay + TARGET_DELAY).div_duration_f64(round.least_delay).min(2.0)
        };
        if round.was_in_use || factor < 1.0 {
            self.size = (self.size as f64 * factor) as usize;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends for a minute over a link whose round trip changes after the first second. Returns the
    /// share of the link's rate that was used, and the longest queue of the last half minute.
    fn simulate(bytes_per_second: f64, [first_ms, later_ms]: [u64; 2]) -> (f64, Duration) {
        let start = Instant::now();
        let mut window = Window::new();
        let mut now = start;
        let mut link_free_at = start;
        let mut arrivals = VecDeque::new();
        let mut sent = 0;
        let mut longest_queue = Duration::ZERO;
        while now - start < Duration::from_secs(60) {
            while window.has_room() {
                let bytes = window.frame_bytes();
                if now - start > Duration::from_secs(30) {
                    longest_queue = longest_queue.max(link_free_at.saturating_duration_since(now));
                }
                let sending = Duration::from_secs_f64(bytes as f64 / bytes_per_second);
                link_free_at = link_free_at.max(now) + sending;
                let ms = if now - start < Duration::from_secs(1) { first_ms } else { later_ms };
                arrivals.push_back(link_free_at + Duration::from_millis(ms));
                window.record_sent(bytes, now);
                sent += bytes;
            }
            now = now.max(arrivals.pop_front().unwrap());
            window.record_arrival(now, usize::MAX);
        }
        (sent as f64 / 60.0 / bytes_per_second, longest_queue)
    }

    #[test]
    fn the_window_keeps_within_a_limit_that_has_shrunk() {
        let now = Instant::now();
        let mut window = Window::new();
        for (limit, expected) in [(usize::MAX, MAX_BYTES), (1 << 20, 1 << 20), (0, MIN_BYTES)] {
            for _ in 0..20 {
                window.record_sent(window.size(), now);
                window.record_arrival(now, limit);
            }
            assert_eq!(window.size(), expected);
        }
    }

    #[test]
    fn a_transfer_fills_the_link_and_keeps_its_queue_short() {
        for (rate, round_trips) in [
            (1e6, [10, 10]),
            (6e6, [100, 100]),
            (12e6, [30, 30]),
            (40e6, [100, 100]),
            (12e6, [10, 150]),
        ] {
            let (share, queue) = simulate(rate, round_trips);
            assert!(share > 0.9, "{share} of {rate} B/s with {round_trips:?} ms");
            let limit = Duration::from_millis(60);
            assert!(queue < limit, "{queue:?} at {rate} B/s with {round_trips:?} ms");
        }
    }
}
