//! Gated DeltaNet: projections, one kernel for the convolution, the recurrence and the gate, and the output.

use pronghorn_model::{DeltaNet, OutputGate};

use super::residual::PROJECTIONS;
use super::{Purpose, Writer};
use crate::launch::{Argument, Launch, Traffic};

impl Writer<'_> {
    pub(super) fn write_delta_net(&mut self, layer: usize, net: &DeltaNet, input: Argument) {
        let DeltaNet { key_heads, value_heads, head_size: size, taps, .. } = *net;
        // The narrow matrices go first, as their few blocks take the longest.
        let projected =
            self.project("delta net in", &[&net.beta, &net.alpha, &net.qkv, &net.gate], input, PROJECTIONS, false);
        let chunk = if self.program.purpose == Purpose::Decode { 1 } else { 16 };
        let state_bytes = 4 * value_heads * (size * size + (taps - 1) * 3 * size);
        let output = self.per_row("attended", 2 * value_heads * size);
        let launch = Launch::new("delta_net", [value_heads, self.sequences()], 2 * size)
            .label("delta net")
            .resident(if chunk == 1 { 2 } else { 1 })
            .traffic(Traffic { per_sequence: 2 * state_bytes, ..Traffic::default() })
            .shared(4 * (3 * size * (2 * chunk + 2 * taps - 1) + chunk * (size + 2)))
            .constants([("SIZE", size), ("KEY_HEADS", key_heads), ("VALUE_HEADS", value_heads), ("TAPS", taps)])
            .constants([("CHUNK", chunk), ("SILU_GATE", (net.output_gate == OutputGate::Silu).into())])
            .constants([("BETA_COLUMN", projected.columns[0]), ("ALPHA_COLUMN", projected.columns[1])])
            .constants([("QKV_COLUMN", projected.columns[2]), ("GATE_COLUMN", projected.columns[3])])
            .constants([("STRIDE", projected.stride)])
            .argument("projections", projected.values)
            .argument("state", self.layout.state(("delta net", layer), state_bytes))
            .argument("convolution", self.layout.vector(&net.convolution))
            .argument("decay", self.layout.vector(&net.decay))
            .argument("step_bias", self.layout.vector(&net.step_bias))
            .argument("norm", self.layout.vector(&net.norm))
            .argument("epsilon", self.model.epsilon)
            .argument("output", output);
        self.push(launch);
        self.leave("delta net out", &net.output, output);
    }
}
