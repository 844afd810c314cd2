//! The state of SELinux, and the labels of files.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{XattrFlags, getxattr, setxattr};
use rustix::io::Errno;

/// The extended attribute that holds a file's label.
pub const ATTRIBUTE: &str = "security.selinux";
const ENFORCE: &str = "/sys/fs/selinux/enforce";
/// The size of the largest extended attribute.
const MAX_LABEL: usize = 64 << 10;

/// Returns whether the kernel has SELinux and the host has a policy, enforced or not.
pub fn is_active() -> bool {
    Path::new(ENFORCE).exists() && Path::new("/etc/selinux/config").exists()
}

/// Returns whether what the policy does not allow is refused, rather than only logged.
pub fn is_enforcing() -> bool {
    std::fs::read(ENFORCE).is_ok_and(|flag| flag.starts_with(b"1"))
}

/// Returns false if the host's policy has no such label. Without a policy to ask, any label passes.
pub fn is_known(label: &str) -> bool {
    match File::options().write(true).open("/sys/fs/selinux/context") {
        Ok(policy) => rustix::io::write(policy, label.as_bytes()) != Err(Errno::INVAL),
        Err(_) => true,
    }
}

/// Returns a file's label, such as `system_u:object_r:bin_t:s0`.
pub fn label_of(path: &Path) -> Result<String> {
    let mut label = vec![0; MAX_LABEL];
    let length = getxattr(path, ATTRIBUTE, &mut label)
        .with_context(|| format!("read the SELinux label of {}", path.display()))?;
    let text = String::from_utf8_lossy(&label[..length]);
    Ok(text.trim_end_matches('\0').into())
}

/// Changes a file's label.
pub fn set_label(path: &Path, label: &str) -> Result<()> {
    setxattr(path, ATTRIBUTE, label.as_bytes(), XattrFlags::empty())
        .with_context(|| format!("give {} the SELinux label {label}", path.display()))
}
