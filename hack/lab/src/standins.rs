//! Builds stand-ins for the public images that Kubernetes' test suites pull. They are made
//! from this machine's programs.

use std::path::Path;

use serde_json::json;

use crate::image::{EntryType, GROUP, Image, Layer, PASSWD, compile};
use crate::registry::Registry;
use crate::shell::{read_tool, tool};

/// The path of the images of Kubernetes' e2e tests.
const E2E: &str = "e2e-test-images";
/// The path of critest's own images.
const CRI: &str = "k8s-staging-cri-tools";

/// The `/etc/nsswitch.conf` of the images that have glibc's programs.
const NAME_SERVICES: &str = "hosts: files dns\n";

/// A C program that prints its effective user ID.
const PRINT_EUID_SOURCE: &str = r#"#include <stdio.h>
#include <unistd.h>
int main(void) { printf("Effective uid: %d\n", geteuid()); }"#;

/// Pushes the images that critest pulls, which the other suites need too. Returns the busybox
/// image that they are built on.
pub fn push_basic(registry: &Registry) -> Image {
    let base = Image::empty()
        .layer(Layer::busybox(&tool("busybox")))
        .with("Cmd", json!(["sh"]));
    registry.push("library/busybox:latest", &base);
    push_as(
        registry,
        E2E,
        &["busybox:1.29-2", "busybox:1.37.0-2", "ipc-utils:1.4"],
        &base,
    );
    push_pause(registry);
    push_web_servers(registry, &base);
    push_setuid_image(registry, &base);
    push_images_with_users(registry, &base);
    push_images_for_tag_tests(registry, &base);
    base
}

/// Pushes one image under several names, each of them below `path`.
fn push_as(registry: &Registry, path: &str, names: &[&str], image: &Image) {
    for name in names {
        registry.push(&format!("{path}/{name}"), image);
    }
}

fn push_web_servers(registry: &Registry, base: &Image) {
    let nginx_on = |port| {
        base.clone()
            .layer(nginx(port))
            .with("Cmd", json!(["nginx", "-g", "daemon off;"]))
    };
    let names = ["nginx:1.14-2", "nginx:1.27.0-2", "nginx:1.28.0-2"];
    push_as(registry, E2E, &names, &nginx_on(80));
    let architecture = base.config["architecture"].as_str().unwrap();
    registry.push(
        &format!("{CRI}/hostnet-nginx-{architecture}:latest"),
        &nginx_on(12003),
    );

    let httpd = base
        .clone()
        .layer(Layer::default().file("var/www/index.html", "ok\n"))
        .with(
            "Cmd",
            json!(["sh", "-c", "echo httpd; exec httpd -f -h /var/www"]),
        );
    registry.push(&format!("{E2E}/httpd:2.4.39-4"), &httpd);
}

/// Pushes the image with which the suites check `no_new_privs`.
fn push_setuid_image(registry: &Registry, base: &Image) {
    let program = compile(PRINT_EUID_SOURCE);
    let layer = Layer::default().entry(EntryType::Regular, "bin/euid", 0o4755, "", &program);
    let image = base.clone().layer(layer).with("Cmd", json!(["/bin/euid"]));
    push_as(registry, E2E, &["nonewprivs:1.3", "nonewprivs:1.4"], &image);
}

fn push_images_with_users(registry: &Registry, base: &Image) {
    registry.push(
        &format!("{E2E}/nonroot:1.5"),
        &base.clone().with("User", "1234"),
    );
    for (name, user) in [
        ("uid", "1002"),
        ("username", "www-data"),
        ("uid-group", "1003:1004"),
        ("username-group", "www-data:1004"),
    ] {
        let image = base.clone().with("User", user);
        registry.push(&format!("{CRI}/test-image-user-{name}:latest"), &image);
    }
    let image = base
        .clone()
        .layer(account("default-user"))
        .with("User", "1000");
    registry.push(&format!("{CRI}/test-image-predefined-group:latest"), &image);
}

/// Pushes the images that critest lists and removes. Names in the same string share an image.
fn push_images_for_tag_tests(registry: &Registry, base: &Image) {
    for names in [
        "1:latest",
        "2:latest",
        "3:latest",
        "latest:latest",
        "tag:test",
        "tag:all",
        "tags:1 tags:2 tags:3",
    ] {
        let image = base.clone().layer(Layer::default().file("marker", names));
        for name in names.split(' ') {
            registry.push(&format!("{CRI}/test-image-{name}"), &image);
        }
    }
}

/// Pushes the pause image, which other runtimes need for every pod. Each tag gets an image of its
/// own, because critest counts an image's tags.
pub fn push_pause(registry: &Registry) {
    let pause = Image::pause();
    for tag in ["3.9", "3.10", "3.10.1", "3.10.2"] {
        registry.push(
            &format!("pause:{tag}"),
            &pause.clone().with("Labels", json!({"version": tag})),
        );
    }
}

/// Pushes the images that both the node e2e suite and the cluster's suite pull. `base` is the result
/// of [`push_basic`]. Returns the agnhost image.
pub fn push_for_e2e(registry: &Registry, base: &Image) -> Image {
    // The suites use options of nc and timeout that busybox lacks. These come first on the PATH.
    let programs = Layer::default()
        .with_libraries(&["/bin/bash", "/usr/bin/{curl,dig,getent,nc.openbsd,timeout}"])
        .file("etc/nsswitch.conf", NAME_SERVICES)
        .symlink("usr/bin/nc", "nc.openbsd");
    let own = Layer::default()
        .program("agnhost", read_tool("agnhost"))
        .symlink("agnhost-2", "agnhost")
        .dir("uploads", 0o755)
        .file("localhost.crt", read_tool("localhost.crt"))
        .file("localhost.key", read_tool("localhost.key"));
    let agnhost = base
        .clone()
        .layer(programs)
        .layer(own)
        .layer(account("user-defined-in-image"));
    let agnhost = agnhost
        .with("Entrypoint", json!(["/agnhost"]))
        .with("Cmd", json!(["pause"]));
    push_as(registry, E2E, &["agnhost:2.55", "agnhost:2.66.1"], &agnhost);

    let glibc =
        Layer::default().with_libraries(&["/bin/bash", "/bin/hostname", "/usr/bin/{dig,getent}"]);
    let glibc = base
        .clone()
        .layer(glibc.file("etc/nsswitch.conf", NAME_SERVICES));
    registry.push(&format!("{E2E}/glibc-dns-testing:2.1.1"), &glibc);
    agnhost
}

/// Pushes the images that only the cluster's suite pulls. `agnhost` is the result of
/// [`push_for_e2e`].
pub fn push_for_cluster(registry: &Registry, agnhost: &Image) {
    for name in ["nautilus", "kitten"] {
        let page = json!({"image": format!("{name}.jpg")}).to_string();
        // One spec mounts such an image as a volume, and looks for the public one's base in it.
        let files = Layer::default()
            .file("data.json", page)
            .file("etc/os-release", "NAME=\"A stand-in for Alpine Linux\"\n");
        let image = agnhost
            .clone()
            .layer(files)
            .with("Cmd", json!(["test-webserver"]));
        registry.push(&format!("{E2E}/{name}:1.8"), &image);
    }

    let server = Layer::default().program("sample-apiserver", read_tool("sample-apiserver"));
    let server = Image::empty()
        .layer(server)
        .with("Entrypoint", json!(["/sample-apiserver"]));
    registry.push(&format!("{E2E}/sample-apiserver:1.29.2"), &server);
}

/// Returns a layer with this machine's nginx, set up to serve one page on `port`.
fn nginx(port: u16) -> Layer {
    let server = format!("server {{ listen {port}; root /var/www; }}");
    let config = format!(
        "user www-data; pid /var/run/nginx.pid; error_log stderr; events {{}} \
         http {{ access_log off; {server} }}"
    );
    assert!(
        Path::new("/usr/sbin/nginx").exists(),
        "nginx is missing; hack/conformance installs it"
    );
    Layer::default()
        .with_libraries(&["/usr/sbin/nginx"])
        .dir("var/lib/nginx", 0o755)
        .dir("var/log/nginx", 0o755)
        .file("etc/nginx/nginx.conf", config)
        .file("var/www/index.html", "ok\n")
}

/// Returns a layer that adds a user with the ID 1000, who is also in group 50000.
fn account(name: &str) -> Layer {
    Layer::default()
        .file(
            "etc/passwd",
            format!("{PASSWD}{name}:x:1000:1000::/home:/bin/sh\n"),
        )
        .file(
            "etc/group",
            format!("{GROUP}{name}:x:1000:\ngroup-defined-in-image:x:50000:{name}\n"),
        )
}
