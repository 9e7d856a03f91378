//! Runs many requests on one backend. Everything here deals in counts and ids, and is tested with no device.

mod counts;
mod draft;
mod dry;
mod filters;
mod fit;
mod pages;
mod pooling;
mod prefix;
mod request;
mod sampler;
mod scheduler;

pub use draft::{DraftCounts, Drafter, Drafting, Guess, SyntheticRates};
pub use dry::Dry;
pub use filters::Filters;
/// The earlier name of [`RequestedSizes`].
pub use fit::RequestedSizes as Wishes;
pub use fit::{DoesNotFit, Remedy, RequestedSizes, fit};
pub use pooling::Pooling;
pub use request::{Event, Finish, Guidance, Refusal, Request, RequestId};
pub use sampler::Sampler;
pub use scheduler::{Load, Scheduler, Settings, StepReport};
