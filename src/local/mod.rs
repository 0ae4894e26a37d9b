//! The local layer.
