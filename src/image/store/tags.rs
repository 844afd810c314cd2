//! Gives an image a further tag, or takes one away.

use anyhow::Result;
use protocol::bail_with_code;

use super::Images;
use crate::image::reference::{Reference, Version};

impl Images {
    /// Makes `tag` mean the image `name`, whatever it has meant before. It blocks.
    pub fn tag(&self, name: &str, tag: &str) -> Result<()> {
        self.add(self.get(name)?.image, &parse_tag(tag)?, None, None)?;
        Ok(())
    }

    /// Takes a tag away from its image, which stays. It blocks.
    pub fn untag(&self, tag: &str) -> Result<()> {
        let tag = parse_tag(tag)?.to_string();
        let mut unread = self.writer.lock();
        self.read_records(&mut unread);
        let Some(entry) = self.owner_without_tag(&tag) else {
            unread.check_name(&tag)?;
            bail_with_code!(NotFound, "no image has the tag {tag}");
        };
        self.save(&entry)?;
        self.by_id.write().insert(entry.id_hex(), entry);
        Ok(())
    }
}

fn parse_tag(text: &str) -> Result<Reference> {
    let reference: Reference = text.parse()?;
    if !matches!(reference.version, Version::Tag(_)) {
        bail_with_code!(InvalidArgument, "{text} has a digest, and is not a tag");
    }
    Ok(reference)
}
