//! The node layer.
