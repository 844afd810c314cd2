//! Keeps a static program from loading the host's name service modules, which nsswitch.conf(5)
//! lists. They are built for the host's glibc, and can crash beside the program's own copy.

#[cfg(target_env = "gnu")]
unsafe extern "C" {
    fn __nss_configure_lookup(
        database: *const libc::c_char,
        services: *const libc::c_char,
    ) -> libc::c_int;
}

/// Has hosts looked up only in `/etc/hosts` and DNS, and users only in `/etc/passwd`. Since version
/// 2.34, glibc has these services built in. Call it before the first lookup.
pub fn use_built_in_services() -> std::io::Result<()> {
    #[cfg(target_env = "gnu")]
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: both are terminated strings, which glibc only reads during the call.
        super::check(unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) })?;
    }
    Ok(())
}
