//! Reads how much memory a process has.

/// Returns a figure from a process's status, such as `VmRSS` for its resident memory or `VmHWM` for the peak of that.
pub fn memory_mib(pid: u32, figure: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kib =
        status.split_whitespace().skip_while(|word| word.strip_suffix(':') != Some(figure)).nth(1).unwrap();
    kib.parse::<f64>().unwrap() / 1024.0
}
