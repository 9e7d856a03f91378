//! Compiled kernels on the card.

use std::collections::HashMap;

use crate::Result;
use crate::compile::Compiler;
use crate::driver::{Function, Gpu, Stream};
use crate::launch::{Argument, Launch, Region, Variant};

pub struct Kernels(HashMap<Variant, Function>);

impl Kernels {
    pub fn load(gpu: &Gpu, variants: Vec<Variant>) -> Result<Self> {
        let cubins = Compiler::new(&gpu.card, gpu.driver_major)?.cubins(&variants.iter().collect::<Vec<_>>())?;
        let mut functions = HashMap::new();
        for (variant, cubin) in variants.into_iter().zip(cubins) {
            let function = gpu.load(&cubin, variant.kernel)?;
            functions.insert(variant, function);
        }
        Ok(Self(functions))
    }

    pub fn launch(&self, gpu: &Gpu, stream: Stream, launch: &Launch, address: &dyn Fn(Region) -> u64) -> Result<()> {
        let resolve = |argument: &Argument| match *argument {
            Argument::Bits(bits) => bits,
            Argument::Address(region, offset) => address(region) + offset as u64,
        };
        let arguments: Vec<u64> = launch.arguments.iter().map(resolve).collect();
        let read_once = launch.read_once.map(|(start, bytes)| (resolve(&start), bytes));
        gpu.launch(stream, &self.0[&launch.variant], launch.geometry, &arguments, launch.starts_early, read_once)
    }
}
