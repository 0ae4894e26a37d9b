//! The csi layer.
