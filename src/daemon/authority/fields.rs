//! Replaces the `:authority` in a header block, which is compressed with HPACK (RFC 7541).
//!
//! The client and the server each keep a table of recent fields, and later blocks refer to its
//! entries, counting from the newest. The replacement takes the original's place in the server's
//! table, so those references stay right. A table drops its oldest entries when it is full. The
//! replacement is as short as a value can be, so the server keeps every entry for as long as the
//! client does. No field has to be decompressed.

use std::collections::VecDeque;

/// The string `x`, with its length in front.
const REPLACEMENT: &[u8] = b"\x01x";
/// The name as a plain string and in Huffman code, with its length in front.
const AUTHORITY_NAMES: [&[u8]; 2] = [b"\x0a:authority", b"\x88\xb8\x3b\x53\x39\xec\x32\x7d\x7f"];
/// The entry of the fixed table that has the name, and an empty value.
const AUTHORITY_INDEX: usize = 1;
/// The start of a field that has the name of that entry, and a value of its own.
const AUTHORITY_WITH_VALUE: u8 = 0x01;
const FIRST_RECENT_INDEX: usize = 62;
/// The table has 4,096 bytes, and an entry takes at least 32.
const MAX_RECENT: usize = 128;

/// The state of one connection.
#[derive(Default)]
pub struct Fields {
    /// For each entry of the client's table, the newest first: whether its name is `:authority`.
    recent: VecDeque<bool>,
}

impl Fields {
    /// Returns the block with its `:authority` replaced, or `None` if it ends within a field.
    pub fn replace_authority(&mut self, mut block: &[u8]) -> Option<Vec<u8>> {
        let mut output = Vec::with_capacity(block.len());
        while let Some(first_byte) = block.first() {
            let field = block;
            match first_byte {
                // An entry of a table, with its value.
                0x80.. => {
                    if take_integer(&mut block, 7)? == AUTHORITY_INDEX {
                        output.push(AUTHORITY_WITH_VALUE);
                        output.extend_from_slice(REPLACEMENT);
                    } else {
                        output.extend_from_slice(taken(field, block));
                    }
                }
                // A field with a value of its own, which becomes an entry.
                0x40.. => {
                    let is_authority = self.copy_literal(&mut block, 6, &mut output)?;
                    self.recent.push_front(is_authority);
                    self.recent.truncate(MAX_RECENT);
                }
                // A new size for the table.
                0x20.. => {
                    take_integer(&mut block, 5)?;
                    output.extend_from_slice(taken(field, block));
                }
                // A field with a value of its own, which does not become an entry.
                _ => {
                    self.copy_literal(&mut block, 4, &mut output)?;
                }
            }
        }
        Some(output)
    }

    /// Copies a field that has a value of its own. Returns whether it was the `:authority`.
    fn copy_literal(
        &self,
        block: &mut &[u8],
        index_bits: u32,
        output: &mut Vec<u8>,
    ) -> Option<bool> {
        let field = *block;
        let is_authority = match take_integer(block, index_bits)? {
            0 => AUTHORITY_NAMES.contains(&take_string(block)?),
            index @ FIRST_RECENT_INDEX.. => {
                self.recent.get(index - FIRST_RECENT_INDEX) == Some(&true)
            }
            index => index == AUTHORITY_INDEX,
        };
        output.extend_from_slice(taken(field, block));
        let value = take_string(block)?;
        output.extend_from_slice(if is_authority { REPLACEMENT } else { value });
        Some(is_authority)
    }
}

/// Takes an integer from the low `bits` of the first byte. If those are all ones, more follows,
/// seven bits to a byte.
fn take_integer(block: &mut &[u8], bits: u32) -> Option<usize> {
    let all_ones = (1 << bits) - 1;
    let mut value = usize::from(*block.split_off_first()?) & all_ones;
    if value < all_ones {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = *block.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

/// Takes a string, and returns it as it was sent, with its length in front.
fn take_string<'a>(block: &mut &'a [u8]) -> Option<&'a [u8]> {
    let start = *block;
    let length = take_integer(block, 7)?;
    *block = block.get(length..)?;
    Some(taken(start, block))
}

/// Returns the bytes from `start` up to `rest`, which is a tail of it.
fn taken<'a>(start: &'a [u8], rest: &[u8]) -> &'a [u8] {
    &start[..start.len() - rest.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_the_authority_is_replaced_and_nothing_else_is() {
        let long = [&b"\x41\x7f\x49"[..], &[b'/'; 200]].concat();
        let blocks: [(&[u8], &[u8]); 8] = [
            (b"\x3f\xe1\x1f\x41\x02/a\x83", b"\x3f\xe1\x1f\x41\x01x\x83"),
            (b"\x40\x02te\x02/b", b"\x40\x02te\x02/b"),
            // By the names of the two entries above.
            (
                b"\x0f\x2f\x02/c\x0f\x30\x02/d\xbf",
                b"\x0f\x2f\x02/c\x0f\x30\x01x\xbf",
            ),
            (b"\x81", b"\x01\x01x"),
            (b"\x11\x00", b"\x11\x01x"),
            (b"\x00\x0a:authority\x02/e", b"\x00\x0a:authority\x01x"),
            (
                b"\x00\x88\xb8\x3b\x53\x39\xec\x32\x7d\x7f\x81\x63",
                b"\x00\x88\xb8\x3b\x53\x39\xec\x32\x7d\x7f\x01x",
            ),
            (&long, b"\x41\x01x"),
        ];
        let mut fields = Fields::default();
        for (sent, expected) in blocks {
            assert_eq!(fields.replace_authority(sent).unwrap(), expected);
        }
    }
}
