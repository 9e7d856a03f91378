//! The n-gram embedding: hash and gather, projections, the gate, and the convolution.

use pronghorn_model::Ngram;

use super::Writer;
use super::product::Product;
use super::residual::PROJECTIONS;
use crate::launch::{Launch, Region};

/// The room for token ids at the start of the block's state.
pub const ID_WORDS: usize = 32;

impl Writer<'_> {
    pub(super) fn write_ngram(&mut self, ngram: &Ngram) {
        let (width, streams, heads) = (self.model.width, self.model.streams, ngram.head_ranges.len());
        // Wanted only for completing the residual: the gate normalises it again, in f32.
        self.normalise(&ngram.query_norm);
        let state = self.layout.state(("n-gram", 0), 4 * (ID_WORDS + ngram.reach() * streams * width));
        let gathered = self.input("mixed", ngram.key.columns());
        let launch = Launch::new("ngram_gather", [self.rows(), heads], 32)
            .constants([("SIZE", ngram.size()), ("HEADS", heads), ("ROW_WIDTH", ngram.table.columns())])
            .define("END_OF_TEXT", format!("{}u", ngram.end_of_text))
            .define("Format", ngram.table.format().name())
            .array("multipliers", ngram.multipliers.iter().copied())
            .array("first_rows", ngram.head_ranges.iter().map(|range| range.0))
            .array("row_counts", ngram.head_ranges.iter().map(|range| range.1))
            .argument("rows", self.layout.reserve(Region::NgramTable, ngram.table.total_bytes()))
            .argument("table", self.layout.table(ngram.table.format()))
            .argument("scale", ngram.table_scale)
            .argument("state", state)
            .argument("gathered", gathered);
        self.push(launch);

        let projected = self.project("n-gram in", Product::of(&[&ngram.key, &ngram.value], gathered), PROJECTIONS);
        let launch = Launch::new("ngram_gate", [self.rows(), streams], 512)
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

        let threads = if self.program.purpose == super::Purpose::Decode { 32 } else { 256 };
        let launch = Launch::new("ngram_convolve", [streams * width / 32, self.sequences()], threads)
            .constants([("CHANNELS", streams * width), ("STRIDE", projected.stride), ("ID_WORDS", ID_WORDS)])
            .constants([("SIZE", ngram.size()), ("TAPS", ngram.taps)])
            .argument("projections", projected.values)
            .argument("residual", self.residual())
            .argument("convolution", self.layout.vector(&ngram.convolution))
            .argument("state", state);
        self.push(launch);
    }
}
