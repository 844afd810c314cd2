//! Converts a kernel to the form in which a flavour keeps it.
//!
//! QEMU would hold a copy of a bzImage for as long as each pod lives, and each guest would have to
//! unpack it. So if the ELF file inside can be started by its PVH entry, that file is kept instead.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
use object::LittleEndian;
use object::elf::NoteType;
use object::read::elf::{ElfFile64, ProgramHeader};

use super::bzimage::BzImage;
use super::compression;

/// The type of the note that holds the PVH entry point, `XEN_ELFNOTE_PHYS32_ENTRY`.
const PVH_ENTRY: NoteType = NoteType(18);
/// A log message that marks a kernel as built with KASAN.
const KASAN_MESSAGE: &[u8] = b"KernelAddressSanitizer initialized";

/// A kernel in the form in which a flavour keeps it.
pub struct Bootable {
    pub file: Vec<u8>,
    /// Whether it is still a bzImage. Only a bzImage's decompressor can put the kernel at a random
    /// address.
    pub has_decompressor: bool,
}

/// Chooses the form of a kernel, and converts it. It looks only at the kernel itself, since a
/// configuration file beside it may be from another build.
pub fn prepare(file: Vec<u8>, kaslr: bool) -> Result<Bootable> {
    let Some(image) = BzImage::recognise(&file) else {
        ensure!(!kaslr, "--kaslr needs a bzImage");
        let can_boot = has_pvh_entry(&file) || !cfg!(target_arch = "x86_64");
        ensure!(
            can_boot,
            "it is neither a bzImage nor a whole ELF file built with CONFIG_PVH"
        );
        return Ok(Bootable {
            file,
            has_decompressor: false,
        });
    };

    let payload = image.payload().context("it is cut short")?;
    if !kaslr
        && let Some(elf) = compression::unpack(payload).context("unpack it, which --kaslr skips")?
        && can_start_directly(&elf)
    {
        return Ok(Bootable {
            file: compress(&elf)?,
            has_decompressor: false,
        });
    }
    Ok(Bootable {
        file,
        has_decompressor: true,
    })
}

/// Returns whether the PVH entry can start this kernel. It is not used with KASAN, since in many
/// releases that entry runs instrumented code before KASAN is set up.
fn can_start_directly(elf: &[u8]) -> bool {
    has_pvh_entry(elf) && memchr::memmem::find(elf, KASAN_MESSAGE).is_none()
}

/// Compresses with LZ4. The blocks are small, since each supervisor holds one in memory.
fn compress(elf: &[u8]) -> Result<Vec<u8>> {
    let info = FrameInfo::new().block_size(BlockSize::Max64KB);
    let mut frame = FrameEncoder::with_frame_info(info, Vec::new());
    frame.write_all(elf)?;
    Ok(frame.finish()?)
}

fn has_pvh_entry(file: &[u8]) -> bool {
    let Ok(elf) = ElfFile64::<LittleEndian>::parse(file) else {
        return false;
    };
    for segment in elf.elf_program_headers() {
        let Ok(Some(notes)) = segment.notes(LittleEndian, file) else {
            continue;
        };
        for note in notes.flatten() {
            if note.name() == b"Xen" && note.n_type(LittleEndian) == PVH_ENTRY {
                return true;
            }
        }
    }
    false
}
