//! Loading and launching kernels, singly or as graphs.

use std::ffi::{CString, c_int};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute};

use super::capture::{Capture, Resource};
use super::{Gather, Gpu, Stream, call};
use crate::Result;
use crate::launch::Geometry;

pub struct Function {
    module: sys::CUmodule,
    function: sys::CUfunction,
}

pub struct Graph {
    executable: sys::CUgraphExec,
    /// The graph has pointers to these.
    _gathers: Vec<Arc<Gather>>,
}

/// A graph while it is being recorded.
pub struct Recording<'a> {
    gpu: &'a Gpu,
    gathers: Vec<Arc<Gather>>,
}

impl Recording<'_> {
    pub fn gather(&mut self, gather: Gather) -> Result<()> {
        let gather = Arc::new(gather);
        self.gathers.push(gather.clone());
        self.gpu.gather(&gather)
    }
}

fn launch_attribute(id: sys::CUlaunchAttributeID) -> sys::CUlaunchAttribute {
    sys::CUlaunchAttribute { id, pad: [0; 4], value: sys::CUlaunchAttributeValue { pad: [0; 64] } }
}

fn early_start() -> sys::CUlaunchAttribute {
    let mut attribute =
        launch_attribute(sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
    attribute.value.programmaticStreamSerializationAllowed = 1;
    attribute
}

/// What a kernel reads from this memory is the first to leave the L2 cache.
fn streaming_window(start: u64, bytes: usize) -> sys::CUlaunchAttribute {
    let mut attribute = launch_attribute(sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW);
    attribute.value.accessPolicyWindow = sys::CUaccessPolicyWindow {
        base_ptr: start as *mut _,
        num_bytes: bytes,
        hitRatio: 1.0,
        hitProp: sys::CUaccessProperty::CU_ACCESS_PROPERTY_STREAMING,
        missProp: sys::CUaccessProperty::CU_ACCESS_PROPERTY_STREAMING,
    };
    attribute
}

impl Gpu {
    pub(crate) fn load(&self, cubin: &[u8], name: &str) -> Result<Function> {
        let mut loaded = Function { module: null_mut(), function: null_mut() };
        let (name, mut fixed) = (CString::new(name).unwrap_or_default(), 0);
        call!(cuModuleLoadData(&mut loaded.module, cubin.as_ptr().cast()))?;
        call!(cuModuleGetFunction(&mut loaded.function, loaded.module, name.as_ptr()))?;
        call!(cuFuncGetAttribute(&mut fixed, Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, loaded.function))?;
        let dynamic = self.card.shared_bytes as c_int - fixed;
        call!(cuFuncSetAttribute(
            loaded.function,
            Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            dynamic
        ))?;
        // Kernels can share a multiprocessor, and so overlap, only if they divide its memory in the same way.
        call!(cuFuncSetAttribute(loaded.function, Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))?;
        Ok(loaded)
    }

    /// `arguments` is the kernel's whole `Args`. If `early`, the kernel may start before the one before it has ended.
    /// `read_once` is the address and size of memory that it reads only once.
    pub(crate) fn launch(
        &self,
        stream: Stream,
        function: &Function,
        geometry: Geometry,
        arguments: &[u64],
        early: bool,
        read_once: Option<(u64, usize)>,
    ) -> Result<()> {
        let mut attributes = Vec::new();
        if early && self.card.hopper {
            attributes.push(early_start());
        }
        if let Some((start, bytes)) = read_once.filter(|_| self.max_window_bytes > 0) {
            attributes.push(streaming_window(start, bytes.min(self.max_window_bytes)));
        }
        let config = sys::CUlaunchConfig {
            gridDimX: geometry.blocks[0] as u32,
            gridDimY: geometry.blocks[1] as u32,
            gridDimZ: 1,
            blockDimX: geometry.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: geometry.shared_bytes as u32,
            hStream: self.handle(stream),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let mut parameters = [arguments.as_ptr().cast_mut().cast()];
        call!(cuLaunchKernelEx(&config, function.function, parameters.as_mut_ptr(), null_mut()))
    }

    /// Records what `work` launches, without running it.
    pub(crate) fn record(&self, work: impl FnOnce(&mut Recording) -> Result<()>) -> Result<Graph> {
        let mut recording = Recording { gpu: self, gathers: Vec::new() };
        let capture = Capture::begin(self.stream)?;
        work(&mut recording)?;
        let graph = capture.into_graph()?;
        let mut executable = null_mut();
        let made = call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0));
        let made = made.map(|()| Graph { executable, _gathers: recording.gathers });
        call!(cuGraphDestroy(graph))?;
        made.and_then(|made| call!(cuGraphUpload(made.executable, self.stream)).map(|()| made))
    }

    pub(crate) fn replay(&self, graph: &Graph) -> Result<()> {
        call!(cuGraphLaunch(graph.executable, self.stream))
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        Resource::Module(self.module).release();
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        call!(cuGraphExecDestroy(self.executable)).ok();
    }
}
