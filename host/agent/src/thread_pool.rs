//! Runs each request on a thread at once, since any request may block for long.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread,
};

use crate::failure::lock;

/// This many threads stay when they have nothing to do, because starting one costs more than most
/// requests do.
const MAX_IDLE_THREADS: usize = 8;

type Work = Box<dyn FnOnce() + Send>;

#[derive(Clone, Default)]
pub struct ThreadPool(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    work_arrived: Condvar,
    work_ended: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Work>,
    idle_threads: usize,
    unfinished: usize,
}

impl ThreadPool {
    pub fn run(&self, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let mut state = lock(&self.0.state);
        state.queue.push_back(Box::new(work));
        state.unfinished += 1;
        let has_idle_thread = state.idle_threads >= state.queue.len();
        drop(state);
        if has_idle_thread {
            self.0.work_arrived.notify_one();
            return Ok(());
        }
        let pool = self.clone();
        thread::Builder::new().spawn(move || pool.work()).map(drop)
    }

    pub fn wait_until_idle(&self) {
        let state = lock(&self.0.state);
        drop(self.0.work_ended.wait_while(state, |state| state.unfinished > 0));
    }

    fn work(&self) {
        let mut state = lock(&self.0.state);
        loop {
            if let Some(work) = state.queue.pop_front() {
                drop(state);
                work();
                state = lock(&self.0.state);
                state.unfinished -= 1;
                self.0.work_ended.notify_one();
            } else if state.idle_threads < MAX_IDLE_THREADS {
                state.idle_threads += 1;
                state = self.0.work_arrived.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.idle_threads -= 1;
            } else {
                return;
            }
        }
    }
}
