//! What a request may cost before the engine sees it: its body, its memory, and the threads that prepare it.

mod body;
mod budget;
mod lanes;
mod parsed;

pub use body::{MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES, Posted, check_text, footprint, max_body_bytes, parse};
pub use budget::{Budget, Reservation};
pub use lanes::Lanes;
