//! Gives freed memory back to the kernel, with malloc_trim(3).

/// Releases the heap's free pages. glibc keeps those that lie between used ones, so a process would
/// otherwise stay as large as it was in its busiest moment.
pub fn release_free_pages() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes the allocator's own locks, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
