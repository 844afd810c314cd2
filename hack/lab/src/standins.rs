//! Stand-ins for the public images that critest and the node e2e suite pull, made from this machine's programs.

use std::path::Path;

use serde_json::json;

use crate::image::{EntryType, GROUP, Image, Layer, PASSWD, compile};
use crate::registry::Registry;
use crate::shell::tool;

const E2E: &str = "e2e-test-images";
const CRI: &str = "k8s-staging-cri-tools";

/// What critest pulls, which the node e2e suite needs too.
pub fn push_basic(registry: &Registry) -> Image {
    let base = Image::empty()
        .layer(Layer::busybox(&tool("busybox")))
        .with("Cmd", json!(["sh"]));
    let push = |prefix: &str, names: &str, image: &Image| {
        names
            .split(' ')
            .for_each(|name| drop(registry.push(&format!("{prefix}/{name}"), image)));
    };
    push("library", "busybox:latest", &base);
    push(E2E, "busybox:1.29-2 busybox:1.37.0-2 ipc-utils:1.4", &base);
    push(E2E, "nonroot:1.5", &base.clone().with("User", "1234"));
    push_pause(registry);

    let web = |port| {
        base.clone()
            .layer(nginx(port))
            .with("Cmd", json!(["nginx", "-g", "daemon off;"]))
    };
    push(E2E, "nginx:1.14-2 nginx:1.27.0-2 nginx:1.28.0-2", &web(80));
    push(
        CRI,
        &format!(
            "hostnet-nginx-{}:latest",
            base.config["architecture"].as_str().unwrap()
        ),
        &web(12003),
    );
    let httpd = base
        .clone()
        .layer(Layer::default().file("var/www/index.html", "ok\n"));
    push(
        E2E,
        "httpd:2.4.39-4",
        &httpd.with(
            "Cmd",
            json!(["sh", "-c", "echo httpd; exec httpd -f -h /var/www"]),
        ),
    );
    let euid = compile(
        "#include <stdio.h>\n#include <unistd.h>\nint main(void) { printf(\"Effective uid: %d\\n\", geteuid()); }",
    );
    let setuid = base.clone().layer(Layer::default().entry(
        EntryType::Regular,
        "bin/euid",
        0o4755,
        "",
        &euid,
    ));
    push(
        E2E,
        "nonewprivs:1.3 nonewprivs:1.4",
        &setuid.with("Cmd", json!(["/bin/euid"])),
    );

    for (name, user) in [
        ("uid", "1002"),
        ("username", "www-data"),
        ("uid-group", "1003:1004"),
        ("username-group", "www-data:1004"),
    ] {
        push(
            CRI,
            &format!("test-image-user-{name}:latest"),
            &base.clone().with("User", user),
        );
    }
    push(
        CRI,
        "test-image-predefined-group:latest",
        &base
            .clone()
            .layer(account("default-user"))
            .with("User", "1000"),
    );
    for tags in [
        "1:latest",
        "2:latest",
        "3:latest",
        "latest:latest",
        "tag:test",
        "tag:all",
        "tags:1 tags:2 tags:3",
    ] {
        let image = base.clone().layer(Layer::default().file("marker", tags));
        tags.split(' ')
            .for_each(|tag| push(CRI, &format!("test-image-{tag}"), &image));
    }
    base
}

/// Other runtimes need it for every pod. Each tag is an image of its own, because critest counts an image's tags.
pub fn push_pause(registry: &Registry) {
    let pause = Image::pause();
    for tag in ["3.9", "3.10", "3.10.1", "3.10.2"] {
        registry.push(
            &format!("pause:{tag}"),
            &pause.clone().with("Labels", json!({"version": tag})),
        );
    }
}

pub fn push_for_node_e2e(registry: &Registry, base: &Image) {
    let read = |name| std::fs::read(tool(name)).unwrap();
    let programs = Layer::default().with_libraries(&["/bin/bash", "/usr/bin/curl"]);
    let own = Layer::default()
        .program("agnhost", read("agnhost"))
        .symlink("agnhost-2", "agnhost")
        .dir("uploads", 0o755)
        .file("localhost.crt", read("localhost.crt"))
        .file("localhost.key", read("localhost.key"));
    let agnhost = base
        .clone()
        .layer(programs)
        .layer(own)
        .layer(account("user-defined-in-image"));
    let agnhost = agnhost
        .with("Entrypoint", json!(["/agnhost"]))
        .with("Cmd", json!(["pause"]));
    ["2.55", "2.66.1"]
        .iter()
        .for_each(|tag| drop(registry.push(&format!("{E2E}/agnhost:{tag}"), &agnhost)));

    let glibc = Layer::default().with_libraries(&["/bin/bash", "/bin/hostname", "/usr/bin/getent"]);
    let glibc = base
        .clone()
        .layer(glibc.file("etc/nsswitch.conf", "hosts: files dns\n"));
    registry.push(&format!("{E2E}/glibc-dns-testing:2.1.1"), &glibc);
}

fn nginx(port: u16) -> Layer {
    let server = format!("server {{ listen {port}; root /var/www; }}");
    let config = format!(
        "user www-data; pid /var/run/nginx.pid; error_log stderr; events {{}} http {{ access_log off; {server} }}"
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

/// User 1000, who is in group 50000.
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
