//! Shows the user the daemon's quote and asks for consent, before anything is rented.

use anyhow::{Result, ensure};
use dialoguer::Confirm;
use schedhost_api::requests::{PriceLimit, Quote, QuoteJobs, SubmitJobs};
use schedhost_core::dollars;

use crate::{
    output::{
        rentals,
        terminal::{self, sanitize, say, warn},
    },
    session::Session,
};

/// Whether a command may ask the user questions.
#[derive(Clone, Copy, PartialEq)]
pub enum Prompts {
    Allowed,
    /// The user has agreed in advance, at any price that the jobs allow.
    Skipped,
}

/// Adds the user's consent to the request. Fails if the jobs could rent nothing, or if the user
/// declines.
pub async fn approve(
    session: &mut Session,
    request: &mut SubmitJobs,
    prompts: Prompts,
) -> Result<()> {
    let quote = session.call(&QuoteJobs(request.batch.clone())).await?;
    show(&quote);
    request.without_optional_gpus = quote.without_optional_gpus;
    if prompts == Prompts::Skipped {
        request.consent = Some(PriceLimit::Any);
    } else if quote.needs_consent {
        if quote.price_limit != PriceLimit::Free {
            ask(&quote)?;
        }
        request.consent = Some(quote.price_limit);
    }
    Ok(())
}

fn show(quote: &Quote) {
    if quote.without_optional_gpus {
        say("No GPU is on offer, so it runs on CPUs.");
    }
    if quote.price_limit != PriceLimit::Free {
        if !quote.rentals.is_empty() {
            say(format_args!("The plan is to rent:\n{}", rentals::plan_table(&quote.rentals)));
        }
        say(quote.notes.join("\n"));
    }
    for warning in &quote.warnings {
        warn(sanitize(warning));
    }
}

fn ask(quote: &Quote) -> Result<()> {
    ensure!(
        terminal::is_interactive(),
        "nothing was rented; add --yes to agree to this, or set `total` in schedhost.toml's [budget]"
    );
    let question = question(&quote.price_limit);
    ensure!(Confirm::new().with_prompt(question).default(false).interact()?, "nothing was rented");
    Ok(())
}

/// Returns the question, which names the highest price that the answer allows.
fn question(limit: &PriceLimit) -> String {
    let highest = match limit {
        PriceLimit::Caps(caps) => caps.iter().map(|cap| cap.dollars_per_hour).reduce(f64::max),
        PriceLimit::Free | PriceLimit::Any => None,
    };
    match highest {
        Some(price) => {
            format!(
                "Rent these, or in their place others at up to {} an hour each?",
                dollars(price)
            )
        }
        None => "Rent when they are needed, at any price unless the job has a `max_price`?".into(),
    }
}
