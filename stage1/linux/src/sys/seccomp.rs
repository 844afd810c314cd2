//! Classic BPF for seccomp: loading a program, and spelling the few instructions that we write ourselves.

use std::io;

use super::check;

/// One struct sock_filter.
pub type Instruction = [u8; 8];

/// Offsets in struct seccomp_data.
pub const SYSCALL_NUMBER: u32 = 0;
pub const ARCHITECTURE: u32 = 4;

fn instruction(code: u16, if_true: u8, if_false: u8, operand: u32) -> Instruction {
    let ([c0, c1], [k0, k1, k2, k3]) = (code.to_ne_bytes(), operand.to_ne_bytes());
    [c0, c1, if_true, if_false, k0, k1, k2, k3]
}

pub fn read(offset: u32) -> Instruction {
    instruction(0x20, 0, 0, offset)
}

/// Its low 32 bits.
pub fn read_argument(index: u8) -> Instruction {
    read(16 + 8 * u32::from(index) + if cfg!(target_endian = "big") { 4 } else { 0 })
}

pub fn keep_bits(mask: u32) -> Instruction {
    instruction(0x54, 0, 0, mask)
}

/// The start of a program, which gives `answer` to the calls of any other architecture.
pub fn unless_native(answer: Instruction) -> io::Result<[Instruction; 3]> {
    Ok([
        read(ARCHITECTURE),
        skip_if_equal(native_architecture()?, 1, 0),
        answer,
    ])
}

pub fn skip_if_above(operand: u32, if_true: u8, if_false: u8) -> Instruction {
    instruction(0x25, if_true, if_false, operand)
}

pub fn skip_if_equal(operand: u32, if_true: u8, if_false: u8) -> Instruction {
    instruction(0x15, if_true, if_false, operand)
}

pub fn answer(action: u32) -> Instruction {
    instruction(0x06, 0, 0, action)
}

pub fn answer_errno(errno: i32) -> Instruction {
    answer(libc::SECCOMP_RET_ERRNO | errno.unsigned_abs())
}

/// Needs no-new-privileges or CAP_SYS_ADMIN.
pub fn load(program: &[u8], flags: u32) -> io::Result<libc::c_long> {
    let (instructions, []) = program.as_chunks::<8>() else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let len = instructions.len().try_into().map_err(io::Error::other)?;
    let header = libc::sock_fprog {
        len,
        filter: program.as_ptr().cast_mut().cast(),
    };
    // SAFETY: the kernel copies `len` instructions, which `program` holds, as bytes, and writes nothing back.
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

/// Kills this process at any system call but `allowed`.
pub fn allow_only(allowed: &[libc::c_long]) -> io::Result<()> {
    let (allow, kill) = (
        answer(libc::SECCOMP_RET_ALLOW),
        answer(libc::SECCOMP_RET_KILL_PROCESS),
    );
    let mut program = unless_native(kill)?.to_vec();
    program.push(read(SYSCALL_NUMBER));
    for &number in allowed {
        program.extend([
            skip_if_equal(number.try_into().map_err(io::Error::other)?, 0, 1),
            allow,
        ]);
    }
    program.push(kill);
    load(program.as_flattened(), 0).map(drop)
}

/// AUDIT_ARCH_*: the ELF machine number, with a bit each for 64-bit and little-endian.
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
    let (wide, little) = (
        cfg!(target_pointer_width = "64"),
        cfg!(target_endian = "little"),
    );
    Ok(machine | u32::from(wide) << 31 | u32::from(little) << 30)
}
