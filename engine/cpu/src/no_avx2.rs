//! Stands for the AVX2 kernels on other processors, where they are never found.

use pronghorn_gguf::Format;

use crate::rounded::Tile;

#[derive(Clone, Copy)]
pub enum Avx2 {}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        None
    }

    pub fn multiply_panels(self, _: Format, _: &[u8], _: &Tile, _: &mut [&mut [f32]]) {
        match self {}
    }

    pub fn multiply_floats(self, _: Format, _: &[u8], _: &[f32], _: &mut [&mut [f32]]) {
        match self {}
    }

    pub fn widen(self, _: &[u16], _: &mut [f32]) {
        match self {}
    }
}
