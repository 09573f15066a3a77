//! Logging in: keys first, then a password, and a question only when nothing else works.

use russh::{
    MethodKind, MethodSet,
    client::{AuthResult, KeyboardInteractiveAuthResponse as Reply},
    keys::agent::AgentIdentity,
};

use crate::{
    Answers, Error, Question,
    hop::Hop,
    keyring::{Keyring, Offer, Prover},
    link::Session,
};

/// Logs in to `hop`. An answered password takes the place of the `configured` one.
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
        Login { session, hop, keyring, refused: Vec::new(), password: Password::Untried };

    // Each reply lists what the server will take next, which is how it asks for two factors.
    let mut interactive = true;
    while let AuthResult::Failure { remaining_methods, partial_success } = result {
        if partial_success {
            login.refused.clear();
            login.password = Password::Untried;
        }
        if remaining_methods.is_empty() && login.session.is_closed() {
            return Err(login.cut_off().await);
        }
        let wanted = remaining_methods;
        let may = |method| wanted.contains(&method) && hop.methods.contains(&(&method).into());
        let may_type = login.password == Password::Untried
            && (password.is_some() || login.open_question().is_none());

        result = if may(MethodKind::PublicKey)
            && let Some(offer) = login.keyring.offers.pop_front()
        {
            login.offer(&offer).await?.unwrap_or_else(|| unchanged(&wanted))
        } else if may_type
            && may(MethodKind::KeyboardInteractive)
            && std::mem::take(&mut interactive)
        {
            login.converse(password).await?.unwrap_or_else(|| unchanged(&wanted))
        } else if may_type && may(MethodKind::Password) {
            login.password = if password.is_some() { Password::Sent } else { Password::Needed };
            match password {
                Some(password) => login.session.authenticate_password(&hop.user, password).await?,
                None => unchanged(&wanted),
            }
        } else {
            return Err(login.failure(question, &wanted));
        };
    }
    Ok(())
}

struct Login<'a> {
    session: &'a mut Session,
    hop: &'a Hop,
    keyring: Keyring,
    /// The names of the keys that the server turned down.
    refused: Vec<String>,
    password: Password,
}

#[derive(PartialEq)]
enum Password {
    Untried,
    Needed,
    Sent,
}

impl Login<'_> {
    /// Gives `None` if the server wants the key but it cannot sign.
    async fn offer(&mut self, offer: &Offer) -> Result<Option<AuthResult>, Error> {
        let mut hash = None;
        if offer.shown.public_key().algorithm().is_rsa() {
            // A server that lists no algorithms predates SHA-2 signatures.
            hash = self.session.best_supported_rsa_hash().await?.flatten();
        }
        let (session, user) = (&mut *self.session, &self.hop.user);
        let prover = &mut Prover { offer, agent: self.keyring.agent.as_mut() };
        let result = match offer.shown.clone() {
            AgentIdentity::PublicKey { key, .. } => {
                session.authenticate_publickey_with(user, key, hash, prover).await
            }
            AgentIdentity::Certificate { certificate, .. } => {
                session.authenticate_certificate_with(user, certificate, hash, prover).await
            }
        };
        match result {
            Ok(result) => {
                self.refused.push(offer.name());
                Ok(Some(result))
            }
            Err(error) if error.is_transient() => Err(error),
            Err(obstacle) => {
                // Ahead of files that the server may not even want.
                self.keyring.obstacles.insert(0, obstacle);
                Ok(None)
            }
        }
    }

    /// Runs keyboard-interactive. Gives `None` if it stops at a prompt for a password not known.
    async fn converse(&mut self, password: Option<&str>) -> Result<Option<AuthResult>, Error> {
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
                if !for_password || self.password == Password::Sent {
                    return Err(Error::permanent(format!(
                        "the server asks {:?}, which only `ssh` can answer; \
                         use a key that needs no second step",
                        prompt.prompt.trim()
                    )));
                }
                let Some(password) = password else {
                    self.password = Password::Needed;
                    return Ok(None);
                };
                self.password = Password::Sent;
                responses.push(password.to_owned());
            }
            reply = self.session.authenticate_keyboard_interactive_respond(responses).await?;
        }
    }

    fn open_question(&self) -> Option<Error> {
        self.keyring.obstacles.iter().find(|obstacle| obstacle.question().is_some()).cloned()
    }

    /// Why the login failed once everything was tried.
    fn failure(&self, password: Question, wanted: &MethodSet) -> Error {
        if let Some(question) = self.open_question() {
            return question;
        }
        let refused = self.refused.iter().map(|key| format!("{key} was refused"));
        let obstacles = self.keyring.obstacles.iter().map(Error::to_string);
        let mut causes = Vec::from_iter(refused.chain(obstacles));
        match self.password {
            Password::Sent => Error::asking(password, "the password was refused"),
            Password::Needed => {
                causes.push("a password is needed".to_owned());
                Error::asking(password, causes.join(", "))
            }
            Password::Untried if self.hop.is_rented() && !self.refused.is_empty() => {
                Error::permanent("SSH answers, but rejects our key; it may not be installed yet")
            }
            Password::Untried => {
                if causes.is_empty() {
                    causes.push("there is no key to offer".to_owned());
                }
                Error::permanent(format!(
                    "{}, and the server takes {}; name an authorised key in the machine's `key`, \
                     or load one with `ssh-add`",
                    causes.join(", "),
                    Vec::from_iter(wanted.iter().map(String::from)).join(" or "),
                ))
            }
        }
    }

    /// Why the connection ended halfway.
    async fn cut_off(self) -> Error {
        let question = self.open_question();
        match self.session.await {
            Err(goodbye) if !goodbye.is_transient() => question.unwrap_or(goodbye),
            _ => Error::hung_up(),
        }
    }
}

/// The outcome of a step that the server never got to judge.
fn unchanged(wanted: &MethodSet) -> AuthResult {
    AuthResult::Failure { remaining_methods: wanted.clone(), partial_success: false }
}
