//! Gated DeltaNet: projections, the recurrence by chunks for prompts and token by token for decoding, and the output.

use pronghorn_model::{DeltaNet, OutputGate};

use super::ProgramKind;
use super::builder::Builder;
use super::matmul::{Activations, Matmul, Prefetch};
use crate::descriptor::max_chunks;
use crate::launch::{Launch, Traffic};
use crate::layout::SlotSection;
use crate::scratch;
use crate::slots::{FOLD_PERIOD, log_entries};

const SCAN_STAGES: usize = 5;
/// The state takes most of a thread's registers.
const DECODE_RESIDENT_BLOCKS: usize = 2;
/// A head's state starts on a cache line.
const LINE_FLOATS: usize = 32;
/// Of `Values` in kernels/delta_chunk.cuh, beside the values themselves.
const SOLVER_BYTES: usize = 1152;

impl Builder<'_> {
    pub fn add_delta_net(&mut self, layer: usize, net: &DeltaNet, input: Activations) {
        let DeltaNet { key_heads, value_heads, head_size: size, taps, .. } = *net;
        // The layout of kernels/delta.cuh. An update is a key, the deltas and a decay that is padded to 16 bytes.
        let history = taps - 1 + self.max_provisional();
        let log_entries = log_entries(self.max_provisional());
        let head_floats =
            (size * size + history * 3 * size + log_entries * (2 * size + 4)).next_multiple_of(LINE_FLOATS);
        let state_bytes = size_of::<f32>() * value_heads * head_floats;
        let state = self.layout.state(SlotSection::DeltaNet(layer), state_bytes);

        // The narrow matrices go first, as their few blocks take the longest.
        let projections = Matmul::of(&[&net.beta, &net.alpha, &net.qkv, &net.gate], input);
        let prefetch = Some(Prefetch { what: "SLOTS", start: state, size: state_bytes });
        let projected = self.project_for_mixer("delta net in", Matmul { prefetch, ..projections });

        let output = self.activations(scratch::NORMED, value_heads * size);
        let epsilon = self.model.epsilon;
        let is_grouped = self.model.groups_value_heads();
        let [convolution, decay, step_bias, norm] =
            [&net.convolution, &net.decay, &net.step_bias, &net.norm].map(|values| self.layout.vector(values));
        let launch = |kernel, blocks, threads| {
            Launch::new(kernel, blocks, threads)
                .constants([("SIZE", size), ("KEY_HEADS", key_heads), ("VALUE_HEADS", value_heads), ("TAPS", taps)])
                .constants([("SILU_GATE", (net.output_gate == OutputGate::Silu).into()), ("STRIDE", projected.stride)])
                .constants([("GROUPED", is_grouped.into())])
                .constants([("HISTORY", history), ("LOG_ENTRIES", log_entries), ("HEAD_QUADS", head_floats / 4)])
                .constants([("BETA_COLUMN", projected.columns[0]), ("ALPHA_COLUMN", projected.columns[1])])
                .constants([("QKV_COLUMN", projected.columns[2]), ("GATE_COLUMN", projected.columns[3])])
                .switch("HALF_PROJECTIONS", projected.are_halves)
                .argument("projections", projected.values)
                .argument("state", state)
                .argument("convolution", convolution)
                .argument("decay", decay)
                .argument("step_bias", step_bias)
                .argument("norm", norm)
                .argument("epsilon", epsilon)
                .argument("output", output.address)
        };
        let has_prompts = self.kind == ProgramKind::Mixed;
        let matrix_bytes = size_of::<f32>() * value_heads * size * size;
        let fits_one_wave = value_heads * self.pieces() <= DECODE_RESIDENT_BLOCKS * self.card.multiprocessors;
        let decode = launch("delta_decode", [value_heads, self.pieces()], 2 * size)
            .constants([("TOKENS", self.piece_tokens()), ("FOLLOWS_SCAN", has_prompts.into())])
            .constants([("BLOCKS_AHEAD", if fits_one_wave { 0 } else { self.card.multiprocessors })])
            .resident(DECODE_RESIDENT_BLOCKS)
            .traffic(Traffic { per_sequence: state_bytes + matrix_bytes / FOLD_PERIOD, ..Traffic::default() });
        if has_prompts {
            let [prepare, scan, gate] = self.chunked_recurrence(net, launch);
            [prepare, scan, decode, gate].into_iter().for_each(|launch| self.push(launch));
        } else {
            self.push(decode);
        }
        self.end_mixer("delta net out", &net.output, output);
    }

    /// The kernels of kernels/delta_chunk.cuh. `launch` starts each from its name, blocks and threads.
    fn chunked_recurrence(
        &mut self,
        net: &DeltaNet,
        launch: impl Fn(&'static str, [usize; 2], usize) -> Launch,
    ) -> [Launch; 3] {
        let DeltaNet { key_heads, value_heads, head_size: size, .. } = *net;
        let chunks = max_chunks(self.rows, self.pieces());
        let keys_bytes = 64 * size;
        let values_bytes = 32 * size + SOLVER_BYTES;
        let keys_end = chunks * key_heads * keys_bytes;
        let keys = self.borrow_results(keys_end + chunks * value_heads * values_bytes);

        let prepare_threads = ((2 + value_heads / key_heads) * size / 4).next_multiple_of(32);
        let scan_threads = (2 * size).min(128);
        let launches = [
            launch("delta_prepare", [chunks, key_heads], prepare_threads).resident(3),
            launch("delta_scan", [value_heads * 2 * size / scan_threads, self.pieces()], scan_threads)
                .constants([("STAGES", SCAN_STAGES)])
                .shared(SCAN_STAGES * (keys_bytes + values_bytes)),
            launch("delta_gate", [chunks, value_heads], size),
        ];
        launches.map(|launch| {
            let launch = launch.constants([("KEYS_BYTES", keys_bytes), ("VALUES_BYTES", values_bytes)]);
            launch.argument("keys", keys).argument("values", keys.offset_by(keys_end))
        })
    }
}
