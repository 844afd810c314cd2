//! The `RuntimeDefault` profile, which allows exactly what containerd's does.
//!
//! It allows the calls that ordinary programs use, and those that the app's capabilities are for.
//! The rest get EPERM. Left out on purpose are the kernel's keyrings, io_uring, userfaultfd, kexec,
//! swap, new namespaces, and the sockets of vsock and of the kernel's cryptography. A name that an
//! architecture lacks is skipped.

use libseccomp::ScmpArch;
use nix::libc;

use super::profile::{Comparison, Profile, Rule};

const FILES: &str = "
    access cachestat chdir chmod chown chown32 close close_range copy_file_range creat dup dup2
    dup3 faccessat faccessat2 fadvise64 fadvise64_64 fallocate fchdir fchmod fchmodat fchmodat2
    fchown fchown32 fchownat fcntl fcntl64 fdatasync flock fstat fstat64 fstatat64 fstatfs
    fstatfs64 fsync ftruncate ftruncate64 futimesat getcwd getdents getdents64 ioctl lchown
    lchown32 link linkat _llseek lseek lstat lstat64 mkdir mkdirat mknod mknodat name_to_handle_at
    newfstatat open openat openat2 pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2
    read readahead readlink readlinkat readv rename renameat renameat2 rmdir sendfile sendfile64
    splice stat stat64 statfs statfs64 statx symlink symlinkat sync sync_file_range
    sync_file_range2 syncfs tee truncate truncate64 umask unlink unlinkat utime utimensat
    utimensat_time64 utimes vmsplice write writev listmount statmount
    fgetxattr flistxattr fremovexattr fsetxattr getxattr lgetxattr listxattr llistxattr
    lremovexattr lsetxattr removexattr setxattr getxattrat listxattrat removexattrat setxattrat";

const WAITING: &str = "
    epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2
    fanotify_mark futex futex_requeue futex_time64 futex_wait futex_waitv futex_wake
    inotify_add_watch inotify_init inotify_init1 inotify_rm_watch io_cancel io_destroy
    io_getevents io_pgetevents io_pgetevents_time64 io_setup io_submit _newselect pause poll ppoll
    ppoll_time64 pselect6 pselect6_time64 restart_syscall select epoll_ctl_old epoll_wait_old";

const MEMORY: &str = "
    brk madvise map_shadow_stack membarrier memfd_create memfd_secret mincore mlock mlock2
    mlockall mmap mmap2 mprotect mremap mseal msync munlock munlockall munmap pkey_alloc pkey_free
    pkey_mprotect remap_file_pages";

const PROCESSES: &str = "
    execve execveat exit exit_group fork getcpu getpgid getpgrp getpid getppid getpriority
    getrlimit get_robust_list getrusage getsid gettid ioprio_get ioprio_set pidfd_open prctl
    prlimit64 process_mrelease process_vm_readv process_vm_writev ptrace rseq sched_getaffinity
    sched_getattr sched_getparam sched_get_priority_max sched_get_priority_min sched_getscheduler
    sched_rr_get_interval sched_rr_get_interval_time64 sched_setaffinity sched_setattr
    sched_setparam sched_setscheduler sched_yield setpgid setpriority setrlimit set_robust_list
    setsid set_tid_address ugetrlimit vfork wait4 waitid waitpid getrandom sysinfo uname";

const CREDENTIALS: &str = "
    capget capset getegid getegid32 geteuid geteuid32 getgid getgid32 getgroups getgroups32
    getresgid getresgid32 getresuid getresuid32 getuid getuid32 setfsgid setfsgid32 setfsuid
    setfsuid32 setgid setgid32 setgroups setgroups32 setregid setregid32 setresgid setresgid32
    setresuid setresuid32 setreuid setreuid32 setuid setuid32
    landlock_add_rule landlock_create_ruleset landlock_restrict_self lsm_get_self_attr
    lsm_list_modules lsm_set_self_attr seccomp";

const SIGNALS_AND_TIME: &str = "
    alarm kill pidfd_send_signal rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo
    rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_sigtimedwait_time64 rt_tgsigqueueinfo
    sigaltstack signalfd signalfd4 sigprocmask sigreturn tgkill tkill
    adjtimex clock_adjtime clock_adjtime64 clock_getres clock_getres_time64 clock_gettime
    clock_gettime64 clock_nanosleep clock_nanosleep_time64 getitimer gettimeofday nanosleep
    setitimer time timer_create timer_delete timer_getoverrun timer_gettime timer_gettime64
    timer_settime timer_settime64 timerfd_create timerfd_gettime timerfd_gettime64 timerfd_settime
    timerfd_settime64 times";

const COMMUNICATION: &str = "
    accept accept4 bind connect getpeername getsockname getsockopt listen recv recvfrom recvmmsg
    recvmmsg_time64 recvmsg send sendmmsg sendmsg sendto setsockopt shutdown socketcall socketpair
    ipc mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedreceive_time64 mq_timedsend
    mq_timedsend_time64 mq_unlink msgctl msgget msgrcv msgsnd semctl semget semop semtimedop
    semtimedop_time64 shmat shmctl shmdt shmget";

const ARCHITECTURE_SPECIFIC: &str = "
    arch_prctl get_thread_area modify_ldt set_thread_area uretprobe
    arm_fadvise64_64 arm_sync_file_range breakpoint cacheflush set_tls
    swapcontext riscv_flush_icache riscv_hwprobe s390_pci_mmio_read s390_pci_mmio_write
    s390_runtime_instr";

/// The further calls that each capability allows.
const WITH_CAPABILITY: [(&str, &str); 14] = [
    (
        "CAP_SYS_ADMIN",
        "bpf clone clone3 fanotify_init fsconfig fsmount fsopen fspick lookup_dcookie mount
         mount_setattr move_mount open_tree perf_event_open quotactl quotactl_fd setdomainname
         sethostname setns syslog umount umount2 unshare",
    ),
    ("CAP_BPF", "bpf"),
    ("CAP_DAC_READ_SEARCH", "open_by_handle_at"),
    ("CAP_PERFMON", "perf_event_open"),
    ("CAP_SYSLOG", "syslog"),
    ("CAP_SYS_BOOT", "reboot"),
    ("CAP_SYS_CHROOT", "chroot"),
    ("CAP_SYS_MODULE", "delete_module finit_module init_module"),
    (
        "CAP_SYS_NICE",
        "get_mempolicy mbind set_mempolicy set_mempolicy_home_node",
    ),
    ("CAP_SYS_PACCT", "acct"),
    ("CAP_SYS_PTRACE", "kcmp pidfd_getfd process_madvise"),
    ("CAP_SYS_RAWIO", "ioperm iopl"),
    (
        "CAP_SYS_TIME",
        "clock_settime clock_settime64 settimeofday stime",
    ),
    ("CAP_SYS_TTY_CONFIG", "vhangup"),
];

const NEW_NAMESPACES: libc::c_int = libc::CLONE_NEWNS
    | libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET;

/// The allowed arguments of `personality`: Linux and 32-bit Linux, each also with the 2.6 version
/// string, and the value that only asks for the current one.
const PERSONALITIES: [u64; 5] = [0, 8, 0x2_0000, 0x2_0008, 0xffff_ffff];

/// The last family of sockets that Linux has, AF_MCTP. A newer one is denied until somebody has
/// reviewed it.
const LAST_SOCKET_FAMILY: libc::c_int = 45;

/// Returns the profile for an app with these capabilities in its bounding set.
pub fn profile(capabilities: &[String]) -> Profile {
    let has = |capability: &str| capabilities.iter().any(|held| held == capability);
    let always_allowed = [
        FILES,
        WAITING,
        MEMORY,
        PROCESSES,
        CREDENTIALS,
        SIGNALS_AND_TIME,
        COMMUNICATION,
        ARCHITECTURE_SPECIFIC,
    ];
    let mut rules = Vec::from(always_allowed.map(allow));
    for (capability, names) in WITH_CAPABILITY {
        if has(capability) {
            rules.push(allow(names));
        }
    }
    for personality in PERSONALITIES {
        rules.push(allow_if("personality", 0, "SCMP_CMP_EQ", personality));
    }
    rules.extend(socket_rules());
    if !has("CAP_SYS_ADMIN") {
        rules.extend(restricted_clone_rules());
    }

    Profile {
        default_action: "SCMP_ACT_ERRNO".into(),
        architectures: compatible_architectures(),
        syscalls: rules,
        ..Profile::default()
    }
}

/// Returns rules that allow every known family of sockets but AF_ALG and AF_VSOCK.
///
/// They name what is allowed, because the kernel reads only 32 bits of the family, and "not equal"
/// would compare all 64.
fn socket_rules() -> Vec<Rule> {
    let af_alg = libc::AF_ALG.unsigned_abs().into();
    let mut rules = vec![allow_if("socket", 0, "SCMP_CMP_LT", af_alg)];
    for family in libc::AF_ALG + 1..=LAST_SOCKET_FAMILY {
        if family != libc::AF_VSOCK {
            let family = family.unsigned_abs().into();
            rules.push(allow_if("socket", 0, "SCMP_CMP_EQ", family));
        }
    }
    rules
}

/// Returns rules that allow new processes and threads, but no new namespaces.
fn restricted_clone_rules() -> [Rule; 2] {
    let flags_index = if cfg!(target_arch = "s390x") { 1 } else { 0 };
    let mask = NEW_NAMESPACES.unsigned_abs().into();
    let clone = allow_if("clone", flags_index, "SCMP_CMP_MASKED_EQ", mask);

    // A filter cannot read clone3's flags. ENOSYS makes the C library fall back to clone.
    let clone3 = Rule {
        action: "SCMP_ACT_ERRNO".into(),
        errno_ret: Some(libc::ENOSYS.unsigned_abs()),
        ..allow("clone3")
    };
    [clone, clone3]
}

/// Returns the architectures of the 32-bit programs that this machine runs.
fn compatible_architectures() -> Vec<String> {
    let names: &[&str] = match ScmpArch::native() {
        ScmpArch::X8664 => &["SCMP_ARCH_X86", "SCMP_ARCH_X32"],
        ScmpArch::Aarch64 => &["SCMP_ARCH_ARM"],
        ScmpArch::S390X => &["SCMP_ARCH_S390"],
        _ => &[],
    };
    names.iter().map(|name| (*name).to_owned()).collect()
}

/// Returns a rule that allows the calls in `names`, which are separated by white space.
fn allow(names: &str) -> Rule {
    let names = names.split_whitespace().map(String::from).collect();
    Rule {
        names,
        action: "SCMP_ACT_ALLOW".into(),
        ..Rule::default()
    }
}

/// Returns a rule that allows a call if its argument at `index` passes a comparison.
fn allow_if(name: &str, index: u32, op: &str, value: u64) -> Rule {
    Rule {
        args: vec![Comparison {
            index,
            value,
            value_two: 0,
            op: op.into(),
        }],
        ..allow(name)
    }
}
