//! Authenticates with keys first and then with a password, and asks a question only when nothing
//! else works.

use russh::{
    MethodKind, MethodSet,
    client::{AuthResult, KeyboardInteractiveAuthResponse as Reply},
    keys::agent::AgentIdentity,
};

use crate::{
    Answers, Error, Question,
    hop::Hop,
    keyring::{CandidateKey, KeySigner, Keyring},
    session::Session,
};

/// Logs in to `hop`. A password in `answers` overrides the `configured` one.
pub async fn log_in(
    session: &mut Session,
    hop: &Hop,
    configured: Option<&str>,
    answers: &Answers,
) -> Result<(), Error> {
    let question = Question::Password { login: format!("{}@{}", hop.user, hop.address()) };
    let password = answers.get(&question).or(configured);
    let keyring = Keyring::gather(hop, answers, session.agent_session_binding()).await;
    let mut result = session.authenticate_none(&hop.user).await?;
    let mut login =
        Login { session, hop, keyring, refused: Vec::new(), password: PasswordState::Untried };

    // Each reply lists the methods that the server accepts next, which is how it asks for two
    // factors.
    let mut interactive_untried = true;
    while let AuthResult::Failure { remaining_methods, partial_success } = result {
        if partial_success {
            login.refused.clear();
            login.password = PasswordState::Untried;
        }
        if remaining_methods.is_empty() && login.session.is_closed() {
            return Err(login.disconnect_error().await);
        }
        let accepted_methods = remaining_methods;
        let is_allowed =
            |method| accepted_methods.contains(&method) && hop.methods.contains(&(&method).into());
        let may_try_password = login.password == PasswordState::Untried
            && (password.is_some() || login.pending_question().is_none());

        let candidate = if is_allowed(MethodKind::PublicKey) {
            login.keyring.candidates.pop_front()
        } else {
            None
        };
        result = if let Some(candidate) = candidate {
            login.try_key(&candidate).await?.unwrap_or_else(|| skipped_result(&accepted_methods))
        } else if may_try_password
            && is_allowed(MethodKind::KeyboardInteractive)
            && interactive_untried
        {
            interactive_untried = false;
            login
                .try_keyboard_interactive(password)
                .await?
                .unwrap_or_else(|| skipped_result(&accepted_methods))
        } else if may_try_password && is_allowed(MethodKind::Password) {
            login.password =
                if password.is_some() { PasswordState::Sent } else { PasswordState::Needed };
            match password {
                Some(password) => login.session.authenticate_password(&hop.user, password).await?,
                None => skipped_result(&accepted_methods),
            }
        } else {
            return Err(login.failure_error(question, &accepted_methods));
        };
    }
    Ok(())
}

struct Login<'a> {
    session: &'a mut Session,
    hop: &'a Hop,
    keyring: Keyring,
    /// The names of the keys that the server rejected.
    refused: Vec<String>,
    password: PasswordState,
}

#[derive(PartialEq)]
enum PasswordState {
    Untried,
    Needed,
    Sent,
}

impl Login<'_> {
    /// Offers one key to the server. Returns `None` if the server wants the key but signing fails.
    async fn try_key(&mut self, candidate: &CandidateKey) -> Result<Option<AuthResult>, Error> {
        let mut hash = None;
        if candidate.presented.public_key().algorithm().is_rsa() {
            // A server that lists no algorithms predates SHA-2 signatures.
            hash = self.session.best_supported_rsa_hash().await?.flatten();
        }
        let session = &mut *self.session;
        let user = &self.hop.user;
        let signer = &mut KeySigner { candidate, agent: self.keyring.agent.as_mut() };
        let result = match candidate.presented.clone() {
            AgentIdentity::PublicKey { key, .. } => {
                session.authenticate_publickey_with(user, key, hash, signer).await
            }
            AgentIdentity::Certificate { certificate, .. } => {
                session.authenticate_certificate_with(user, certificate, hash, signer).await
            }
        };
        match result {
            Ok(result) => {
                self.refused.push(candidate.name());
                Ok(Some(result))
            }
            Err(error) if error.is_transient() => Err(error),
            Err(key_error) => {
                // This error goes first, because the others concern files that the server may not
                // want.
                self.keyring.key_errors.insert(0, key_error);
                Ok(None)
            }
        }
    }

    /// Runs keyboard-interactive authentication. Returns `None` if the server asks for a password
    /// and none is known.
    async fn try_keyboard_interactive(
        &mut self,
        password: Option<&str>,
    ) -> Result<Option<AuthResult>, Error> {
        let user = &self.hop.user;
        let mut reply = self.session.authenticate_keyboard_interactive_start(user, None).await?;
        loop {
            let prompts = match reply {
                Reply::Success => return Ok(Some(AuthResult::Success)),
                Reply::Failure { remaining_methods, partial_success } => {
                    return Ok(Some(AuthResult::Failure { remaining_methods, partial_success }));
                }
                Reply::InfoRequest { prompts, .. } => prompts,
            };
            let mut responses = Vec::new();
            for prompt in prompts {
                let for_password = !prompt.echo && prompt.prompt.to_lowercase().contains("passw");
                if !for_password || self.password == PasswordState::Sent {
                    return Err(Error::permanent(format!(
                        "the server asks {:?}, which only `ssh` can answer; \
                         use a key that needs no second step",
                        prompt.prompt.trim()
                    )));
                }
                let Some(password) = password else {
                    self.password = PasswordState::Needed;
                    return Ok(None);
                };
                self.password = PasswordState::Sent;
                responses.push(password.to_owned());
            }
            reply = self.session.authenticate_keyboard_interactive_respond(responses).await?;
        }
    }

    fn pending_question(&self) -> Option<Error> {
        self.keyring.key_errors.iter().find(|key_error| key_error.question().is_some()).cloned()
    }

    /// Returns the error that explains why the login failed after every method was tried.
    fn failure_error(&self, password: Question, accepted_methods: &MethodSet) -> Error {
        if let Some(question) = self.pending_question() {
            return question;
        }
        let refused = self.refused.iter().map(|key| format!("{key} was refused"));
        let key_errors = self.keyring.key_errors.iter().map(Error::to_string);
        let mut causes = Vec::from_iter(refused.chain(key_errors));
        match self.password {
            PasswordState::Sent => {
                Error::with_question(password, "authentication failed: the password was refused")
            }
            PasswordState::Needed => {
                causes.push("a password is needed".to_owned());
                Error::with_question(password, causes.join(", "))
            }
            PasswordState::Untried if self.hop.is_rented() && !self.refused.is_empty() => {
                Error::permanent("SSH answers, but rejects our key; it may not be installed yet")
            }
            PasswordState::Untried => {
                if causes.is_empty() {
                    causes.push("there is no key to offer".to_owned());
                }
                Error::permanent(format!(
                    "authentication failed: {}, and the server accepts {}; name an authorised key \
                     in the machine's `key`, or load one with `ssh-add`",
                    causes.join(", "),
                    Vec::from_iter(accepted_methods.iter().map(String::from)).join(" or "),
                ))
            }
        }
    }

    /// Returns the error that explains why the connection closed during the login.
    async fn disconnect_error(self) -> Error {
        let question = self.pending_question();
        match self.session.await {
            Err(disconnect) if !disconnect.is_transient() => question.unwrap_or(disconnect),
            _ => Error::connection_closed(),
        }
    }
}

/// Returns the result for a step that was abandoned before the server could accept or reject it.
fn skipped_result(accepted_methods: &MethodSet) -> AuthResult {
    AuthResult::Failure { remaining_methods: accepted_methods.clone(), partial_success: false }
}
