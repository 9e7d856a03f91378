//! Byte offsets into the published n-gram table pass 32 bits, and a wrong row still looks like a row.

use std::sync::Arc;

use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_cuda::{CudaBackend, Gpu, TablePlace};
use pronghorn_gguf::Gguf;
use pronghorn_model::{Backend, Batch, FeedForward, Limits, Model, Output, Sequence};
use pronghorn_synth::{Recipe, Shape};

#[test]
#[ignore = "needs a GPU, and 6 GB in the temporary folder"]
fn rows_past_4_gib_are_gathered_on_the_card_and_from_the_host() {
    let (mut shape, file) = (Shape::open("qwen3.8-flash-next").unwrap(), tempfile::NamedTempFile::new().unwrap());
    shape.keep_layers(4).unwrap();
    shape.set_experts(10).unwrap();
    shape.set_vocabulary(2000).unwrap();
    shape.set_ngram_rows(60_000_000).unwrap();
    shape.write(file.path(), Recipe { seed: 0, sensitive: true }).unwrap();
    let model = Arc::new(Model::load(&Gguf::open(file.path()).unwrap()).unwrap());
    let ngram = model.ngram().unwrap();
    assert!(ngram.head_ranges[13].0 as usize * ngram.table.row_bytes() > 1 << 32);
    // With every expert in use there are no near ties, so the tolerance can be tight.
    assert!(matches!(&model.layers[0].feed, FeedForward::Experts(experts) if experts.used == experts.router.rows()));

    let limits = Limits { slots: 1, pages: 1, batch_tokens: 8, batch_outputs: 1, context: 64 };
    let logits = |backend: &mut dyn Backend| {
        let sequence = Sequence { tokens: &[5, 1700, 33, 912, 4], position: 0, slot: 0, pages: &[0] };
        backend.step(&Batch { sequences: vec![sequence], outputs: vec![Output::greedy(0, 4)] }).unwrap();
        backend.logits(0).unwrap()
    };
    let mut options = CpuOptions::default();
    options.exact = true;
    let expected = logits(&mut CpuBackend::new(model.clone(), limits, options).unwrap());
    for place in [TablePlace::Device, TablePlace::Host] {
        let got = logits(&mut CudaBackend::new(Gpu::open().unwrap(), model.clone(), limits, place).unwrap());
        let off: f32 = got.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (off / expected.iter().map(|b| b * b).sum::<f32>()).sqrt();
        assert!(error < 0.01, "{place:?}: {error}");
    }
}
