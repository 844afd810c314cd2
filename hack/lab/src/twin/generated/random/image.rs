//! Draws the choices for an image.

use super::{Candidate, Chooser};
use crate::twin::generated::case::ImageChoice;
use crate::twin::generated::layers;

const PASSWD_FILES: [&str; 5] = [
    "root:x:0:0::/root:/bin/sh\n\
     app:x:1000:1001::/home/app:/bin/sh\n\
     alias:x:1000:7::/home/alias:/bin/sh\n",
    "root:x:0:0::/root:/bin/sh\r\napp:x:1000:1001::/home/app\r\n",
    "root:x:0:0:::\napp:x:1000\n",
    "root:x:0:0::/root:\n\n  app:x:1000:::/home/app:/bin/sh",
    "",
];
const GROUP_FILES: [&str; 4] = [
    "root:x:0:root\nstaff:x:50:app,root\napp:x:1001:app\nalias:x:60:alias\n",
    "# groups\nstaff:x:50:root,app\r\nwheel:x:10:root\r\n",
    "staff:x:50\nstaff:x:51:app\n",
    "",
];
const LAYER_PATHS: [&str; 6] = ["data", "data/a", "data/a/b", "data/b", "data/b/c", "data/c"];

const USERS: [&str; 10] = [
    "1000",
    "app",
    "alias",
    "1003:1004",
    "app:staff",
    "1000:50",
    "1003:nosuch",
    "nosuch",
    "root",
    "0:0",
];
const VARIABLES: [&str; 8] = [
    "PATH=/bin",
    "HOME=/image",
    "HOME=",
    "A=1",
    "A=2",
    "TERM=vt100",
    "HOSTNAME",
    "NOVALUE",
];
const WORKING_DIRECTORIES: [&str; 3] = ["/data", "/data/b", "/srv/new"];
const DECLARED_VOLUMES: [&str; 8] = [
    "/data", "data", "/data/a/", "/tmp", "/run", "/etc", "/dev/shm", "/var/run",
];
const STOP_SIGNALS: [&str; 4] = ["SIGQUIT", "usr2", "3", "SIGRTMIN+3"];

impl Chooser {
    /// Draws an image's configuration and the entries of its layers.
    pub(super) fn image(&mut self) -> Vec<ImageChoice> {
        // A pull is the slowest part of a case, so a third of the cases share the plain image.
        if self.one_in(3) {
            return Vec::new();
        }
        let mut candidates = self.config_candidates();
        candidates.extend(self.system_file_candidates());
        let mut image = self.some_of(candidates);

        let mut tree = layers::Tree::default();
        for _ in 0..self.0.usize(..14) {
            let entry = self.layer_entry();
            if tree.try_add(&entry) {
                image.push(entry);
            }
        }
        image
    }

    fn config_candidates(&mut self) -> Vec<Candidate<ImageChoice>> {
        use ImageChoice::*;

        vec![
            (3, ImageUser(self.text(&USERS))),
            (3, ImageVariable(self.text(&VARIABLES))),
            (4, ImageVariable(self.text(&VARIABLES))),
            (5, ImageWorkingDirectory(self.text(&WORKING_DIRECTORIES))),
            (4, DeclaredVolume(self.text(&DECLARED_VOLUMES))),
            (6, ImageStopSignal(self.text(&STOP_SIGNALS))),
            (4, Cmd(self.text(&["from-image", ""]))),
        ]
    }

    /// Draws entries for the paths that a runtime reads, or mounts something on.
    fn system_file_candidates(&mut self) -> Vec<Candidate<ImageChoice>> {
        let resolv_targets = ["../run/resolve/stub", "/data/resolv"];
        vec![
            (4, file("etc/passwd", self.pick(&PASSWD_FILES))),
            (4, file("etc/group", self.pick(&GROUP_FILES))),
            (8, self.root_directory()),
            (8, symlink("etc/resolv.conf", self.pick(&resolv_targets))),
            (5, symlink("var/run", self.pick(&["/run", "../run"]))),
            (25, symlink("dev", self.pick(&["/devices", "tmp"]))),
        ]
    }

    fn root_directory(&mut self) -> ImageChoice {
        ImageChoice::Directory {
            path: "./".into(),
            mode: self.pick(&[0o700, 0o555, 0o777]),
            owner: self.pick(&[0, 1000]),
        }
    }

    /// Draws one entry below `/data`, or the start of a new layer.
    fn layer_entry(&mut self) -> ImageChoice {
        use ImageChoice::*;

        let path = self.text(&LAYER_PATHS);
        let owner = self.pick(&[0, 0, 1000]);
        match self.0.u32(..17) {
            0..3 | 14 => NextLayer,
            3..6 => Directory {
                path,
                mode: self.pick(&[0o755, 0o750, 0o2775, 0o1777]),
                owner,
            },
            6 | 7 => File {
                path,
                mode: self.pick(&[0o644, 0o600, 0o4755]),
                owner,
                text: self.text(&["one", "two"]),
            },
            8 => Symlink {
                path,
                target: self.text(&["/tmp", "../etc", "missing"]),
            },
            9 | 15 | 16 => whiteout(&path),
            10 => file(&format!("{path}/.wh..wh..opq"), ""),
            11 => LinkedFiles(format!("{path}/first"), format!("{path}/second")),
            12 => Fifo(format!("{path}/fifo")),
            _ => NullDevice(format!("{path}/null")),
        }
    }
}

fn file(path: &str, text: &str) -> ImageChoice {
    ImageChoice::File {
        path: path.into(),
        mode: 0o644,
        owner: 0,
        text: text.into(),
    }
}

fn symlink(path: &str, target: &str) -> ImageChoice {
    ImageChoice::Symlink {
        path: path.into(),
        target: target.into(),
    }
}

/// Returns the entry that removes `path` from the lower layers.
fn whiteout(path: &str) -> ImageChoice {
    match path.rsplit_once('/') {
        Some((parent, name)) => file(&format!("{parent}/.wh.{name}"), ""),
        None => file(&format!(".wh.{path}"), ""),
    }
}
