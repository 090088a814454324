//! Shows a program its tenant's share as if that were the whole card: as large as the cap, and with only the tenant's
//! own processes on it. Programs size their caches from these answers, so the view keeps them under the cap.
//!
//! `memory` answers CUDA's queries, and `tenant_view` answers NVML's, which are what `nvidia-smi` shows.

pub mod memory;
mod samples;
mod tenant_view;

pub use tenant_view::TenantView;
