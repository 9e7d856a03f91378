//! Recording a program as a CUDA graph.

use std::sync::Arc;

use pronghorn_model::{Matrix, Model};

use crate::Result;
use crate::driver::{Event, Gather, Gpu, Graph, Pageable, Stream};
use crate::kernels::Kernels;
use crate::launch::Region;
use crate::memory::Memory;
use crate::program::{GatherSource, HostGather, Program};

impl Pageable for Matrix {
    fn copy_out(&self, start: usize, to: &mut [u8]) {
        self.read_bytes(start, to);
    }
}

pub fn record(gpu: &Gpu, kernels: &Kernels, memory: &Memory, model: &Model, program: &Program) -> Result<Graph> {
    let address = |region| memory.address(region);
    let may_begin = gpu.event()?;
    let ended: Vec<Event> = program.background.iter().map(|_| gpu.event()).collect::<Result<_>>()?;
    gpu.record(|recording| {
        for (index, launch) in program.launches.iter().enumerate() {
            for (background, ended) in program.background.iter().zip(&ended) {
                if background.after == index {
                    gpu.mark(Stream::Main, &may_begin)?;
                    gpu.wait_for(Stream::Background, &may_begin)?;
                    kernels.launch(gpu, Stream::Background, &background.launch, &address)?;
                    gpu.mark(Stream::Background, ended)?;
                }
                if background.before == index {
                    gpu.wait_for(Stream::Main, ended)?;
                }
            }
            for gather in program.gathers.iter().filter(|gather| gather.before == index) {
                recording.gather(resolve(gather, memory, model))?;
            }
            kernels.launch(gpu, Stream::Main, launch, &address)?;
        }
        Ok(())
    })
}

fn resolve(gather: &HostGather, memory: &Memory, model: &Model) -> Gather {
    let source: Arc<dyn Pageable> = match gather.source {
        GatherSource::Experts(layer) => memory.on_host[&Region::HostExperts(layer)].clone(),
        GatherSource::NgramTable => Arc::new(model.ngram().expect("its program has gathered rows").table.clone()),
    };
    Gather {
        source,
        item_bytes: gather.item_bytes,
        requests: memory.on_host[&Region::Requests].clone(),
        share: gather.requests.clone(),
        bounce: memory.on_host[&Region::Bounce].clone(),
    }
}
