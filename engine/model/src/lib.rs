//! Architectures as data, the backend interface and the one forward pass.
