//! Finds out what a kernel has built in, and which of its modules a guest must load.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::bzimage::BzImage;
use super::compression;
use crate::support::{number, text};

/// The modules that a guest needs, each with the option that builds it.
const DRIVERS: [(&str, &str); 4] = [
    ("virtio_pci", "VIRTIO_PCI"),
    ("virtio_console", "VIRTIO_CONSOLE"),
    ("virtiofs", "VIRTIO_FS"),
    ("virtio_net", "VIRTIO_NET"),
];
/// This module is optional, since it only gives free memory back to the host.
const BALLOON: &str = "virtio_balloon";
/// The options that must be built in.
const REQUIRED_OPTIONS: [&str; 12] = [
    "BLK_DEV_INITRD",
    "DEVTMPFS",
    "TMPFS",
    "MEMCG",
    "CFS_BANDWIDTH",
    "CGROUP_BPF",
    "BPF_SYSCALL",
    "SECCOMP_FILTER",
    "PID_NS",
    "IPC_NS",
    "POSIX_MQUEUE",
    "UNIX",
];
const OLDEST_VERSION: [u32; 2] = [5, 12];

/// A kernel that is installed on the host.
pub struct Kernel {
    pub release: String,
    /// The directory of its modules, which need not exist.
    pub modules: PathBuf,
    /// The content of the kernel's file.
    pub image: Vec<u8>,
    /// The text of its configuration. Without that, only the drivers can be checked for.
    config: Option<String>,
}

impl Kernel {
    /// Reads the kernel at `image`, and finds its release, its modules and its configuration.
    pub fn inspect(image: &Path, modules: Option<PathBuf>) -> Result<Self> {
        let bytes = std::fs::read(image).with_context(|| format!("read {}", image.display()))?;
        let release = find_release(&bytes, image, modules.as_deref()).with_context(|| {
            format!(
                "{} is no bzImage; name its modules with --modules",
                image.display()
            )
        })?;
        let modules = modules.unwrap_or_else(|| Path::new("/lib/modules").join(&release));

        // Look for the configuration where packages put it, and where a build tree has it.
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

    /// Returns the file name and content of each module that a guest must load, in the order to
    /// load them in. If the kernel is not suitable, the error names all that it lacks.
    pub fn modules_to_load(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let lists = ModuleLists::read(&self.modules);
        self.check(&lists)?;
        self.read_modules(&lists.boot_order())
    }

    /// Returns the same for `drivers`, which a guest loads only once it needs them. A kernel may
    /// lack those.
    pub fn later_modules(&self, drivers: &[&str]) -> Result<Vec<(String, Vec<u8>)>> {
        let lists = ModuleLists::read(&self.modules);
        let loaded = lists.boot_order();
        let mut paths = lists.load_order(drivers.iter().copied());
        paths.retain(|path| !loaded.contains(path));
        self.read_modules(&paths)
    }

    fn read_modules(&self, paths: &[&str]) -> Result<Vec<(String, Vec<u8>)>> {
        let mut modules = Vec::new();
        for path in paths {
            let content = read_module(&self.modules.join(path))
                .with_context(|| format!("read the module {path}"))?;
            modules.push((file_name(path).to_owned(), content));
        }
        Ok(modules)
    }

    /// Checks that the kernel has all that a guest needs.
    fn check(&self, lists: &ModuleLists) -> Result<()> {
        ensure!(
            lists.dependencies.is_some() || lists.built_in.is_none(),
            "{} has no modules.dep; run depmod",
            self.modules.display()
        );
        ensure!(
            self.config.is_some() || lists.built_in.is_some(),
            "there is no telling what the kernel {0} has: name its modules with --modules, \
             or put config-{0} beside it",
            self.release
        );

        let lacking = self.lacking_options(lists);
        ensure!(
            lacking.is_empty(),
            "the kernel {} lacks {}, built in or in {}",
            self.release,
            lacking.join(", "),
            self.modules.display()
        );
        ensure!(
            number::version(&self.release)[..] >= OLDEST_VERSION[..],
            "the kernel {} is older than {}.{}",
            self.release,
            OLDEST_VERSION[0],
            OLDEST_VERSION[1]
        );
        Ok(())
    }

    /// Returns the options that a guest needs and that the kernel is known to lack.
    fn lacking_options(&self, lists: &ModuleLists) -> Vec<String> {
        let mut lacking = Vec::new();
        for (module, option) in DRIVERS {
            let is_built_in = self
                .is_configured(option)
                .or_else(|| lists.is_built_in(module));
            if lists.dependency_line(module).is_none() && is_built_in == Some(false) {
                lacking.push(format!("CONFIG_{option}"));
            }
        }
        for option in REQUIRED_OPTIONS {
            if self.is_configured(option) == Some(false) {
                lacking.push(format!("CONFIG_{option}"));
            }
        }
        lacking
    }

    /// Returns whether `option` is built in, or `None` if the configuration was not found.
    fn is_configured(&self, option: &str) -> Option<bool> {
        let config = self.config.as_ref()?;
        let wanted = format!("CONFIG_{option}=y");
        Some(config.lines().any(|line| line == wanted))
    }
}

/// The lists in a kernel's directory of modules. Each is `None` if it cannot be read.
struct ModuleLists {
    /// The text of `modules.dep`. Each line has a module's path, a colon, and the paths it needs.
    dependencies: Option<String>,
    /// The text of `modules.builtin`, which has one path on each line.
    built_in: Option<String>,
}

impl ModuleLists {
    fn read(dir: &Path) -> Self {
        Self {
            dependencies: text::read(&dir.join("modules.dep")).ok(),
            built_in: text::read(&dir.join("modules.builtin")).ok(),
        }
    }

    fn dependency_line(&self, module: &str) -> Option<&str> {
        self.dependencies.as_ref()?.lines().find(|line| {
            let path = line.split(':').next().unwrap_or(line);
            is_file_of(path, module)
        })
    }

    fn is_built_in(&self, module: &str) -> Option<bool> {
        let paths = self.built_in.as_ref()?;
        Some(paths.lines().any(|path| is_file_of(path, module)))
    }

    /// Returns the paths of the modules that a guest loads as it boots.
    fn boot_order(&self) -> Vec<&str> {
        let drivers = DRIVERS.iter().map(|(module, _)| *module);
        self.load_order(drivers.chain([BALLOON]))
    }

    /// Returns the paths of `modules`, each after those that it needs.
    fn load_order<'a>(&self, modules: impl Iterator<Item = &'a str>) -> Vec<&str> {
        let mut paths = Vec::new();
        for module in modules {
            let Some(line) = self.dependency_line(module) else {
                continue;
            };
            // Read the line backwards, since it lists a module before those that it needs.
            for path in line.split([':', ' ']).rev() {
                if !path.is_empty() && !paths.contains(&path) {
                    paths.push(path);
                }
            }
        }
        paths
    }
}

/// Returns the release that a bzImage states, or else the name of the directory of modules. Other
/// kernels, such as those of arm64, state none, but packages install them as `vmlinuz-RELEASE`.
fn find_release(image: &[u8], path: &Path, modules: Option<&Path>) -> Option<String> {
    if let Some(image) = BzImage::recognise(image)
        && let Some(release) = image.release()
    {
        return Some(release);
    }
    let release = match modules {
        Some(dir) => dir.file_name()?.to_str()?,
        None => path.file_name()?.to_str()?.strip_prefix("vmlinuz-")?,
    };
    Some(release.to_owned())
}

/// Returns whether `path` is the file of `module`. A file's name may have dashes for underscores.
fn is_file_of(path: &str, module: &str) -> bool {
    let stem = file_name(path).split('.').next().unwrap_or_default();
    stem.replace('-', "_") == module
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Reads a module, and unpacks it if it is compressed.
fn read_module(path: &Path) -> std::io::Result<Vec<u8>> {
    let file = std::fs::read(path)?;
    Ok(compression::unpack(&file)?.unwrap_or(file))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_states_no_release_is_known_by_its_modules_or_its_name() {
        let release = |path: &str, modules: Option<&str>| {
            find_release(b"an arm64 image", Path::new(path), modules.map(Path::new))
        };
        assert_eq!(
            release("/boot/vmlinuz-6.12.1-arm64", None).unwrap(),
            "6.12.1-arm64"
        );
        assert_eq!(
            release("/boot/vmlinuz-old", Some("/lib/modules/6.1.0")).unwrap(),
            "6.1.0"
        );
        assert_eq!(release("/src/linux/arch/arm64/boot/Image", None), None);
    }
}
