//! Handles a failed execve.
//!
//! A program that is missing or may not be executed fails the start. A program that the kernel
//! cannot load counts as started, as under runc. Its process writes the reason to its standard
//! error, which is the app's log, and exits.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use linux::sys::process::Forked;
use nix::errno::Errno;
use object::elf::{ELFMAG, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, ReadCache};
use rustix::fs::{Access, AtFlags, CWD, accessat, getxattr};

/// The exit code that runc gives.
const CANNOT_LOAD: i32 = 255;
/// The kernel reads no more than this of a `#!` line.
const MAX_FIRST_LINE: u64 = 256;

/// Ends the process with an explanation. Returns only if `program` is not an executable file.
pub fn exit_if_executable(forked: &Forked, program: &CStr, cause: Errno) {
    let program = Path::new(OsStr::from_bytes(program.to_bytes()));
    let may_be_about_the_path = matches!(
        cause,
        Errno::ENOENT | Errno::EACCES | Errno::ENOTDIR | Errno::ELOOP | Errno::ENAMETOOLONG
    );
    if may_be_about_the_path && !is_executable_file(program) {
        return;
    }

    // This line has the words that people search for. It goes first, because the app's seccomp
    // filter may forbid the calls that the explanation needs.
    print_error(&format!(
        "exec {}: {}",
        program.display(),
        cause.desc().to_lowercase()
    ));
    if let Some(explanation) = explain(program, cause) {
        print_error(&format!("nacelle: {explanation}"));
    }
    forked.exit(CANNOT_LOAD)
}

/// Returns whether `path` is a regular file that the caller may execute.
pub fn is_executable_file(path: &Path) -> bool {
    path.is_file() && accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS).is_ok()
}

fn print_error(line: &str) {
    // There is nowhere else to report a failure to.
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Returns the likely reason why the kernel could not load `program`, if one can be found.
fn explain(program: &Path, cause: Errno) -> Option<String> {
    if cause == Errno::EPERM {
        let no_value: &mut [u8] = &mut [];
        getxattr(program, c"security.capability", no_value).ok()?;
        return Some("its file needs a capability that the app lacks; getcap names it".into());
    }
    if !matches!(cause, Errno::ENOEXEC | Errno::ENOENT | Errno::EACCES) {
        return None;
    }
    let file = File::open(program).ok()?;
    let mut start = Vec::new();
    (&file).take(MAX_FIRST_LINE).read_to_end(&mut start).ok()?;

    if let Some(rest) = start.strip_prefix(b"#!") {
        let line = rest.split(|byte| *byte == b'\n').next()?;
        let interpreter = line
            .split(|byte| matches!(byte, b' ' | b'\t'))
            .find(|word| !word.is_empty());
        let Some(interpreter) = interpreter else {
            return Some("its #! line names no interpreter".into());
        };
        return Some(explain_interpreter(interpreter, cause));
    }

    if !start.starts_with(&ELFMAG) {
        return Some("it is not a program, and has no #! line that names an interpreter".into());
    }
    if cause == Errno::ENOEXEC {
        return Some(format!(
            "it is damaged, or is for another architecture than {}",
            std::env::consts::ARCH
        ));
    }
    let file = ReadCache::new(file);
    let loader =
        loader_of::<FileHeader64<_>>(&file).or_else(|| loader_of::<FileHeader32<_>>(&file))?;
    Some(explain_interpreter(loader, cause))
}

fn explain_interpreter(interpreter: &[u8], cause: Errno) -> String {
    let path = Path::new(OsStr::from_bytes(interpreter));
    if path.exists() {
        return format!(
            "its interpreter {path:?} cannot be run: {}",
            cause.desc().to_lowercase()
        );
    }
    if interpreter.ends_with(b"\r") {
        return format!("its interpreter {path:?} is missing; the script has CRLF line ends");
    }
    format!("its interpreter {path:?} is missing")
}

/// Returns the path of the dynamic loader that an ELF program asks for.
fn loader_of<Header: FileHeader<Endian = Endianness>>(file: &ReadCache<File>) -> Option<&[u8]> {
    let header = Header::parse(file).ok()?;
    let endian = header.endian().ok()?;
    let segments = header.program_headers(endian, file).ok()?;
    segments
        .iter()
        .find_map(|segment| segment.interpreter(endian, file).ok()?)
}
