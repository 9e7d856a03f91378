//! Known ways to get these architectures wrong, each made on purpose by changing the loaded model. The fixtures must
//! notice every one, or they prove nothing about it.

mod common;

use common::{CPU_TOLERANCE, Fixture, LIMITS};
use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_gguf::Gguf;
use pronghorn_model::{Attention, DeltaNet, Entry, FeedForward, Mixer, Model, Ngram, OutputGate};

fn each_attention(model: &mut Model, change: fn(&mut Attention)) {
    model.layers.iter_mut().for_each(|layer| {
        if let Mixer::Attention(attention) = &mut layer.mixer {
            change(attention)
        }
    });
}

fn each_net(model: &mut Model, change: fn(&mut DeltaNet)) {
    model.layers.iter_mut().for_each(|layer| {
        if let Mixer::DeltaNet(net) = &mut layer.mixer {
            change(net)
        }
    });
}

fn ngram(model: &mut Model) -> &mut Ngram {
    model.layers.iter_mut().find_map(|layer| layer.ngram.as_mut()).unwrap()
}

fn set_budget(attention: &mut Attention, change: fn(usize) -> usize) {
    attention.indexer.iter_mut().for_each(|indexer| indexer.budget = change(indexer.budget));
}

type Fault = (&'static str, &'static str, fn(&mut Model));

const FAULTS: &[Fault] = &[
    ("dense attention for sparse", "qwen4exp", |model| each_attention(model, |attention| attention.indexer = None)),
    ("a block of the budget spent on the tail", "qwen4exp", |model| {
        each_attention(model, |layer| set_budget(layer, |blocks| blocks - 1))
    }),
    ("a budget of blocks, not tokens", "qwen4exp", |model| {
        each_attention(model, |layer| set_budget(layer, |blocks| 4 * blocks))
    }),
    ("1 added to a norm again", "qwen35", |model| {
        let Entry::Norm(weights) = &mut model.layers[1].mixer_entry else { panic!() };
        weights.iter_mut().for_each(|weight| *weight += 1.0);
    }),
    ("1 added to DeltaNet's norm", "qwen35", |model| {
        each_net(model, |net| net.norm.iter_mut().for_each(|weight| *weight += 1.0))
    }),
    ("the decay exponentiated again", "qwen35", |model| {
        each_net(model, |net| net.decay.iter_mut().for_each(|rate| *rate = -rate.exp()))
    }),
    ("silu for the sigmoid gate", "qwen4exp", |model| each_net(model, |net| net.output_gate = OutputGate::Silu)),
    ("sigmoid for the silu gate", "qwen35moe", |model| each_net(model, |net| net.output_gate = OutputGate::Sigmoid)),
    ("alpha and beta swapped", "qwen35", |model| each_net(model, |net| std::mem::swap(&mut net.alpha, &mut net.beta))),
    ("the taps reversed", "qwen35", |model| {
        each_net(model, |net| net.convolution.chunks_mut(4).for_each(<[f32]>::reverse))
    }),
    ("neighbours rotated", "qwen3", |model| model.rotation.neighbours = true),
    ("halves rotated", "llama", |model| model.rotation.neighbours = false),
    ("the exponent divided by the head size", "qwen35", |model| {
        model.rotation.frequencies.iter_mut().for_each(|f| *f = f.powf(0.25))
    }),
    ("partners half a head apart", "qwen35", |model| model.rotation.frequencies.resize(32, 0.0)),
    ("multipliers cut to 32 bits", "qwen4exp", |model| {
        ngram(model).multipliers.iter_mut().for_each(|factor| *factor &= 0xffff_ffff)
    }),
    ("history padded with 0", "qwen4exp", |model| ngram(model).end_of_text = 0),
    ("the end of a turn for the end of text", "qwen4exp", |model| ngram(model).end_of_text += 2),
    ("the n-gram convolution's first tap lost", "qwen4exp", |model| {
        ngram(model).convolution.chunks_mut(4).for_each(|taps| taps[0] = 0.0)
    }),
    ("no shared expert", "qwen35moe", |model| {
        let FeedForward::Experts(experts) = &mut model.layers[3].feed else { panic!() };
        experts.shared = None;
    }),
    ("one block too many", "qwen35moe", |model| model.layers.push(model.layers[3].clone())),
];

#[test]
fn every_planted_fault_shows_in_the_logits() {
    for (fault, name, plant) in FAULTS {
        let mut fixture = Fixture::open(name);
        plant(&mut fixture.model);
        let mut backend = CpuBackend::new(fixture.model.clone().into(), LIMITS, CpuOptions::default()).unwrap();
        let error = fixture.run(&mut backend, 0, &[0, 1, 2], 0..fixture.tokens.len(), &[LIMITS.batch_tokens]);
        assert!(error > 10.0 * CPU_TOLERANCE, "{fault} moves the logits by only {error}");
    }
}

#[test]
fn the_published_hash_constants_give_the_known_rows() {
    const END: u32 = 248_044;
    let mut model = Model::load(&Gguf::open(common::path("qwen4exp")).unwrap()).unwrap();
    let ngram = ngram(&mut model);
    let primes = (20_000_000u64..).filter(|number| (2..=number.isqrt()).all(|factor| number % factor != 0));
    ngram.head_ranges =
        primes.take(16).scan(0, |end, size| Some((std::mem::replace(end, *end + size), size))).collect();
    (ngram.multipliers, ngram.end_of_text) = (vec![23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071], END);
    let rows = |recent: &[u32]| [0, 7, 8, 15].map(|head| ngram.rows(recent)[head]);
    assert_eq!(rows(&[9707]), [16_410_909, 152_932_897, 169_641_436, 300_984_276]);
    assert_eq!(rows(&[9707, END, 5]), rows(&[9707]));
    assert_eq!(rows(&[1879, 11, 9707]), [6_380_558, 148_942_556, 164_226_950, 312_121_804]);
}
