//! Chooses an app's AppArmor profile. The default profile is loaded each time the daemon starts, so
//! that an upgrade replaces it.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use protocol::bail_with_code;

use crate::request::{Profile, Security};

const DEFAULT: &str = "nacelle-default";
const DEFAULT_TEXT: &str = include_str!("../../../dist/nacelle-default.apparmor");
const PARSER: &str = "/sbin/apparmor_parser";
/// The kernel's list of the loaded profiles.
const LOADED: &str = "/sys/kernel/security/apparmor/profiles";

/// The state of AppArmor on this node. By default, it cannot be used.
#[derive(Default)]
pub struct AppArmor {
    is_usable: bool,
    /// Whether this daemon has loaded the default profile. The lock is held during the load.
    has_loaded_default: Mutex<bool>,
}

impl AppArmor {
    /// Finds out whether apps can use AppArmor, and if so loads the default profile.
    pub fn probe() -> Self {
        let is_enabled = is_enabled();
        let is_usable = is_enabled && Path::new(PARSER).exists() && fs::File::open(LOADED).is_ok();
        if is_enabled && !is_usable {
            tracing::warn!(
                "the kernel has AppArmor, but apps cannot: that needs {PARSER}, \
                 and access to {LOADED}"
            );
        }

        // If this fails, each app that needs the profile tries again.
        let mut has_loaded_default = false;
        if is_usable {
            match load_default() {
                Ok(()) => has_loaded_default = true,
                Err(error) => tracing::warn!("{error:#}"),
            }
        }
        Self {
            is_usable,
            has_loaded_default: Mutex::new(has_loaded_default),
        }
    }

    /// Returns the name of the app's profile, which is loaded, or `None` if the app is unconfined.
    pub fn profile_for(&self, security: &Security) -> Result<Option<String>> {
        let name = match &security.apparmor {
            Some(Profile::Unconfined) => return Ok(None),
            None if security.privileged || !self.is_usable => return Ok(None),
            Some(Profile::Default) if security.privileged => return Ok(None),
            Some(_) if !self.is_usable => {
                bail_with_code!(
                    FailedPrecondition,
                    "it asks for an AppArmor profile, and this node has no AppArmor"
                )
            }
            None | Some(Profile::Default) => DEFAULT,
            Some(Profile::Local(name)) => name,
        };
        self.ensure_loaded(name)?;
        Ok(Some(name.into()))
    }

    /// Checks that the kernel has a profile, and loads the default one if need be. This is done for
    /// each app, because a restart of the AppArmor service can unload profiles that the service
    /// does not know.
    fn ensure_loaded(&self, name: &str) -> Result<()> {
        let mut has_loaded_default = self.has_loaded_default.lock();
        let loaded = fs::read_to_string(LOADED).with_context(|| format!("read {LOADED}"))?;
        let is_loaded = loaded.lines().any(|line| {
            line.rsplit_once(" (")
                .is_some_and(|(listed, _)| listed == name)
        });

        if name == DEFAULT && !(is_loaded && *has_loaded_default) {
            load_default()?;
            *has_loaded_default = true;
        } else if !is_loaded {
            bail_with_code!(
                InvalidArgument,
                "the AppArmor profile {name:?} is not loaded"
            );
        }
        Ok(())
    }
}

/// Has the parser compile the default profile without loading it. Returns false, and runs nothing,
/// if the kernel has no AppArmor.
pub fn try_parser() -> Result<bool> {
    if !is_enabled() {
        return Ok(false);
    }
    run_parser(&["--skip-kernel-load"])?;
    Ok(true)
}

fn is_enabled() -> bool {
    fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|flag| flag.starts_with(b"Y"))
}

fn load_default() -> Result<()> {
    run_parser(&[]).with_context(|| format!("load the AppArmor profile {DEFAULT}"))
}

fn run_parser(flags: &[&str]) -> Result<()> {
    // Without an ABI line, a parser of version 3 or later may enforce classes of rules that the
    // profile does not know.
    let abi = if Path::new("/etc/apparmor.d/abi/3.0").exists() {
        "abi <abi/3.0>,\n"
    } else {
        ""
    };
    let mut parser = Command::new(PARSER)
        .args(["--replace", "--skip-cache"])
        .args(flags)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .with_context(|| format!("run {PARSER}"))?;
    let written = match parser.stdin.take() {
        Some(mut stdin) => write!(stdin, "{abi}{DEFAULT_TEXT}"),
        None => Ok(()),
    };

    let output = parser.wait_with_output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(written?)
}
