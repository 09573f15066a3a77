//! Shows the user the daemon's quote and asks for consent, before anything is rented.

use anyhow::{Result, ensure};
use dialoguer::Confirm;
use schedhost_api::requests::{PriceCap, PriceLimit, Quote, QuoteJobs, SubmitJobs};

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
    let question = if quote.rentals.is_empty() {
        "Rent when they are needed, at any price up to `max_price`?".into()
    } else {
        format!(
            "Rent these, or in their place others at up to {} times the price?",
            PriceCap::FACTOR
        )
    };
    ensure!(Confirm::new().with_prompt(question).default(false).interact()?, "nothing was rented");
    Ok(())
}
