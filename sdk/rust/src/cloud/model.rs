//! GPU models, as users type them and as providers name them.

/// Words that make another card of a model.
const VARIANTS: [&str; 4] = ["ti", "super", "ada", "laptop"];

/// Whether `wanted` names `model`, by the host's own rule. Case and spacing do not matter:
/// `RTX_3090` names "NVIDIA GeForce RTX 3090" but not "RTX 3090 Ti", and `A10` names no A100.
pub fn is_model(model: &str, wanted: &str) -> bool {
    let (model, wanted) = (words(model), words(wanted));
    let mut rest = model.iter();
    wanted.iter().all(|word| rest.any(|known| known == word))
        && model.iter().all(|word| !VARIANTS.contains(&word.as_str()) || wanted.contains(word))
}

/// Its runs of letters and of digits, in lower case.
fn words(name: &str) -> Vec<String> {
    let characters: Vec<_> = name.chars().collect();
    let kind = |character: &char| (character.is_alphabetic(), character.is_numeric());
    let runs = characters.chunk_by(|a, b| kind(a) == kind(b));
    let runs = runs.filter(|run| run[0].is_alphanumeric());
    runs.map(|run| run.iter().flat_map(|character| character.to_lowercase()).collect()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spelling_is_free_but_the_card_is_not() {
        for wanted in ["RTX_3090", "rtx3090", "3090"] {
            assert!(is_model("NVIDIA GeForce RTX 3090", wanted));
            assert!(!is_model("RTX 3090 Ti", wanted));
        }
        assert!(is_model("A100 SXM4", "a100"));
        assert!(!is_model("A100 SXM4", "A10"));
        assert!(!is_model("L40S", "L4"));
    }
}
