//! The n-gram embedding: hash and gather, projections, the gate, and the convolution.

use pronghorn_model::Ngram;

use super::builder::Builder;
use super::matmul::Matmul;
use super::{GatherSource, ProgramKind};
use crate::launch::{Argument, Launch, Region};
use crate::layout::SlotSection;
use crate::scratch;

/// The last token ids, which a slot keeps by position. They must cover the longest n-gram and what can be taken back.
const ID_RING: usize = 64;
pub const MAX_NGRAM_SIZE: usize = 32;

/// As in kernels/ngram_gather.cu.
enum Role {
    Whole,
    Requesting,
    Receiving,
}

impl Builder<'_> {
    /// `launch` lacks only its role and where the rows are.
    fn gather_rows(&mut self, ngram: &Ngram, launch: Launch) {
        let complete = |role: Role, [requests, rows]: [Argument; 2]| {
            launch.clone().constants([("ROLE", role as usize)]).argument("requests", requests).argument("rows", rows)
        };
        if !self.layout.unpinned.table {
            let table = self.layout.reserve(Region::NgramTable, ngram.table.total_bytes());
            return self.push(complete(Role::Whole, [Argument::NULL, table]));
        }
        let (rows, row_bytes) = (self.rows * ngram.head_ranges.len(), ngram.table.row_bytes());
        let bounce = self.layout.reserve_bounce(rows, rows * row_bytes);
        self.push(complete(Role::Requesting, bounce));
        self.gather_on_host(GatherSource::NgramTable, row_bytes, 0..rows);
        self.push(complete(Role::Receiving, bounce));
    }

    pub fn add_ngram(&mut self, ngram: &Ngram) {
        let (width, streams, heads) = (self.model.width, self.model.streams, ngram.head_ranges.len());
        // Wanted only for completing the residual: the gate normalises it again, in f32.
        self.add_norm(&ngram.query_norm);
        let history = ngram.reach() + self.max_provisional();
        let state = self.layout.state(SlotSection::Ngram, size_of::<f32>() * (ID_RING + history * streams * width));
        let gathered = self.activations(scratch::MIXED, ngram.key.columns());
        let launch = Launch::new("ngram_gather", [self.rows, heads], 32)
            .constants([("SIZE", ngram.size()), ("HEADS", heads), ("ROW_WIDTH", ngram.table.columns())])
            .constants([("ID_RING", ID_RING)])
            .define("END_OF_TEXT", format!("{}u", ngram.end_of_text))
            .define("Format", ngram.table.any_format().name())
            .array("multipliers", ngram.multipliers.iter().copied())
            .array("first_rows", ngram.head_ranges.iter().map(|range| range.0))
            .array("row_counts", ngram.head_ranges.iter().map(|range| range.1))
            .argument("table", self.layout.table(ngram.table.any_format()))
            .argument("scale", ngram.table_scale * ngram.table.scales().map_or(1.0, |scales| scales[0]))
            .argument("state", state)
            .argument("gathered", gathered.address);
        self.gather_rows(ngram, launch);

        let projected =
            self.project("n-gram in", Matmul::of(&[&ngram.key, &ngram.value], gathered), scratch::PROJECTIONS);
        let launch = Launch::new("ngram_gate", [self.rows, streams], 512)
            .constants([
                ("WIDTH", width),
                ("STREAMS", streams),
                ("STRIDE", projected.stride),
                ("VALUE_COLUMN", projected.columns[1]),
            ])
            .argument("projections", projected.values)
            .argument("residual", self.residual())
            .argument("key_norm", self.layout.vector(&ngram.key_norm))
            .argument("query_norm", self.layout.vector(&ngram.query_norm))
            .argument("convolution_norm", self.layout.vector(&ngram.convolution_norm))
            .argument("epsilon", self.model.epsilon);
        self.push(launch);

        let warps = if self.kind == ProgramKind::Mixed { 8 } else { self.piece_tokens().min(8) };
        let launch = Launch::new("ngram_convolve", [streams * width / 32, self.pieces()], 32 * warps)
            .constants([("CHANNELS", streams * width), ("STRIDE", projected.stride), ("ID_RING", ID_RING)])
            .constants([("SIZE", ngram.size()), ("TAPS", ngram.taps), ("HISTORY", history)])
            .argument("projections", projected.values)
            .argument("residual", self.residual())
            .argument("convolution", self.layout.vector(&ngram.convolution))
            .argument("state", state);
        self.push(launch);
    }
}
