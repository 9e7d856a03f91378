//! The GPU's sampler against the host's, on the GPU's own logits.

use std::sync::Arc;

use anyhow::{Result, ensure};
use pronghorn_cuda::{CudaBackend, Gpu, TablePlace};
use pronghorn_gguf::Random;
use pronghorn_model::{Backend, Batch, Choice, Limits, LogitEdit, Mask, Output, PAGE_TOKENS, Sampling, Sequence, draw};
use pronghorn_synth::Shape;

use super::synthesize;

const OUTPUTS: usize = 64;

pub fn run(gpu: Gpu) -> Result<String> {
    let mut shape = Shape::small_dense();
    shape.set_vocabulary(20_011)?;
    let limits = Limits { slots: 1, pages: 1, batch_tokens: 2, batch_outputs: OUTPUTS, context: PAGE_TOKENS };
    let model = Arc::new(synthesize(&shape)?);
    let mut gpu = CudaBackend::new(gpu, model.clone(), limits, TablePlace::Device)?;
    let mut random = Random::new(3);
    let mut output = |index: usize| {
        let mut pick = |choices: &[f32]| choices[random.below(choices.len())];
        let sampling = Sampling {
            temperature: pick(&[0.0, 0.3, 1.0, 5.0, 5.0]),
            top_k: pick(&[0.0, 0.0, 1.0, 40.0, 40.0, 3000.0]) as usize,
            top_p: pick(&[1.0, 0.95, 0.5, 0.0]),
            min_p: pick(&[0.0, 0.0, 0.05]),
        };
        let edit = |token| LogitEdit { token, bias: pick(&[0.0, 3.0, f32::NEG_INFINITY]), repeat: 1.3, penalty: 0.5 };
        let edits = (0..model.vocabulary as u32).step_by(3).take(index % 3 * 4000).map(edit).collect();
        let choice = if index % 16 == 5 {
            Choice::Forced(77)
        } else {
            let words: Vec<_> = (0..model.vocabulary / 32).map(|_| (random.bits() & random.bits()) as u32).collect();
            let allowed =
                (index % 5 < 2).then(|| Mask::new(model.vocabulary, &words[..words.len() >> (index % 5 * 6)]));
            Choice::Sample { sampling, seed: random.bits(), edits, allowed }
        };
        Output { sequence: 0, offset: index % 2, choice, logprobs: [None, Some(0), Some(3), Some(20)][random.below(4)] }
    };
    let sequence = Sequence { tokens: &[5, 300], position: 0, slot: 0, pages: &[0] };
    let batch = Batch { sequences: vec![sequence], outputs: (0..OUTPUTS).map(&mut output).collect() };
    for (index, got) in gpu.step(&batch)?.into_iter().enumerate() {
        let expected = draw(&gpu.logits(index)?, &batch.outputs[index]);
        let [a, b] = [&got, &expected].map(|draw| [vec![(draw.token, draw.logprob)], draw.top.clone()].concat());
        let same = a.len() == b.len() && a.iter().zip(&b).all(|(a, b)| a.0 == b.0 && (a.1 - b.1).abs() < 1e-3);
        ensure!(same, "sample {index} is {got:?}, but the host's is {expected:?}");
    }
    Ok(format!("{OUTPUTS} samples equal the host's"))
}
