//! An image of the size, and with the mix of files, of a distribution with a toolchain.

use lab::image::{Compression, Image};
use lab::sh;

/// Busybox, and 333 MiB of this machine's programs, libraries and data in six gzip layers. They are made once.
pub fn large_image() -> Image {
    let dir = std::env::var("NACELLE_CACHE").unwrap() + "/large-image";
    sh(&format!(
        r#"[ ! -d '{dir}' ] || exit 0; mkdir -p '{dir}.new'; cd '{dir}.new'
           find /usr/bin /usr/include /usr/lib /usr/share -type f -size -8M -printf '%s %p\n' | sort -k 2 >all
           # Six runs of neighbours, evenly spread, each file after its directories.
           awk 'NR == FNR {{ sixth += $1 / 6; next }}
                {{ layer = int(before / sixth); before += $1 }}
                taken[layer] < 333 * 1048576 / 6 {{
                  taken[layer] += $1; sub(/^[0-9]+ \//, ""); count = split($0, parts, "/"); path = ""
                  for (i = 1; i <= count; i++) {{ path = path (i > 1 ? "/" : "") parts[i]; if (!seen[layer, path]++) print path >(layer ".list") }}
                }}' all all
           for layer in 0 1 2 3 4 5; do
             tar -C / -cf $layer --no-recursion --verbatim-files-from --files-from $PWD/$layer.list; sha256sum <$layer | cut -c 1-64 >$layer.id; gzip $layer
           done; mv '{dir}.new' '{dir}'"#
    ));
    (0..6).fold(Image::busybox(), |image, layer| {
        let (id, blob) = (
            sh(&format!("cat '{dir}/{layer}.id'")),
            std::fs::read(format!("{dir}/{layer}.gz")).unwrap(),
        );
        image.blob(format!("sha256:{id}"), Compression::Gzip, blob)
    })
}
