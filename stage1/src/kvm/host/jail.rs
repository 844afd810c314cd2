//! Builds QEMU's root: a tmpfs with the files that the guest boots from, and read-only views of
//! what QEMU needs from the host.

use std::fs::{File, Permissions};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use linux::paths::{self, Kind};
use linux::sys::mount::Change;
use linux::{inode, mounts};
use lz4_flex::frame::FrameDecoder;
use rustix::fs::{FileType, Mode, mknodat};

use super::initramfs;
use super::options::{Accelerator, Options};

/// The name of the kernel in QEMU's root.
pub const KERNEL: &str = "kernel";
/// The name of the initramfs in QEMU's root.
pub const INITRAMFS: &str = "initramfs";
/// The paths that have QEMU's libraries and firmware.
const SYSTEM_PATHS: [&str; 4] = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache"];
const LZ4_MAGIC: &[u8] = b"\x04\x22\x4d\x18";

/// QEMU's root. Keep it until the guest has booted, since dropping it empties the boot files.
pub struct Jail {
    /// The command that starts the guest's init.
    pub init: &'static str,
    root: OwnedFd,
    initramfs: File,
    /// The kernel, if it had to be unpacked. Otherwise QEMU is shown the flavour's own file.
    unpacked_kernel: Option<File>,
}

impl Jail {
    /// Creates the tmpfs, still detached, and writes the boot files to it.
    pub fn create(options: &Options) -> Result<Self> {
        let root = mounts::Options::parse(["nosuid", "mode=755"])
            .create("tmpfs")
            .context("create QEMU's root")?;
        let mut initramfs = create_readable(&root, INITRAMFS)?;
        let init = initramfs::write(&options.initramfs, &mut initramfs)
            .with_context(|| format!("complete the initramfs {}", options.initramfs.display()))?;
        let unpacked_kernel = unpack_kernel(&options.kernel, &root)
            .with_context(|| format!("unpack the kernel {}", options.kernel.display()))?;
        Ok(Self {
            init,
            root,
            initramfs,
            unpacked_kernel,
        })
    }

    /// Makes the jail the root of the calling thread, which must be alone in its mount namespace.
    pub fn enter(&self, options: &Options) -> Result<()> {
        let mut trees = Vec::new();
        for path in SYSTEM_PATHS.map(Path::new) {
            if path.exists() {
                trees.push((copy_mount(path)?, path));
            }
        }
        trees.push((copy_mount(&options.qemu)?, &options.qemu));
        if self.unpacked_kernel.is_none() {
            trees.push((copy_mount(&options.kernel)?, Path::new(KERNEL)));
        }

        // Mount the tmpfs twice. The supervisor has files open for writing on the first mount, so
        // only the second can become read-only.
        mounts::attach(&self.root, paths::open_dir("/mnt")?)?;
        let root = mounts::copy_tree(&self.root)?;
        mounts::attach(&root, paths::open_dir("/mnt")?)?;
        for (tree, destination) in trees {
            mounts::attach(&tree, paths::ensure(&root, destination, Kind::of(&tree)?)?)?;
        }

        rustix::process::umask(rustix::fs::Mode::empty());
        let dev = paths::ensure(&root, Path::new("dev"), Kind::Directory)?;
        copy_device(&dev, "null")?;
        copy_device(&dev, "urandom")?;
        if options.accel == Accelerator::Kvm {
            copy_device(&dev, "kvm")?;
        }

        Change::read_only().apply_recursively(&root)?;
        Ok(mounts::pivot_into(root)?)
    }
}

impl AsFd for Jail {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }
}

impl Drop for Jail {
    /// Empties the kernel and the initramfs. QEMU keeps both mapped for a reboot that never comes,
    /// so nothing else frees their memory.
    fn drop(&mut self) {
        for file in self.unpacked_kernel.iter().chain([&self.initramfs]) {
            let _ = file.set_len(0);
        }
    }
}

fn copy_mount(source: &Path) -> Result<OwnedFd> {
    mounts::copy_private(source).with_context(|| format!("open {}", source.display()))
}

/// Creates a node in `dev` for the host's character device `name`.
fn copy_device(dev: &OwnedFd, name: &str) -> Result<()> {
    let number = rustix::fs::stat(format!("/dev/{name}"))?.st_rdev;
    let mode = Mode::from_raw_mode(0o666);
    mknodat(dev, name, FileType::CharacterDevice, mode, number)?;
    Ok(())
}

/// Unpacks the kernel into `root` if it is an LZ4 frame. `nacelle stage1 build` stores a kernel
/// that way when it can boot without its own decompressor.
fn unpack_kernel(path: &Path, root: &OwnedFd) -> io::Result<Option<File>> {
    let mut packed = BufReader::new(File::open(path)?);
    if !packed.fill_buf()?.starts_with(LZ4_MAGIC) {
        return Ok(None);
    }

    let mut blocks = FrameDecoder::new(packed);
    let mut kernel = create_readable(root, KERNEL)?;
    while let block @ [_, ..] = blocks.fill_buf()? {
        kernel.write_all(block)?;
        let length = block.len();
        blocks.consume(length);
    }
    Ok(Some(kernel))
}

/// Creates a file that anyone can read, because QEMU does not run as root.
fn create_readable(root: &OwnedFd, name: &str) -> io::Result<File> {
    let file = inode::create_file(root, name.as_ref())?;
    file.set_permissions(Permissions::from_mode(0o444))?;
    Ok(file)
}
