//! Tests how tensors are matched across files that use wrapper prefixes or tied tensors.

use crate::fixtures::*;

fn named(name: &str, value: f64) -> Contents {
    model([(name, f32s(&[value]))])
}

#[test]
fn wrapper_prefixes_are_removed_as_far_as_needed() {
    for (first, second, clean) in [
        ("_orig_mod.a.w", "a._orig_mod.w", "a.w"),
        ("module._orig_mod.module.w", "w", "w"),
        ("module.w", "module.module.w", "module.w"),
        ("module.w", "module.w", "module.w"),
        ("my_orig_mod.w", "_orig_mod.my_orig_mod.w", "my_orig_mod.w"),
    ] {
        assert_eq!(
            even_average([named(first, 1.0), named(second, 3.0)]).unwrap(),
            named(clean, 2.0)
        );
    }
}

#[test]
fn a_prefix_on_only_some_tensors_is_part_of_their_names() {
    let input = |name| model([(name, f32s(&[1.0])), ("b", f32s(&[1.0]))]);
    assert_contains(
        even_average([input("a"), input("module.a")]).unwrap_err(),
        r#"tensor "a" is missing"#,
    );
}

#[test]
fn names_that_collide_are_refused() {
    let input = model([("w", f32s(&[1.0])), ("_orig_mod.w", f32s(&[2.0]))]);
    assert_contains(even_average([input]).unwrap_err(), r#"file0: tensors "_orig_mod.w" and "w""#);
    let input = named("w", 1.0).with_metadata("_orig_mod.w", "w");
    assert_contains(even_average([input]).unwrap_err(), r#"file0: tensors "w" and "_orig_mod.w""#);
}

#[test]
fn tied_tensors_match_whichever_name_was_stored() {
    let mean = even_average([
        named("module.embed", 1.0)
            .with_metadata("module.head", "module.embed")
            .with_metadata("format", "pt"),
        named("_orig_mod.head", 2.0).with_metadata("_orig_mod.embed", "_orig_mod.head"),
        named("head", 3.0).with_metadata("format", "np"),
        named("third", 6.0).with_metadata("embed", "third").with_metadata("head", "third"),
    ]);
    assert_eq!(
        mean.unwrap(),
        named("embed", 3.0).with_metadata("head", "embed").with_metadata("format", "pt")
    );
}

#[test]
fn a_tied_model_does_not_match_an_untied_one() {
    let tied = named("head", 1.0).with_metadata("embed", "head");
    let untied = model([("embed", f32s(&[1.0])), ("head", f32s(&[2.0]))]);
    assert_contains(
        even_average([untied.clone(), tied.clone()]).unwrap_err(),
        r#""embed" is missing"#,
    );
    assert_contains(
        even_average([tied, untied]).unwrap_err(),
        r#""embed" is not part of the model"#,
    );
}
