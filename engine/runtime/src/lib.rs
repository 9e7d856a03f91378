//! The scheduler, the paged cache and sampling settings.
