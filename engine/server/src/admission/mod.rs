//! What a request may cost before the engine sees it: its body, its memory, and the threads that prepare it.

mod body;
mod budget;
mod lanes;
mod parsed;

pub use body::{MAX_BODY_BYTES, Posted, footprint, parse};
pub use budget::{Budget, Reservation};
pub use lanes::Lanes;
