//! A step is one copy of its description, then the graphs of a body and a head.

use std::sync::Arc;

use pronghorn_model::{Backend, BackendError, Batch, Draw, KernelTime, Limits, Model, Snapshot};

use crate::description::{Description, DeviceDraw};
use crate::driver::{Gpu, Graph, Pinned};
use crate::launch::Region;
use crate::loaded::{Kernels, Memory};
use crate::program::{Blueprint, LOGITS, Purpose, STAMPS};
use crate::snapshots::Snapshots;
use crate::{Result, TablePlace};

pub struct CudaBackend {
    model: Arc<Model>,
    limits: Limits,
    pub(crate) blueprint: Blueprint,
    /// One for each of the blueprint's programs.
    graphs: Vec<Graph>,
    description: Description,
    outbox: Pinned,
    snapshots: Snapshots,
    outputs: usize,
    profile: Option<Vec<KernelTime>>,
    pub(crate) memory: Memory,
    _kernels: Kernels,
    pub(crate) gpu: Gpu,
}

impl CudaBackend {
    pub fn new(gpu: Gpu, model: Arc<Model>, limits: Limits, table_place: TablePlace) -> Result<Self> {
        let blueprint = Blueprint::new(&model, &limits, &gpu.card)?;
        let kernels = Kernels::load(&gpu, blueprint.variants())?;
        tracing::debug!("the kernels are loaded");
        let memory = Memory::load(&gpu, &kernels, &model, &blueprint.layout, table_place)?;
        tracing::debug!("the weights are on the card");
        let graphs = blueprint.programs.iter().map(|program| {
            let mut launches = program.launches.iter().enumerate();
            gpu.record(|| {
                launches.try_for_each(|(index, launch)| {
                    kernels.launch(&gpu, launch, &|region| memory.address(region), index > 0)
                })
            })
        });
        let graphs = graphs.collect::<Result<_>>()?;
        let outbox = gpu.pin(blueprint.layout.sizes[&Region::Step])?;
        gpu.finish()?;
        tracing::debug!("the graphs are recorded");
        let description = Description::default();
        Ok(Self {
            model,
            limits,
            blueprint,
            graphs,
            description,
            outbox,
            snapshots: Snapshots::default(),
            outputs: 0,
            profile: None,
            memory,
            _kernels: kernels,
            gpu,
        })
    }

    /// The smallest program that has room.
    fn program(&self, purpose: Purpose, rows: usize) -> Option<usize> {
        self.blueprint
            .programs
            .iter()
            .position(|program| program.purpose == purpose && (1..=program.rows).contains(&rows))
    }

    fn slot(&self, slot: usize) -> std::result::Result<u64, BackendError> {
        let address = || self.memory.address(Region::State) + (slot * self.snapshot_bytes()) as u64;
        (slot < self.limits.slots).then(address).ok_or_else(|| BackendError::Invalid(format!("no slot {slot}")))
    }

    /// A launch's time runs from the end of the one before it to its own end.
    fn add_to_profile(&mut self, programs: &[usize], batch: &Batch) -> Result<()> {
        let Some(profile) = &mut self.profile else { return Ok(()) };
        let stamps: Vec<u64> = self.gpu.read(self.memory.address(STAMPS), self.blueprint.layout.sizes[&STAMPS] / 8)?;
        let programs = programs.iter().map(|&index| &self.blueprint.programs[index]);
        let stages: Vec<_> = programs.flat_map(|program| (program.first_stamp..).zip(&program.launches)).collect();
        let end = stages.last().filter(|_| !batch.outputs.is_empty()).map(|(stamp, _)| stamp + 1);
        for (&(start, launch), end) in stages.iter().zip(stages.iter().skip(1).map(|stage| stage.0).chain(end)) {
            let index = profile.iter().position(|time| time.name == launch.label).unwrap_or_else(|| {
                profile.push(KernelTime { name: launch.label.into(), ..KernelTime::default() });
                profile.len() - 1
            });
            let (time, traffic) = (&mut profile[index], launch.traffic);
            time.calls += 1;
            time.seconds += stamps[end].saturating_sub(stamps[start]) as f64 / 1e9;
            time.bytes += (traffic.fixed
                + traffic.per_sequence * batch.sequences.len()
                + traffic.per_key * self.description.keys) as f64;
            time.bytes += traffic.routed.0 as f64 * (1.0 - (1.0 - traffic.routed.1).powi(batch.tokens() as i32));
        }
        Ok(())
    }
}

impl Backend for CudaBackend {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn step(&mut self, batch: &Batch) -> std::result::Result<Vec<Draw>, BackendError> {
        batch.check(&self.limits, self.model.vocabulary)?;
        let purpose = if batch.tokens() == batch.sequences.len() { Purpose::Decode } else { Purpose::Mixed };
        let programs = [self.program(purpose, batch.tokens()), self.program(Purpose::Head, batch.outputs.len())];
        let programs: Vec<usize> = programs.into_iter().flatten().collect();
        self.description.write(batch, &self.blueprint.division, self.blueprint.programs[programs[0]].pending_parts);
        let bytes: &[u8] = bytemuck::cast_slice(&self.description.words);
        self.outbox.bytes()[..bytes.len()].copy_from_slice(bytes);
        self.gpu.send(self.memory.address(Region::Step), &self.outbox, bytes.len())?;
        for sequence in batch.sequences.iter().filter(|sequence| sequence.position == 0 && self.snapshot_bytes() > 0) {
            self.gpu.clear(self.slot(sequence.slot)?, self.snapshot_bytes())?;
        }
        programs.iter().try_for_each(|&program| self.gpu.replay(&self.graphs[program]))?;
        self.gpu.finish()?;
        self.add_to_profile(&programs, batch)?;

        self.outputs = batch.outputs.len();
        let written = self.memory.on_host.get_mut(&Region::Draws).map_or(&[][..], |pinned| pinned.bytes());
        let draws = written.chunks_exact(size_of::<DeviceDraw>()).zip(&batch.outputs).map(|(bytes, output)| {
            let draw: DeviceDraw = bytemuck::pod_read_unaligned(bytes);
            let top = draw.top_tokens.into_iter().zip(draw.top_logprobs).take(output.logprobs.unwrap_or(0)).collect();
            Draw { token: draw.token, logprob: output.logprobs.map_or(0.0, |_| draw.logprob), top }
        });
        Ok(draws.collect())
    }

    fn logits(&mut self, output: usize) -> std::result::Result<Vec<f32>, BackendError> {
        if output >= self.outputs {
            return Err(BackendError::Invalid(format!("no output {output}")));
        }
        let offset = 4 * output * self.model.vocabulary.next_multiple_of(32);
        Ok(self.gpu.read(self.memory.address(LOGITS) + offset as u64, self.model.vocabulary)?)
    }

    fn snapshot(&mut self, slot: usize) -> std::result::Result<Snapshot, BackendError> {
        Ok(self.snapshots.save(&self.gpu, self.slot(slot)?, self.snapshot_bytes())?)
    }

    fn restore(&mut self, slot: usize, snapshot: &Snapshot) -> std::result::Result<(), BackendError> {
        self.snapshots.restore(&self.gpu, self.slot(slot)?, self.snapshot_bytes(), snapshot)
    }

    fn snapshot_bytes(&self) -> usize {
        self.blueprint.layout.slot_bytes
    }

    fn copy_page(&mut self, from: u32, to: u32) -> std::result::Result<(), BackendError> {
        if from.max(to) as usize >= self.limits.pages {
            return Err(BackendError::Invalid("a page is out of range".into()));
        }
        for cache in self.blueprint.layout.caches.values() {
            let bytes = cache.len() / self.limits.pages;
            let page = |page: u32| self.memory.address(Region::Cache) + (cache.start + page as usize * bytes) as u64;
            self.gpu.copy(page(to), page(from), bytes)?;
        }
        Ok(())
    }

    fn start_profile(&mut self) {
        self.profile = Some(Vec::new());
    }

    fn finish_profile(&mut self) -> Vec<KernelTime> {
        self.profile.take().unwrap_or_default()
    }
}
