//! The draft (MTP) block against transformers, and the ways in which it is found and refused.

mod common;

use std::sync::Arc;

use common::{CPU_TOLERANCE, Fixture, GPU_TOLERANCE, LIMITS, relative_error};
use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_cuda::{CudaBackend, CudaOptions, ExpertCache};
use pronghorn_gguf::{Gguf, Metadata, TensorEntry};
use pronghorn_model::{Backend, Choice, DraftBlock, Input, Model, Output, Piece, Proposal, Step};

const HYBRIDS: [&str; 3] = ["qwen35", "qwen35moe", "qwen4exp"];
const DEPTH: usize = 3;
const PAGES: [[u32; 3]; 3] = [[0, 3, 6], [7, 4, 1], [2, 8, 5]];

type Change = fn(&mut Metadata, &mut Vec<TensorEntry>);

struct Expected {
    fixture: Fixture,
    block: Arc<DraftBlock>,
    /// Those of the tokens after which a draft is known.
    positions: Vec<usize>,
    file: Gguf,
}

impl Expected {
    fn open(name: &str) -> Self {
        let fixture = Fixture::open(name);
        let block = DraftBlock::load(&Gguf::open(common::path(&format!("mtp-{name}"))).unwrap(), &fixture.model);
        let file = Gguf::open(common::path(&format!("mtp-{name}.expected"))).unwrap();
        let positions = file.metadata().required("positions").unwrap();
        Self { fixture, block: block.unwrap().unwrap().into(), positions, file }
    }

    fn row(&self, tensor: &str, row: usize) -> Vec<f32> {
        self.file.tensor(tensor).unwrap().decode().chunks(self.fixture.model.vocabulary).nth(row).unwrap().to_vec()
    }

    /// Takes the fixture's token. The block then takes its likeliest.
    fn output(&self, piece: usize, offset: usize, position: usize) -> Output {
        let choice = Choice::Forced(self.fixture.tokens[position + 1]);
        Output { choice, ..Output::greedy(piece, offset) }
    }

    /// Each slot verifies a draft that fails after `position`, and then drafts to a depth of its own choosing.
    fn check(&self, backend: &mut dyn Backend, tolerance: f32, slots: usize) {
        let tokens = &self.fixture.tokens;
        let mut fed = vec![0; slots];
        for (index, &position) in self.positions.iter().enumerate() {
            for depth in 1..=DEPTH {
                // Slots differ in how many right and wrong guesses they verify. Depths start from one snapshot.
                let starts: Vec<_> =
                    (0..slots).map(|slot| position.saturating_sub((index + slot) % DEPTH).max(fed[slot])).collect();
                let mut snapshots = Vec::new();
                let mut inputs = Vec::new();
                for (slot, &start) in starts.iter().enumerate() {
                    self.fixture.run(backend, slot, &PAGES[slot], fed[slot]..start, &[1 + 4 * slot, 1, 9]);
                    fed[slot] = start;
                    snapshots.push(backend.snapshot(slot).unwrap());
                    let wrong = vec![tokens[position + 1] ^ 1; (start + DEPTH - position).min(slot + index % 2)];
                    inputs.push([&tokens[start..=position], &wrong].concat());
                }
                let mut step = Step::default();
                step.draft_depth = depth;
                for (slot, input) in inputs.iter().enumerate() {
                    let piece = Piece::new(Input::Tokens(input), starts[slot], slot, &PAGES[slot]);
                    step.pieces.push(piece.with_provisional(input.len() - 1));
                    step.proposals.push(Proposal::new(step.outputs.len(), vec![0; 2 * DEPTH]));
                    step.outputs
                        .extend((0..input.len()).map(|offset| self.output(slot, offset, starts[slot] + offset)));
                }
                let ticket = backend.submit(&step).unwrap();
                backend.collect(ticket).unwrap();
                let drafts = backend.take_drafts().unwrap().tokens;
                let rows: Vec<_> = (0..depth).map(|pass| self.row("logits", index * DEPTH + pass)).collect();
                for slot in 0..slots {
                    let got = backend.draft_logits(slot).unwrap();
                    let error = relative_error(&got, &rows[depth - 1]);
                    assert!(error < tolerance, "off by {error} after {position} at depth {depth} in slot {slot}");
                    assert_eq!(drafts[slot], rows.iter().map(|row| likeliest(row)).collect::<Vec<_>>());
                    for fault in ["logits_swapped", "logits_stale"].iter().filter(|_| depth == 1) {
                        assert!(relative_error(&got, &self.row(fault, index)) > 10.0 * tolerance, "{fault} would pass");
                    }
                    if depth < DEPTH {
                        backend.restore(slot, &snapshots[slot]).unwrap();
                    } else {
                        backend.take_back(slot, starts[slot] + inputs[slot].len() - (position + 1)).unwrap();
                        fed[slot] = position + 1;
                    }
                }
            }
        }
    }
}

fn likeliest(logits: &[f32]) -> u32 {
    (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32
}

#[test]
fn the_cpus_draft_block_matches_transformers() {
    for (name, slots) in HYBRIDS.into_iter().flat_map(|name| [(name, 1), (name, 3)]) {
        let expected = Expected::open(name);
        let (model, block) = (expected.fixture.model.clone().into(), Some(expected.block.clone()));
        let mut backend = CpuBackend::with_draft_block(model, block, LIMITS, CpuOptions::default()).unwrap();
        expected.check(&mut backend, CPU_TOLERANCE, slots);
    }
}

fn check_gpu(name: &str, portable: bool, slot_counts: &[usize], expert_cache: Option<ExpertCache>) {
    let expected = Expected::open(name);
    let mut options = CudaOptions::default();
    options.draft_block = Some(expected.block.clone());
    options.draft_depth = DEPTH;
    options.expert_cache = expert_cache;
    let gpu = pronghorn_placement::open_gpu(portable).unwrap();
    let mut backend = CudaBackend::with_options(gpu, expected.fixture.model.clone().into(), LIMITS, options).unwrap();
    slot_counts.iter().for_each(|&slots| expected.check(&mut backend, GPU_TOLERANCE, slots));
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpus_draft_block_matches_transformers() {
    HYBRIDS.iter().for_each(|name| check_gpu(name, false, &[1, 3], None));
}

#[test]
#[ignore = "needs a GPU"]
fn the_draft_block_matches_transformers_with_its_experts_on_the_host() {
    check_gpu("qwen4exp", false, &[1, 3], Some(ExpertCache::new(2)));
}

#[test]
#[ignore = "needs a GPU"]
fn the_portable_draft_block_matches_transformers() {
    ["qwen35", "qwen4exp"].iter().for_each(|name| check_gpu(name, true, &[2], None));
}

fn load_edited(
    trunk: &str,
    sidecar: &str,
    change: impl FnOnce(&mut Metadata, &mut Vec<TensorEntry>),
) -> Result<(), String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    common::edit(sidecar, file.path(), change);
    let block = DraftBlock::load(&Gguf::open(file.path()).unwrap(), &Fixture::open(trunk).model);
    block.map(|block| assert!(block.is_some())).map_err(|error| error.to_string())
}

#[test]
fn a_sidecar_with_no_embedding_or_head_borrows_the_trunks() {
    for name in HYBRIDS {
        let only_the_block =
            |_: &mut Metadata, tensors: &mut Vec<TensorEntry>| tensors.retain(|tensor| tensor.name.starts_with("blk."));
        assert_eq!(load_edited(name, &format!("mtp-{name}"), only_the_block), Ok(()));
    }
}

#[test]
fn a_block_that_does_not_match_its_trunk_is_refused_by_name() {
    let refusal = |trunk, change: Change| load_edited(trunk, "mtp-qwen35moe", change).unwrap_err();
    let cases: [(_, Change, _); 6] = [
        ("qwen4exp", |_, _| {}, r#"its architecture is "qwen35moe", not "qwen4exp""#),
        ("qwen35moe", |keys, _| drop(keys.insert("qwen35moe.block_count", 9u32)), "number of trunk layers is 8, not 4"),
        ("qwen35moe", |keys, _| drop(keys.insert("qwen35moe.embedding_length", 256u32)), "its width is 256, not 128"),
        ("qwen35moe", |keys, _| drop(keys.insert("qwen35moe.rope.freq_base", 5f32)), "its rotary frequencies"),
        (
            "qwen35moe",
            |_, tensors| tensors.retain(|tensor| !tensor.name.contains("hnorm")),
            "blk.4.nextn.hnorm.weight is missing",
        ),
        (
            "qwen35moe",
            |_, tensors| {
                tensors
                    .iter_mut()
                    .filter(|tensor| tensor.name == "token_embd.weight")
                    .for_each(|tensor| tensor.dims[1] = 200)
            },
            "its vocabulary is 200, not 300",
        ),
    ];
    for (trunk, change, cause) in cases {
        assert!(refusal(trunk, change).contains(cause), "{}", refusal(trunk, change));
    }
    let sidecar = Gguf::open(common::path("mtp-qwen4exp")).unwrap();
    assert_eq!(Model::load(&sidecar).err().unwrap().to_string(), "the file holds only draft blocks");
}
