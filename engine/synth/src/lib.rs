//! Models of random weights in the exact layout of published files, for measuring speed and comparing engines.

mod draft;
mod mmproj;
mod shape;
mod topics;
mod vocabulary;
mod weights;

pub use mmproj::Mmproj;
pub use shape::{BUILT_IN, Shape};
pub use topics::TOPIC_TOKENS;
pub use weights::Recipe;
