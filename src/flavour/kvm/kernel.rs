//! What a kernel has built in, and which of its modules a guest must load.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::bzimage::BzImage;
use super::compression;
use crate::support::{number, text};

/// Each module with the option that builds it.
const DRIVERS: [(&str, &str); 4] = [
    ("virtio_pci", "VIRTIO_PCI"),
    ("virtio_console", "VIRTIO_CONSOLE"),
    ("virtiofs", "VIRTIO_FS"),
    ("virtio_net", "VIRTIO_NET"),
];
/// It only gives free memory back to the host.
const BALLOON: &str = "virtio_balloon";
const BUILT_IN: &str = "BLK_DEV_INITRD DEVTMPFS TMPFS MEMCG CFS_BANDWIDTH CGROUP_BPF BPF_SYSCALL SECCOMP_FILTER PID_NS IPC_NS POSIX_MQUEUE UNIX";
const OLDEST: [u32; 2] = [5, 12];

pub struct Kernel {
    pub release: String,
    pub modules: PathBuf,
    pub image: Vec<u8>,
    /// Without it, only the drivers can be checked for.
    config: Option<String>,
}

impl Kernel {
    pub fn inspect(image: &Path, modules: Option<PathBuf>) -> Result<Self> {
        let bytes = std::fs::read(image).with_context(|| format!("read {}", image.display()))?;
        let named = || Some(modules.as_ref()?.file_name()?.to_str()?.to_owned());
        let release = BzImage::recognise(&bytes)
            .and_then(|image| image.release())
            .or_else(named)
            .with_context(|| {
                format!(
                    "{} is no bzImage; name its modules with --modules",
                    image.display()
                )
            })?;
        let modules = modules.unwrap_or_else(|| Path::new("/lib/modules").join(&release));
        // As a package has it, and as a build tree does.
        let configs = [
            image.with_file_name(format!("config-{release}")),
            modules.join("config"),
            modules.join("build/.config"),
        ];
        Ok(Self {
            config: configs.iter().find_map(|path| text::read(path).ok()),
            release,
            modules,
            image: bytes,
        })
    }

    fn is_configured(&self, option: &str) -> Option<bool> {
        let wanted = format!("CONFIG_{option}=y");
        self.config
            .as_ref()
            .map(|config| config.lines().any(|line| line == wanted))
    }

    /// Their names and contents, in the order to load them in. An error names all that the kernel lacks.
    pub fn modules_to_load(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let list = |name| text::read(&self.modules.join(name)).ok();
        let (dependencies, built_in) = (list("modules.dep"), list("modules.builtin"));
        ensure!(
            dependencies.is_some() || built_in.is_none(),
            "{} has no modules.dep; run depmod",
            self.modules.display()
        );
        ensure!(
            self.config.is_some() || built_in.is_some(),
            "there is no telling what the kernel {0} has: name its modules with --modules, or put config-{0} beside it",
            self.release
        );
        let is_file_of = |path: &str, module: &str| {
            path.rsplit('/')
                .next()
                .and_then(|file| file.split('.').next())
                .is_some_and(|name| name.replace('-', "_") == module)
        };
        let line_of = |module| {
            dependencies
                .iter()
                .flat_map(|text| text.lines())
                .find(|line| {
                    line.split(':')
                        .next()
                        .is_some_and(|path| is_file_of(path, module))
                })
        };
        let is_built_in = |module, option| {
            self.is_configured(option).or_else(|| {
                Some(
                    built_in
                        .as_ref()?
                        .lines()
                        .any(|path| is_file_of(path, module)),
                )
            })
        };

        let drivers = DRIVERS.iter().filter(|(module, option)| {
            line_of(module).is_none() && is_built_in(module, option) == Some(false)
        });
        let options = drivers.map(|(_, option)| *option).chain(
            BUILT_IN
                .split(' ')
                .filter(|option| self.is_configured(option) == Some(false)),
        );
        let lacking: Vec<_> = options.map(|option| format!("CONFIG_{option}")).collect();
        ensure!(
            lacking.is_empty(),
            "the kernel {} lacks {}, built in or in {}",
            self.release,
            lacking.join(", "),
            self.modules.display()
        );
        ensure!(
            number::version(&self.release)[..] >= OLDEST[..],
            "the kernel {} is older than {}.{}",
            self.release,
            OLDEST[0],
            OLDEST[1]
        );

        let mut paths = Vec::new();
        for line in DRIVERS
            .iter()
            .map(|(module, _)| *module)
            .chain([BALLOON])
            .filter_map(line_of)
        {
            // A module comes before what it needs.
            for path in line.split([':', ' ']).rev().filter(|path| !path.is_empty()) {
                paths.extend((!paths.contains(&path)).then_some(path));
            }
        }
        let read = |path: &str| {
            let content = read_module(&self.modules.join(path))
                .with_context(|| format!("read the module {path}"))?;
            Ok((path.rsplit('/').next().unwrap_or(path).to_owned(), content))
        };
        paths.into_iter().map(read).collect()
    }
}

fn read_module(path: &Path) -> std::io::Result<Vec<u8>> {
    let file = std::fs::read(path)?;
    Ok(compression::unpack(&file)?.unwrap_or(file))
}
