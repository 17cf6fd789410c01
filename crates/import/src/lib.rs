//! From PyTorch's snapshots and error messages to evidence.
