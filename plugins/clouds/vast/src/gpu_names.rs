//! Translates between vast.ai's GPU names and the makers' names.

use schedhost_sdk::cloud::{Fault, is_model};
use serde::Deserialize;

use crate::api::{self, Api};

const NEAREST_NAMES: usize = 3;

#[derive(Deserialize)]
struct Names {
    gpu_names: Vec<String>,
}

/// Returns vast.ai's names for a model. For an unknown model it returns the nearest names, so
/// that the host refuses their offers and suggests them.
pub fn for_model(api: Api, wanted: &str) -> Result<Vec<String>, Fault> {
    let Names { gpu_names } = api::send(api.request("GET", "v0/gpu_names/unique/"))?.read()?;
    let (named, mut others): (Vec<_>, Vec<_>) =
        gpu_names.into_iter().partition(|name| is_model(&spell_out(name), wanted));
    if !named.is_empty() {
        return Ok(named);
    }
    let bare = |name: &str| name.replace([' ', '_', '-'], "").to_lowercase();
    others.sort_by_cached_key(|name| strsim::osa_distance(&bare(name), &bare(wanted)));
    others.truncate(NEAREST_NAMES);
    Ok(others)
}

/// Expands vast.ai's abbreviations: "RTX 4070S Ti" is NVIDIA's "RTX 4070 Ti Super".
pub fn spell_out(name: &str) -> String {
    let is_number = |word: &str| word.parse::<u32>().is_ok();
    let words: Vec<_> = name.split_whitespace().collect();
    match words[..] {
        ["Q", ..] => format!("Quadro {}", words[1..].join(" ")),
        ["RTX", "PRO", number, "S"] => format!("RTX PRO {number} Server"),
        ["RTX", "PRO", number, "WS"] => format!("RTX PRO {number} Workstation"),
        [brand @ ("RTX" | "GTX"), number, "S"] => format!("{brand} {number} Super"),
        [brand @ ("RTX" | "GTX"), model, ref rest @ ..] => {
            let mut endings = [("S", "Super"), ("Ada", "Ada")].into_iter();
            let expanded = endings.find_map(|(short, long)| {
                let number = model.strip_suffix(short).filter(|number| is_number(number))?;
                Some([&[brand, number], rest, &[long]].concat().join(" "))
            });
            expanded.unwrap_or_else(|| name.into())
        }
        _ => name.into(),
    }
}

pub fn is_amd(name: &str) -> bool {
    ["Radeon", "Instinct", "RX ", "MI"].iter().any(|start| name.starts_with(start))
}
