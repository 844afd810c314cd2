//! The form in which a flavour keeps its kernel. QEMU would hold a copy of a bzImage for as long as each pod lives, and
//! each guest would have to unpack it. So where the ELF file inside can be started by its PVH entry, that is kept.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
use object::LittleEndian;
use object::elf::NoteType;
use object::read::elf::{ElfFile64, Note, ProgramHeader};

use super::bzimage::BzImage;
use super::compression;

/// XEN_ELFNOTE_PHYS32_ENTRY.
const PVH_ENTRY: NoteType = NoteType(18);
const KASAN_GREETING: &[u8] = b"KernelAddressSanitizer initialized";

pub struct Bootable {
    pub file: Vec<u8>,
    /// Only that can put the kernel at a random address.
    pub has_decompressor: bool,
}

/// It goes by the kernel itself, since a configuration that lies beside it may be of another build.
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
    let elf = if kaslr {
        None
    } else {
        compression::unpack(payload).context("unpack it, which --kaslr skips")?
    };
    // In many releases, that entry runs instrumented code before KASAN is set up.
    let Some(elf) =
        elf.filter(|elf| has_pvh_entry(elf) && memchr::memmem::find(elf, KASAN_GREETING).is_none())
    else {
        return Ok(Bootable {
            file,
            has_decompressor: true,
        });
    };
    // Small blocks, since each supervisor holds one.
    let mut frame =
        FrameEncoder::with_frame_info(FrameInfo::new().block_size(BlockSize::Max64KB), Vec::new());
    frame.write_all(&elf)?;
    Ok(Bootable {
        file: frame.finish()?,
        has_decompressor: false,
    })
}

fn has_pvh_entry(file: &[u8]) -> bool {
    let Ok(elf) = ElfFile64::<LittleEndian>::parse(file) else {
        return false;
    };
    let is_entry =
        |note: Note<'_, _>| note.name() == b"Xen" && note.n_type(LittleEndian) == PVH_ENTRY;
    let segments = elf.elf_program_headers().iter();
    segments
        .filter_map(|segment| segment.notes(LittleEndian, file).ok()?)
        .flatten()
        .flatten()
        .any(is_entry)
}
