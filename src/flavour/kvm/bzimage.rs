//! Reads a bzImage, the form in which an x86 kernel is installed.
//!
//! It has a header, a decompressor and the packed ELF file. The offsets are those of the kernel's
//! boot protocol.

const SETUP_SECTORS: usize = 0x1f1;
const SYSTEM_PARAGRAPHS: usize = 0x1f4;
const MAGIC: usize = 0x202;
const VERSION_OFFSET: usize = 0x20e;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;
const SECTOR: usize = 512;
const PARAGRAPH: usize = 16;

/// The bytes of a bzImage.
pub struct BzImage<'a>(&'a [u8]);

impl<'a> BzImage<'a> {
    /// Returns `None` unless `file` has a bzImage's magic number.
    pub fn recognise(file: &'a [u8]) -> Option<Self> {
        if file.get(MAGIC..)?.starts_with(b"HdrS") {
            Some(Self(file))
        } else {
            None
        }
    }

    /// Returns the kernel's release, which is the first word of its version string.
    pub fn release(&self) -> Option<String> {
        let start = SECTOR + self.number(VERSION_OFFSET, 2)?;
        let version = self.0.get(start..)?;
        let release = version.split(|byte| b" \0".contains(byte)).next()?;
        String::from_utf8(release.into()).ok()
    }

    /// Returns the packed ELF file. Returns `None` if the image is cut short, even if only in the
    /// decompressor, which follows the payload.
    pub fn payload(&self) -> Option<&'a [u8]> {
        let setup_size = (1 + self.number(SETUP_SECTORS, 1)?) * SECTOR;
        let after_setup = self.0.get(setup_size..)?;
        if after_setup.len().div_ceil(PARAGRAPH) < self.number(SYSTEM_PARAGRAPHS, 4)? {
            return None;
        }

        let offset = self.number(PAYLOAD_OFFSET, 4)?;
        let length = self.number(PAYLOAD_LENGTH, 4)?;
        after_setup.get(offset..)?.get(..length)
    }

    /// Reads a little-endian number of `width` bytes.
    fn number(&self, offset: usize, width: usize) -> Option<usize> {
        let mut number = 0;
        for byte in self.0.get(offset..offset + width)?.iter().rev() {
            number = number << 8 | usize::from(*byte);
        }
        Some(number)
    }
}
