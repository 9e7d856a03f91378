//! The CUDA driver, loaded at run time. All of the backend's `unsafe` is here and in `nvrtc`.
//!
//! Everything stays on the thread that opened the card, and on one stream unless it names another. Device addresses are
//! plain numbers: a wrong one makes the card fault, which is reported as an error.

mod capture;
mod event;
mod gather;
mod kernels;
mod memory;

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::Once;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

pub use event::Event;
pub use gather::{Gather, Pageable};
pub use kernels::{Function, Graph};
pub use memory::{Buffer, Context, HostMemory};

use crate::{Card, Error, Result};

/// The oldest driver that loads what NVRTC 12 makes.
const OLDEST_DRIVER: c_int = 12000;
/// The oldest driver that lets a kernel in a graph start early, which Hopper's kernels rely on.
const OLDEST_HOPPER_DRIVER: c_int = 12030;

/// Of streams. The lower is the driver's default, and the lowest that it has.
const HIGH_PRIORITY: c_int = -1;
const LOW_PRIORITY: c_int = 0;

#[derive(Clone, Copy)]
pub enum Stream {
    Main,
    /// For copies that go on beside the main stream's kernels.
    Background,
}

fn check(call: &'static str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        failure => Err(Error::Driver { call, failure: format!("{failure:?}") }),
    }
}

/// Calls the driver. Every pointer passed must be valid for the call, which each use shows by making it on the spot.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: `Gpu::open` found the library, and the macro's rule covers the arguments.
        $crate::driver::check(stringify!($function), unsafe { cudarc::driver::sys::$function($($argument),*) })
    };
}
use call;

/// The first CUDA device. `CUDA_VISIBLE_DEVICES` chooses which that is.
pub struct Gpu {
    pub(crate) card: Card,
    context: sys::CUcontext,
    pub(crate) driver_major: c_int,
    /// The most memory that one launch can mark as read only once.
    max_window_bytes: usize,
    stream: sys::CUstream,
    background: sys::CUstream,
}

impl Gpu {
    pub fn open() -> Result<Self> {
        Self::with_priority(HIGH_PRIORITY)
    }

    /// For long work. The blocks of a backend's kernels start before any of this one's that are waiting.
    pub(crate) fn open_for_background() -> Result<Self> {
        Self::with_priority(LOW_PRIORITY)
    }

    fn with_priority(priority: c_int) -> Result<Self> {
        // SAFETY: this only tries to load the driver's library.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::NoGpu("the NVIDIA driver (libcuda.so) is not installed".into()));
        }
        call!(cuInit(0)).map_err(|error| Error::NoGpu(error.to_string()))?;
        let (mut version, mut device, mut name) = (0, 0, [0u8; 256]);
        call!(cuDriverGetVersion(&mut version))?;
        if version < OLDEST_DRIVER {
            return Err(Error::Unsupported(format!(
                "a driver for CUDA {}.{} (12.0 is needed)",
                version / 1000,
                version % 1000 / 10
            )));
        }
        call!(cuDeviceGet(&mut device, 0))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device))?;
        let attribute = |which| {
            let mut value = 0;
            call!(cuDeviceGetAttribute(&mut value, which, device)).map(|()| value as usize)
        };
        let capability = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let kilohertz = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
        let card = Card {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            capability,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            l2_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            bandwidth: (250 * kilohertz * attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?) as f64,
            hopper: capability == 90,
            integrated: attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
        };
        if capability < 80 {
            return Err(Error::Unsupported(format!("{}, which is older than Ampere,", card.name)));
        }
        let (mut context, mut stream, mut background) = (null_mut(), null_mut(), null_mut());
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        call!(cuCtxSetCurrent(context))?;
        free_unused_stacks();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        call!(cuStreamCreateWithPriority(&mut stream, flags, priority))?;
        call!(cuStreamCreateWithPriority(&mut background, flags, priority))?;
        let max_window_bytes = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE)?;
        let mut gpu = Self { card, driver_major: version / 1000, context, max_window_bytes, stream, background };
        if gpu.card.hopper && version < OLDEST_HOPPER_DRIVER {
            tracing::warn!("using the portable kernels, which are slower, as Hopper's need a driver for CUDA 12.3");
            gpu.make_portable();
        }
        Ok(gpu)
    }

    fn handle(&self, stream: Stream) -> sys::CUstream {
        match stream {
            Stream::Main => self.stream,
            Stream::Background => self.background,
        }
    }

    pub fn card(&self) -> &Card {
        &self.card
    }

    /// Keeps to the instructions and limits that every supported card has.
    pub fn make_portable(&mut self) {
        self.card.shared_bytes = self.card.shared_bytes.min(Card::PORTABLE_SHARED_BYTES);
        self.card.hopper = false;
    }

    /// On an integrated card the driver counts the host's page cache as taken, so more than this can be had.
    pub fn free_bytes(&self) -> Result<usize> {
        self.free_and_total_bytes().map(|(free, _)| free)
    }

    /// By the driver itself and by every process.
    pub fn used_bytes(&self) -> Result<usize> {
        self.free_and_total_bytes().map(|(free, total)| total.saturating_sub(free))
    }

    fn free_and_total_bytes(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        call!(cuMemGetInfo_v2(&mut free, &mut total)).map(|()| (free, total))
    }

    pub(crate) fn finish(&self) -> Result<()> {
        call!(cuStreamSynchronize(self.stream))
    }
}

/// The driver reserves a stack of 1 KiB for every thread that the card can run at once. The kernels need almost none, and
/// the driver enlarges the stacks for any that does. If it refuses, the memory merely stays reserved.
fn free_unused_stacks() {
    // The context is the whole process's, and a later call could disturb a backend that is already running.
    static FIRST_OPENING: Once = Once::new();
    FIRST_OPENING.call_once(|| _ = call!(cuCtxSetLimit(sys::CUlimit::CU_LIMIT_STACK_SIZE, 0)));
}

impl Drop for Gpu {
    fn drop(&mut self) {
        call!(cuStreamDestroy_v2(self.stream)).ok();
        call!(cuStreamDestroy_v2(self.background)).ok();
    }
}
