//! Loads seccomp filters, and encodes the few classic BPF instructions that nacelle writes itself.

use std::io;

use super::check;

/// The bytes of one `struct sock_filter`.
pub type Instruction = [u8; 8];

/// The offset of the system call's number in `struct seccomp_data`.
pub const SYSCALL_NUMBER: u32 = 0;
/// The offset of the caller's architecture in `struct seccomp_data`.
pub const ARCHITECTURE: u32 = 4;

fn instruction(code: u16, if_true: u8, if_false: u8, operand: u32) -> Instruction {
    let [c0, c1] = code.to_ne_bytes();
    let [k0, k1, k2, k3] = operand.to_ne_bytes();
    [c0, c1, if_true, if_false, k0, k1, k2, k3]
}

/// Loads the word at `offset` in `struct seccomp_data`.
pub fn read(offset: u32) -> Instruction {
    instruction(0x20, 0, 0, offset)
}

/// Loads the low 32 bits of the system call's argument `index`.
pub fn read_argument(index: u8) -> Instruction {
    let low_half = if cfg!(target_endian = "big") { 4 } else { 0 };
    read(16 + 8 * u32::from(index) + low_half)
}

/// Clears the bits of the loaded word that are not in `mask`.
pub fn keep_bits(mask: u32) -> Instruction {
    instruction(0x54, 0, 0, mask)
}

/// Returns the start of a program, which gives `answer` to calls from any other architecture.
pub fn unless_native(answer: Instruction) -> io::Result<[Instruction; 3]> {
    Ok([
        read(ARCHITECTURE),
        skip_if_equal(native_architecture()?, 1, 0),
        answer,
    ])
}

/// Skips `if_true` instructions if the loaded word is above `operand`, and otherwise `if_false`.
pub fn skip_if_above(operand: u32, if_true: u8, if_false: u8) -> Instruction {
    instruction(0x25, if_true, if_false, operand)
}

/// Skips `if_true` instructions if the loaded word equals `operand`, and otherwise `if_false`.
pub fn skip_if_equal(operand: u32, if_true: u8, if_false: u8) -> Instruction {
    instruction(0x15, if_true, if_false, operand)
}

/// Ends the program with a `SECCOMP_RET_*` action.
pub fn answer(action: u32) -> Instruction {
    instruction(0x06, 0, 0, action)
}

/// Ends the program, and makes the system call fail with `errno`.
pub fn answer_errno(errno: i32) -> Instruction {
    answer(libc::SECCOMP_RET_ERRNO | errno.unsigned_abs())
}

/// Installs a filter, and returns the result of seccomp(2). The caller needs no-new-privileges or
/// CAP_SYS_ADMIN.
pub fn load(program: &[u8], flags: u32) -> io::Result<libc::c_long> {
    let (instructions, []) = program.as_chunks::<8>() else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let len = instructions.len().try_into().map_err(io::Error::other)?;
    let header = libc::sock_fprog {
        len,
        filter: program.as_ptr().cast_mut().cast(),
    };
    // SAFETY: the kernel copies `len` instructions, which `program` holds, as bytes, and writes
    // nothing back.
    let result = unsafe {
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &raw const header,
        )
    };
    check(result)
}

/// Installs a filter that kills this process at any system call that is not in `allowed`.
pub fn allow_only(allowed: &[libc::c_long]) -> io::Result<()> {
    let allow = answer(libc::SECCOMP_RET_ALLOW);
    let kill = answer(libc::SECCOMP_RET_KILL_PROCESS);

    let mut program = unless_native(kill)?.to_vec();
    program.push(read(SYSCALL_NUMBER));
    for &number in allowed {
        program.extend([
            skip_if_equal(number.try_into().map_err(io::Error::other)?, 0, 1),
            allow,
        ]);
    }
    program.push(kill);
    load(program.as_flattened(), 0)?;
    Ok(())
}

/// Returns this build's `AUDIT_ARCH_*` value: the ELF machine number, with one bit for 64-bit and
/// one for little-endian.
fn native_architecture() -> io::Result<u32> {
    let machine = match std::env::consts::ARCH {
        "x86" => 3,
        "powerpc64" => 21,
        "s390x" => 22,
        "arm" => 40,
        "x86_64" => 62,
        "aarch64" => 183,
        "riscv64" => 243,
        "loongarch64" => 258,
        _ => return Err(io::ErrorKind::Unsupported.into()),
    };
    let wide = cfg!(target_pointer_width = "64");
    let little = cfg!(target_endian = "little");
    Ok(machine | u32::from(wide) << 31 | u32::from(little) << 30)
}
