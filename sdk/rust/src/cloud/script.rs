//! A stand-in for the host's `http` and `exec`, for an adapter's own tests.

use std::{cell::RefCell, collections::VecDeque, thread};

use serde_json::Value;

use super::{
    Fault,
    exec::Output,
    http::{Request, Response},
};

type Pairs = Vec<(String, String)>;

/// The calls that an adapter is expected to make on this thread, in order, with their answers.
///
/// A call out of turn panics, and so does dropping the script with answers left. A request is
/// named by its method and the end of its path, and a command by its name.
///
/// ```
/// use schedhost_sdk::cloud::{Script, http::Request};
///
/// let script = Script::new().reply("GET /machines", 200, "[7]");
/// let request = Request::new("GET", "https://api.example.org/v1/machines").query("page", 2);
/// assert_eq!(request.send()?.json::<Vec<u32>>()?, [7]);
/// assert_eq!(script.request(0).parameter("page").unwrap(), "2");
/// # Ok::<(), schedhost_sdk::cloud::Fault>(())
/// ```
#[must_use = "the script ends when it is dropped"]
pub struct Script(());

#[derive(Default)]
struct State {
    answers: VecDeque<(String, Result<Answer, Fault>)>,
    account: Pairs,
    requests: Vec<Request>,
    values: Vec<Pairs>,
}

enum Answer {
    Http(Response),
    Exec(Output),
}

thread_local!(static STATE: RefCell<State> = RefCell::default());

impl Script {
    /// Begins a script that expects nothing, in place of any earlier one.
    #[expect(clippy::new_without_default, reason = "it resets this thread's state")]
    pub fn new() -> Self {
        STATE.take();
        Self(())
    }

    /// Expects a request, such as `GET /machines/7`, and answers with text or a JSON value.
    pub fn reply(self, request: &str, status: u16, body: impl ToString) -> Self {
        let body = body.to_string().into_bytes();
        self.respond(request, Response { status, headers: Vec::new(), body })
    }

    /// Expects a request, and answers with a whole response.
    pub fn respond(self, request: &str, response: Response) -> Self {
        self.expect(request, Ok(Answer::Http(response)))
    }

    /// Expects a command, and answers with this exit code and output.
    pub fn output(self, command: &str, code: i32, stdout: &str, stderr: &str) -> Self {
        let output = Output { code, stdout: stdout.into(), stderr: stderr.into() };
        self.expect(command, Ok(Answer::Exec(output)))
    }

    /// Expects a request or a command, and fails it with `fault`.
    pub fn fail(self, call: &str, fault: Fault) -> Self {
        self.expect(call, Err(fault))
    }

    /// Adds a property to the credential's account.
    pub fn account(self, fact: &str, value: &str) -> Self {
        STATE.with_borrow_mut(|state| state.account.push((fact.into(), value.into())));
        self
    }

    /// Returns one of the requests sent so far, counting from 0.
    pub fn request(&self, index: usize) -> Request {
        STATE.with_borrow(|state| state.requests[index].clone())
    }

    /// Returns the values that were given to one of the commands run so far, counting from 0.
    pub fn values(&self, index: usize) -> Vec<(String, String)> {
        STATE.with_borrow(|state| state.values[index].clone())
    }

    fn expect(self, call: &str, answer: Result<Answer, Fault>) -> Self {
        STATE.with_borrow_mut(|state| state.answers.push_back((call.into(), answer)));
        self
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        let left: Vec<_> = STATE.take().answers.into_iter().map(|(call, _)| call).collect();
        assert!(left.is_empty() || thread::panicking(), "the adapter never called {left:?}");
    }
}

/// These methods are for tests only.
impl Request {
    /// Returns a decoded parameter of the URL.
    pub fn parameter(&self, name: &str) -> Option<String> {
        let mut pairs = form_urlencoded::parse(self.url.split_once('?')?.1.as_bytes());
        pairs.find(|(known, _)| known == name).map(|(_, value)| value.into())
    }

    /// Returns the parsed body, and panics if it is not JSON.
    pub fn body_json(&self) -> Value {
        serde_json::from_slice(&self.body).expect("the body is JSON")
    }
}

fn next_answer(call: &str, is_expected: impl Fn(&str) -> bool) -> Result<Answer, Fault> {
    match STATE.with_borrow_mut(|state| state.answers.pop_front()) {
        Some((expected, answer)) if is_expected(&expected) => answer,
        Some((expected, _)) => panic!("the script expects `{expected}`, not `{call}`"),
        None => panic!("the script expects nothing more, but got `{call}`"),
    }
}

pub(super) fn send(request: &Request) -> Result<Response, Fault> {
    STATE.with_borrow_mut(|state| state.requests.push(request.clone()));
    let Request { method, url, .. } = request;
    let path = url.split_once('?').map_or(url.as_str(), |(path, _)| path);
    let is_expected = |expected: &str| {
        expected.split_once(' ').is_some_and(|(verb, end)| verb == method && path.ends_with(end))
    };
    match next_answer(&format!("{method} {url}"), is_expected)? {
        Answer::Http(response) => Ok(response),
        Answer::Exec(_) => panic!("the script has a command's output for `{method} {url}`"),
    }
}

pub(super) fn account() -> Result<Pairs, Fault> {
    Ok(STATE.with_borrow(|state| state.account.clone()))
}

pub(super) fn run(command: &str, values: &[(String, String)]) -> Result<Output, Fault> {
    STATE.with_borrow_mut(|state| state.values.push(values.to_vec()));
    match next_answer(command, |expected| expected == command)? {
        Answer::Exec(output) => Ok(output),
        Answer::Http(_) => panic!("the script has an HTTP reply for the command `{command}`"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cloud::exec;

    #[test]
    fn commands_are_answered_in_turn() {
        let script = Script::new().output("up", 0, "7", "noise").output("down", 1, "", "no\n");
        assert_eq!(exec::run("up", &[("name", "a")]).unwrap().success(), Ok("7".into()));
        assert_eq!(exec::run("down", &[]).unwrap().success(), Err("no".into()));
        assert_eq!(script.values(0), [("name".into(), "a".into())]);
    }

    #[test]
    #[should_panic = "expects `GET /a`, not `PUT http://x/a`"]
    fn a_request_out_of_turn_fails_the_test() {
        let _script = Script::new().reply("GET /a", 200, "");
        _ = Request::new("PUT", "http://x/a").send();
    }

    #[test]
    #[should_panic = "never called"]
    fn an_expected_request_that_is_never_made_fails_the_test() {
        drop(Script::new().reply("GET /a", 200, ""));
    }
}
