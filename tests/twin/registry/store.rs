//! Compares what the image service says about the images that it has.

use lab::api::{ImageFilter, ImageFsInfoRequest, ImageSpec, ListImagesRequest};
use lab::call;
use lab::image::{Image, Layer};
use lab::twin::twin;

use super::outcome;

#[test]
fn names_are_looked_up_as_containerd_does() {
    twin(|side| {
        let image = Image::empty()
            .layer(Layer::default().file("file", ""))
            .with("User", "7:8");
        side.registry.push("team/app:1", &image);
        for host in ["z.example", "my_host.example", "A.example"] {
            side.expect(
                format!("pull from {host}"),
                outcome(side.try_pull(&format!("{host}/team/app:1"), None)),
                "pulled",
            );
        }

        let id = image.id();
        let found = side.image(&image.id()).unwrap();
        side.note(
            "names",
            format!("{:?} {:?}", found.repo_tags, found.repo_digests),
        );
        side.expect(
            "user",
            format!("{:?} {:?}", found.uid.map(|uid| uid.value), found.username),
            "Some(7) \"\"",
        );
        side.expect(
            "pull an ID",
            outcome(side.try_pull(&id[7..], None)),
            "failed",
        );

        let tag_and_digest = found.repo_digests[0].replace('@', ":other@");
        for (what, name, is_found) in [
            ("bare ID", &id[7..], true),
            ("start of an ID", &id[7..19], true),
            ("short start with its algorithm", &id[..11], true),
            ("short start", &id[7..11], false),
            ("tag and digest", &tag_and_digest, true),
            ("invalid name", "Not A Name", false),
        ] {
            side.expect(
                format!("status by {what}"),
                side.image(name).is_some(),
                is_found,
            );
        }

        side.expect(
            "remove an invalid name",
            side.try_remove_image("Not A Name").is_ok(),
            true,
        );

        let filter = ImageFilter {
            image: Some(ImageSpec {
                image: id.clone(),
                ..ImageSpec::default()
            }),
        };
        let request = ListImagesRequest {
            filter: Some(filter),
        };
        let listed = call!(side.images.list_images(request)).unwrap().images;
        side.expect("a list's filter counts", listed.len() == 1, true);

        side.remove_image("z.example/team/app:1");
        side.expect("one name removes all", side.image(&id).is_none(), true);
    });
}

#[test]
fn the_sizes_of_images_add_up_to_the_space_that_they_take() {
    twin(|side| {
        let base = Image::empty().layer(Layer::default().file("base", vec![1; 8 << 20]));
        for name in ["a", "b", "c", "d"] {
            side.publish(
                &format!("team/{name}:1"),
                &base.clone().layer(Layer::default().file(name, "")),
            );
        }

        let images = call!(side.images.list_images(ListImagesRequest::default()))
            .unwrap()
            .images;
        let total: u64 = images.iter().map(|image| image.size).sum();
        let filesystems = call!(side.images.image_fs_info(ImageFsInfoRequest {}))
            .unwrap()
            .image_filesystems;
        side.expect(
            "sizes add up",
            total.abs_diff(filesystems[0].used_bytes.unwrap().value) < 64 << 10,
            true,
        );

        for name in ["a", "b", "c"] {
            side.remove_image(&format!("team/{name}:1"));
        }
        side.expect(
            "MiB of the last image",
            side.image("team/d:1").unwrap().size >> 20,
            8,
        );
    });
}
