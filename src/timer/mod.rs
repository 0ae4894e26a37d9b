//! The timer layer.
