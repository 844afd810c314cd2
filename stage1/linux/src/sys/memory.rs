//! Gives freed memory back to the kernel, with malloc_trim(3) and mallopt(3).

/// Releases the heap's free pages. glibc keeps those that lie between used ones, so a process would
/// otherwise stay as large as it was in its busiest moment.
pub fn release_free_pages() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes the allocator's own locks, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Has each allocation of a mebibyte or more go back to the kernel when it is freed. By default,
/// glibc raises that threshold after the first such allocation, and then keeps them in its heaps.
pub fn keep_large_allocations_apart() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes integers, and changes only a setting of the allocator under its lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}
