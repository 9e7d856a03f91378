//! How the attention cache stores keys and values.
//!
//! A quantised head is first rotated by a Hadamard matrix, which spreads its outliers over all its values. The matrix is
//! orthogonal and its own inverse. So rotating the queries too keeps the scores, and rotating a result undoes the values'.

use std::fmt;

use crate::Model;

/// The values of a head that share a scale in a quantised cache.
pub const CACHE_RUN: usize = 32;
/// Values are rotated in spans of at most this, as in llama.cpp.
const MAX_VALUE_ROTATION: usize = 64;

#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheType {
    #[default]
    F16,
    /// A run is an f16 scale and integers from −127 to 127.
    Q8_0,
    /// A run is an f16 scale and integers from −8 to 7, of which its largest value in magnitude has −8.
    Q4_0,
}

impl CacheType {
    pub const ALL: &[Self] = &[Self::F16, Self::Q8_0, Self::Q4_0];

    pub fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
        }
    }

    /// Of a value, without its share of a scale.
    pub fn bits(self) -> usize {
        match self {
            Self::F16 => 16,
            Self::Q8_0 => 8,
            Self::Q4_0 => 4,
        }
    }

    pub fn is_quantised(self) -> bool {
        self != Self::F16
    }

    /// How many scales this many values have.
    pub fn scales(self, values: usize) -> usize {
        if self.is_quantised() { values / CACHE_RUN } else { 0 }
    }

    /// With the scales.
    pub fn bytes(self, values: usize) -> usize {
        values * self.bits() / 8 + size_of::<u16>() * self.scales(values)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheTypes {
    pub keys: CacheType,
    pub values: CacheType,
}

impl CacheTypes {
    pub fn new(keys: CacheType, values: CacheType) -> Self {
        Self { keys, values }
    }

    pub fn is_quantised(self) -> bool {
        self.keys.is_quantised() || self.values.is_quantised()
    }

    /// The type of a sparse-attention indexer's keys. They choose what attention sees, so they never have under 8 bits.
    /// If they are quantised, they are rotated as other keys are.
    pub fn index_keys(self) -> CacheType {
        if self.keys.is_quantised() { CacheType::Q8_0 } else { CacheType::F16 }
    }

    /// Says why the model cannot have such a cache, if it cannot.
    pub fn check(self, model: &Model) -> Result<(), String> {
        let indexers = model.attention_layers().filter_map(|attention| attention.indexer.as_ref());
        let index_sizes = indexers.filter(|_| self.keys.is_quantised()).map(|indexer| indexer.head_size);
        let mut sizes = model.attention_layers().map(|attention| attention.head_size).chain(index_sizes);
        match sizes.find(|size| self.is_quantised() && !size.is_multiple_of(CACHE_RUN)) {
            Some(size) => Err(format!("a {self} cache needs heads of a multiple of {CACHE_RUN}, and these are {size}")),
            None => Ok(()),
        }
    }

    /// The size of the Hadamard matrix for a head's keys, and for its values. It is 1 where there is no rotation.
    pub fn rotations(self, head_size: usize) -> [usize; 2] {
        let largest = 1 << head_size.trailing_zeros();
        let sides = [(self.keys, largest), (self.values, MAX_VALUE_ROTATION.min(largest))];
        sides.map(|(cache_type, size)| if cache_type.is_quantised() { size } else { 1 })
    }
}

/// One name, or that of the keys and that of the values.
impl fmt::Display for CacheTypes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.keys == self.values {
            true => out.write_str(self.keys.name()),
            false => write!(out, "{}/{}", self.keys.name(), self.values.name()),
        }
    }
}
