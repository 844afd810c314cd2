//! An x86 kernel as it is installed: a header, a decompressor, and the packed ELF file. The offsets are those of the
//! kernel's boot protocol.

const SETUP_SECTORS: usize = 0x1f1;
const SYSTEM_PARAGRAPHS: usize = 0x1f4;
const MAGIC: usize = 0x202;
const VERSION_OFFSET: usize = 0x20e;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;
const SECTOR: usize = 512;
const PARAGRAPH: usize = 16;

pub struct BzImage<'a>(&'a [u8]);

impl<'a> BzImage<'a> {
    pub fn recognise(file: &'a [u8]) -> Option<Self> {
        file.get(MAGIC..)?
            .starts_with(b"HdrS")
            .then_some(Self(file))
    }

    pub fn release(&self) -> Option<String> {
        let version = self.0.get(SECTOR + self.number(VERSION_OFFSET, 2)?..)?;
        String::from_utf8(version.split(|byte| b" \0".contains(byte)).next()?.into()).ok()
    }

    /// `None` if the image is cut short, even if only in the decompressor, which follows the payload.
    pub fn payload(&self) -> Option<&'a [u8]> {
        let after_setup = self
            .0
            .get((1 + self.number(SETUP_SECTORS, 1)?) * SECTOR..)?;
        if after_setup.len().div_ceil(PARAGRAPH) < self.number(SYSTEM_PARAGRAPHS, 4)? {
            return None;
        }
        after_setup
            .get(self.number(PAYLOAD_OFFSET, 4)?..)?
            .get(..self.number(PAYLOAD_LENGTH, 4)?)
    }

    fn number(&self, offset: usize, width: usize) -> Option<usize> {
        let little_endian = self.0.get(offset..offset + width)?;
        Some(
            little_endian
                .iter()
                .rev()
                .fold(0, |number, byte| number << 8 | usize::from(*byte)),
        )
    }
}
