//! QEMU's root: a tmpfs with what the guest boots from, and read-only views of what QEMU needs of the host.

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

pub const KERNEL: &str = "kernel";
pub const INITRAMFS: &str = "initramfs";
/// QEMU's libraries and firmware.
const SYSTEM_PATHS: [&str; 4] = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache"];
const LZ4_FRAME: &[u8] = b"\x04\x22\x4d\x18";

/// Keep it until the guest has booted.
pub struct Jail {
    /// The command that starts the guest's init.
    pub init: &'static str,
    root: OwnedFd,
    initramfs: File,
    /// Without it, QEMU is shown the flavour's own file.
    unpacked_kernel: Option<File>,
}

impl Jail {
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

    /// For a process that is alone in its mount namespace.
    pub fn enter(&self, options: &Options) -> Result<()> {
        let system = SYSTEM_PATHS
            .iter()
            .map(Path::new)
            .filter(|path| path.exists())
            .chain([&*options.qemu]);
        let kernel = self
            .unpacked_kernel
            .is_none()
            .then(|| (&*options.kernel, Path::new(KERNEL)));
        let mut trees = Vec::new();
        for (source, destination) in system.map(|path| (path, path)).chain(kernel) {
            let tree = mounts::copy_private(source)
                .with_context(|| format!("open {}", source.display()))?;
            trees.push((tree, destination));
        }
        // The supervisor has files open for writing, so only a second mount of the tmpfs can become read-only.
        mounts::attach(&self.root, paths::open_dir("/mnt")?)?;
        let root = mounts::copy_tree(&self.root)?;
        mounts::attach(&root, paths::open_dir("/mnt")?)?;
        for (tree, destination) in trees {
            mounts::attach(&tree, paths::ensure(&root, destination, Kind::of(&tree)?)?)?;
        }
        nix::sys::stat::umask(nix::sys::stat::Mode::empty());
        let dev = paths::ensure(&root, Path::new("dev"), Kind::Directory)?;
        for name in ["null", "urandom"]
            .into_iter()
            .chain((options.accel == Accelerator::Kvm).then_some("kvm"))
        {
            let number = rustix::fs::stat(format!("/dev/{name}"))?.st_rdev;
            mknodat(
                &dev,
                name,
                FileType::CharacterDevice,
                Mode::from_raw_mode(0o666),
                number,
            )?;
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
    /// QEMU keeps both files mapped for a reboot that never comes, so only emptying them frees their memory.
    fn drop(&mut self) {
        for file in self.unpacked_kernel.iter().chain([&self.initramfs]) {
            let _ = file.set_len(0);
        }
    }
}

/// If it is an LZ4 frame, as `nacelle stage1 build` makes of a kernel that can do without its own decompressor.
fn unpack_kernel(path: &Path, root: &OwnedFd) -> io::Result<Option<File>> {
    let mut packed = BufReader::new(File::open(path)?);
    if !packed.fill_buf()?.starts_with(LZ4_FRAME) {
        return Ok(None);
    }
    let (mut blocks, mut kernel) = (FrameDecoder::new(packed), create_readable(root, KERNEL)?);
    while let block @ [_, ..] = blocks.fill_buf()? {
        kernel.write_all(block)?;
        let length = block.len();
        blocks.consume(length);
    }
    Ok(Some(kernel))
}

/// QEMU does not run as root.
fn create_readable(root: &OwnedFd, name: &str) -> io::Result<File> {
    let file = inode::create_file(root, name.as_ref())?;
    file.set_permissions(Permissions::from_mode(0o444))
        .map(|()| file)
}
