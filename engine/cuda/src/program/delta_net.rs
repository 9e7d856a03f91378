//! Gated DeltaNet: projections, the recurrence for lone tokens and by chunks for prompts, and the output.

use pronghorn_model::{DeltaNet, OutputGate};

use super::product::{Ahead, Product};
use super::residual::{PROJECTIONS, RESULTS};
use super::{Purpose, Writer};
use crate::description::Division;
use crate::launch::{Argument, Launch, Traffic};

const SCAN_STAGES: usize = 5;
/// The positions between two writes of the state in decoding.
const PERIOD: usize = 4;

impl Writer<'_> {
    pub(super) fn write_delta_net(&mut self, layer: usize, net: &DeltaNet, input: Argument) {
        let DeltaNet { key_heads, value_heads, head_size: size, taps, .. } = *net;
        let state_bytes = 4 * value_heads * (size * size + (taps - 1 + PERIOD - 1) * 3 * size);
        let state = self.layout.state(("delta net", layer), state_bytes);
        // The narrow matrices go first, as their few blocks take the longest.
        let product = Product::of(&[&net.beta, &net.alpha, &net.qkv, &net.gate], input);
        let ahead = Some(Ahead { what: "SLOTS", start: state, size: state_bytes });
        let projected = self.project("delta net in", Product { ahead, ..product }, PROJECTIONS);

        let (output, epsilon) = (self.input("attended", value_heads * size), self.model.epsilon);
        let [convolution, decay, step_bias, norm] =
            [&net.convolution, &net.decay, &net.step_bias, &net.norm].map(|values| self.layout.vector(values));
        let launch = |kernel, label, blocks, threads| {
            (Launch::new(kernel, blocks, threads).label(label))
                .constants([("SIZE", size), ("KEY_HEADS", key_heads), ("VALUE_HEADS", value_heads), ("TAPS", taps)])
                .constants([("SILU_GATE", (net.output_gate == OutputGate::Silu).into()), ("STRIDE", projected.stride)])
                .constants([("PERIOD", PERIOD)])
                .constants([("BETA_COLUMN", projected.columns[0]), ("ALPHA_COLUMN", projected.columns[1])])
                .constants([("QKV_COLUMN", projected.columns[2]), ("GATE_COLUMN", projected.columns[3])])
                .argument("projections", projected.values)
                .argument("state", state)
                .argument("convolution", convolution)
                .argument("decay", decay)
                .argument("step_bias", step_bias)
                .argument("norm", norm)
                .argument("epsilon", epsilon)
                .argument("output", output)
        };
        if self.program.purpose == Purpose::Mixed {
            let (chunks, keys_bytes, values_bytes) =
                (Division::chunks(self.rows(), self.sequences()), 64 * size, 32 * size + 1152);
            // The last block's results have been added by now, so their room is free.
            let keys_end = chunks * key_heads * keys_bytes;
            let keys = self.layout.reserve(RESULTS, keys_end + chunks * value_heads * values_bytes);
            let scan_threads = (2 * size).min(128);
            let launches = [
                launch(
                    "delta_prepare",
                    "delta prepare",
                    [chunks, key_heads],
                    ((2 + value_heads / key_heads) * size / 4).next_multiple_of(32),
                )
                .resident(3),
                launch(
                    "delta_scan",
                    "delta scan",
                    [value_heads * 2 * size / scan_threads, self.sequences()],
                    scan_threads,
                )
                .constants([("STAGES", SCAN_STAGES)])
                .shared(SCAN_STAGES * (keys_bytes + values_bytes)),
                launch("delta_gate", "delta gate", [chunks, value_heads], size),
            ];
            for launch in launches {
                let launch = launch.constants([("KEYS_BYTES", keys_bytes), ("VALUES_BYTES", values_bytes)]);
                self.push(launch.argument("keys", keys).argument("values", Argument::Address(RESULTS, keys_end)));
            }
        }
        let traffic =
            Traffic { per_sequence: state_bytes + 4 * value_heads * size * size / PERIOD, ..Traffic::default() };
        self.push(
            launch("delta_net", "delta net", [value_heads, self.sequences()], 2 * size).resident(2).traffic(traffic),
        );
        self.leave("delta net out", &net.output, output);
    }
}
