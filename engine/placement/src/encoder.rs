//! Placing the vision encoder: beside the model, or on the CPU.

use std::sync::Arc;

use pronghorn_cpu::{CpuEncoder, CpuOptions};
use pronghorn_cuda::{Card, CudaEncoder};
use pronghorn_model::{Encoder, MemoryPlan, Vision};

use crate::{Demand, Error, cpu};

pub struct EncoderPlacement {
    vision: Arc<Vision>,
    /// Of the largest image.
    tokens: usize,
    plan: MemoryPlan,
    target: Target,
}

enum Target {
    Cpu(CpuOptions),
    Cuda(Card),
}

impl EncoderPlacement {
    /// None if the workload has no images. `card` is the model's.
    pub fn new(demand: &Demand, card: Option<&Card>) -> Result<Option<Self>, Error> {
        let Some(vision) = demand.workload.vision.clone() else { return Ok(None) };
        let tokens = demand.workload.image_tokens;
        let (plan, target) = match card.filter(|_| !demand.preferences.encoder_on_cpu) {
            Some(card) => (CudaEncoder::plan(card, &vision, tokens)?, Target::Cuda(card.clone())),
            None => (CpuEncoder::plan(&vision, tokens), Target::Cpu(cpu::options(demand.preferences)?)),
        };
        Ok(Some(Self { vision, tokens, plan, target }))
    }

    pub fn is_on_card(&self) -> bool {
        matches!(self.target, Target::Cuda(_))
    }

    /// Of whichever memory it is in.
    pub fn bytes(&self) -> usize {
        self.plan.total()
    }

    pub fn describe(&self) -> String {
        let place = if self.is_on_card() { "card" } else { "CPU" };
        format!("vision encoder: {} more on the {place}, for images of up to {} tokens", self.plan, self.tokens)
    }

    pub fn start(&self) -> Result<Box<dyn Encoder>, Error> {
        Ok(match &self.target {
            Target::Cpu(options) => Box::new(CpuEncoder::new(self.vision.clone(), *options)?),
            Target::Cuda(card) => Box::new(CudaEncoder::new(card, self.vision.clone(), self.tokens)?),
        })
    }
}
