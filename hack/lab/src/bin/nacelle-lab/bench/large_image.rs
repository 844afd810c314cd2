//! Builds an image that is as large as a distribution with a toolchain, and has a similar mix of
//! files.

use lab::image::{Compression, Image, Layer};
use lab::sh;
use lab::shell::tool;

/// A script that writes the layers into `$dir`, unless they exist. For each layer, `N.gz` is its
/// blob and `N.id` is the hash of its uncompressed archive. The layer `whole` has all of the others.
const MAKE_LAYERS: &str = r#"
[ ! -f "$dir/whole.gz" ] || exit 0
rm -rf "$dir"
mkdir -p "$dir.new"
cd "$dir.new"
find /usr/bin /usr/include /usr/lib /usr/share -type f -size -8M -printf '%s %p\n' | sort -k 2 >all

# Divide the sorted files into six parts of equal size. Each layer takes the first files of one
# part, until it has a sixth of 333 MiB. Each file is listed after its directories.
awk 'NR == FNR { sixth += $1 / 6; next }
     { layer = int(before / sixth); before += $1 }
     taken[layer] < 333 * 1048576 / 6 {
       taken[layer] += $1
       sub(/^[0-9]+ \//, "")
       count = split($0, parts, "/")
       path = ""
       for (i = 1; i <= count; i++) {
         path = path (i > 1 ? "/" : "") parts[i]
         if (!seen[layer, path]++) print path >(layer ".list")
       }
     }' all all

awk '!seen[$0]++' ?.list >whole.list

for layer in 0 1 2 3 4 5 whole; do
  tar -C / -cf $layer --no-recursion --verbatim-files-from --files-from $PWD/$layer.list
  sha256sum <$layer | cut -c 1-64 >$layer.id
  gzip $layer
done
mv "$dir.new" "$dir"
"#;

/// Returns `base` with six gzip layers on top, which hold 333 MiB of this machine's programs,
/// libraries and data. The layers are made once, and then kept in the cache.
pub fn with_six_layers(base: Image) -> Image {
    with_layers(base, &["0", "1", "2", "3", "4", "5"])
}

/// Returns `base` with the same files on top, in one layer.
pub fn with_one_layer(base: Image) -> Image {
    with_layers(base, &["whole"])
}

/// Returns a busybox in one gzip layer, which it shares only with those of the same `mark`.
pub fn small_image(mark: &str) -> Image {
    let layer = Layer::busybox(&tool("busybox-static")).file("mark", mark);
    Image::empty().archive(layer.finish(), Compression::Gzip)
}

fn with_layers(mut image: Image, layers: &[&str]) -> Image {
    let dir = std::env::var("NACELLE_CACHE").unwrap() + "/large-image";
    sh(&format!("dir='{dir}'{MAKE_LAYERS}"));
    for layer in layers {
        let hash = sh(&format!("cat '{dir}/{layer}.id'"));
        let blob = std::fs::read(format!("{dir}/{layer}.gz")).unwrap();
        image = image.blob(format!("sha256:{hash}"), Compression::Gzip, blob);
    }
    image
}
