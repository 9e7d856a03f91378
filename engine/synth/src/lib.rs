//! Models of random weights in the exact layout of published files, for measuring speed and comparing engines.

mod draft;
mod shape;
mod vocabulary;
mod weights;

pub use shape::{BUILT_IN, Shape};
pub use weights::Recipe;
