//! Plans for machines that are not here.

use std::sync::Arc;

use pronghorn_gguf::Gguf;
use pronghorn_model::Model;
use pronghorn_placement::{Error, Placement, Preferences, Workload, estimate};
use pronghorn_synth::Shape;

const MIB: usize = 1 << 20;
/// What the plans leave to the driver, and to the host's system.
const DRIVER_MIB: usize = 400;
const SYSTEM_MIB: usize = 2048;

fn load(shape: &Shape) -> Arc<Model> {
    let file = tempfile::NamedTempFile::new().unwrap();
    shape.write_header(file.path()).unwrap();
    Model::load(&Gguf::open(file.path()).unwrap()).unwrap().into()
}

/// Its experts take 3,712 MiB, and its other weights 1,290.
fn eight_layers() -> Arc<Model> {
    let mut shape = Shape::open("qwen3.6-35b-a3b").unwrap();
    shape.keep_layers(8).unwrap();
    load(&shape)
}

fn plan(model: &Arc<Model>, card: usize, host: usize, change: fn(&mut Preferences)) -> Result<Placement, Error> {
    let mut preferences = Preferences::default();
    preferences.host_bytes = Some((host + SYSTEM_MIB) * MIB);
    change(&mut preferences);
    let placement = estimate(model, &preferences, Workload::default(), (card + DRIVER_MIB) * MIB)?.placement;
    assert!(placement.plan.total() <= card * MIB && placement.host_bytes <= host * MIB);
    Ok(placement)
}

fn says(placement: &Placement, words: &str) -> bool {
    placement.describe().iter().any(|line| line.contains(words))
}

#[test]
fn experts_leave_the_card_only_if_they_must_and_the_cache_fills_it() {
    let model = eight_layers();
    assert!(!says(&plan(&model, 6000, 8000, |_| {}).unwrap(), "expert cache"));

    let cached = plan(&model, 4000, 8000, |_| {}).unwrap();
    assert!(says(&cached, "expert cache") && !says(&cached, "never leave"));
    assert_eq!((cached.limits.slots, cached.limits.context, cached.limits.batch_tokens), (4, 32_768, 8192));
    // One more slot in each layer would take 15 MiB.
    assert!(cached.plan.total() > (4000 - 15) * MIB);

    let budgeted = plan(&model, 6000, 8000, |preferences| preferences.expert_bytes = Some(2000 * MIB)).unwrap();
    assert!(says(&budgeted, "expert cache: 1.95 GiB"), "{:?}", budgeted.describe());
}

#[test]
fn a_small_host_has_experts_fixed_on_the_card_until_neither_has_room() {
    let model = eight_layers();
    let placement = plan(&model, 4000, 3000, |_| {}).unwrap();
    assert!(says(&placement, "never leave") && placement.host_bytes > (3000 - 15) * MIB);

    let refusal = plan(&model, 2000, 2000, |_| {}).err().unwrap().to_string();
    assert!(refusal.contains("1.95 GiB of the host's memory") && refusal.contains("1.95 GiB is free"), "{refusal}");
}

#[test]
fn a_dense_model_keeps_as_few_layers_on_the_host_as_it_must() {
    let mut model = Arc::unwrap_or_clone(load(&Shape::small_dense()));
    // Each layer of 4.5 MiB is from a file of its own, as equal weights would be held once.
    model.layers = (0..40).map(|_| load(&Shape::small_dense()).layers[0].clone()).collect();
    let model = Arc::new(model);
    let on_host = |card: usize| {
        let lines = plan(&model, card, 1000, |_| {}).unwrap().describe();
        let count = |line: &String| line.strip_prefix("layers on the host: ")?.split(' ').next()?.parse().ok();
        lines.iter().find_map(count).unwrap_or(0usize)
    };
    assert_eq!(on_host(1000), 0);
    let [fewer, more] = [300, 255].map(on_host);
    assert!(fewer > 0 && (9..=11).contains(&(more - fewer)), "{fewer} and {more}");
}

#[test]
fn long_prompts_get_larger_steps_only_from_memory_that_is_to_spare() {
    let model = eight_layers();
    let steps = |card, change| {
        let placement = plan(&model, card, 8000, change).unwrap();
        (placement.usual_batch_tokens, placement.limits.batch_tokens)
    };
    assert_eq!(steps(60_000, |_| {}), (2048, 8192));
    assert_eq!(steps(8000, |_| {}), (2048, 2048));
    assert_eq!(steps(60_000, |preferences| preferences.batch_tokens = Some(1024)), (1024, 1024));
    assert_eq!(steps(60_000, |preferences| preferences.max_batch_tokens = Some(4096)), (2048, 4096));
}

#[test]
fn a_crowd_of_short_prompts_gets_larger_steps_only_if_they_add_little_memory() {
    let step = |shape: &str, slots: usize| {
        let model = load(&Shape::open(shape).unwrap());
        let workload = Workload::new(Some(slots * 1280), Some(slots), None);
        estimate(&model, &Preferences::default(), workload, 80_000 * MIB).unwrap().placement.limits.batch_tokens
    };
    assert_eq!(step("qwen3-30b-a3b", 32), 8192);
    assert_eq!(step("qwen3.6-35b-a3b", 32), 4096);

    // So few slots cannot fill a larger step.
    assert_eq!(step("qwen3-30b-a3b", 4), 4096);
    assert_eq!(step("qwen3-30b-a3b", 2), 2048);
}
