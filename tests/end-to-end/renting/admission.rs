//! Tests that the daemon guards money and keys itself, whatever client submits.

use schedhost_api::{
    ErrorCode,
    requests::{PriceCap, PriceLimit, QuoteJobs},
};
use serde_json::json;

use super::PRICE;
use crate::{
    api::{connect, refusal, submission},
    world::assert_contains,
};

#[tokio::test]
async fn nothing_is_rented_without_consent_or_with_a_clouds_key() {
    let rig = rig!(Vast);
    rig.add_cloud("", None);
    let serve = rig.serve();
    let mut client = connect(&rig).await;

    let request = submission(&rig, &mut client, json!({ "command": "true", "cloud": "sky" })).await;
    assert_eq!(refusal(client.call(&request).await).code, ErrorCode::ConsentRequired);
    let quote = client.call(&QuoteJobs(request.batch)).await.unwrap();
    assert!(quote.needs_consent);
    let price = quote.rentals[0].price_per_hour;
    assert!(price >= PRICE);
    let PriceLimit::Caps(caps) = quote.price_limit else { panic!("the quote has no caps") };
    assert_eq!(caps[0].dollars_per_hour, price * PriceCap::FACTOR);

    // The user is asked about the caps, so they must show a `max_price` that allows more.
    let keys = json!({ "command": "true", "cloud": "sky", "max_price": 500 });
    let request = submission(&rig, &mut client, keys).await;
    let quote = client.call(&QuoteJobs(request.batch)).await.unwrap();
    let PriceLimit::Caps(caps) = quote.price_limit else { panic!("the quote has no caps") };
    assert_eq!(caps[0].dollars_per_hour, 500.0);

    let keys = json!({ "command": "true", "cloud": "sky", "secrets": "VAST_API_KEY" });
    let mut request = submission(&rig, &mut client, keys).await;
    request.consent = Some(PriceLimit::Any);
    assert_contains(&refusal(client.call(&request).await).message, &["a cloud's key never goes"]);

    assert!(rig.jobs().is_empty());
    rig.ok(&["stop"]);
    serve.finish().exits(0);
    assert_eq!(rig.request_count(rig.create_call()), 0);
}
