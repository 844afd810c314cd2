// Prints what a process can see of its confinement, and changes nothing. Each line is a key, a tab and a value.
// As an app, it then waits for a signal, and exits with that signal's number. As an exec, it is run as `probe once`,
// and exits without waiting.
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <termios.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

static void print_escaped(const char *text) {
  for (; *text; text++) {
    unsigned char byte = *text;
    if (byte < ' ' || byte > '~' || byte == '\\') printf("\\%02x", byte);
    else putchar(byte);
  }
}

static void print(const char *kind, const char *name, const char *value) {
  printf("%s%s", kind, *name ? " " : "");
  print_escaped(name);
  putchar('\t');
  print_escaped(value);
  putchar('\n');
}

static void print_number(const char *key, long number) { printf("%s\t%ld\n", key, number); }

// Returns a file's text, or the name of the error if it cannot be opened.
static const char *content(const char *path) {
  static char text[1 << 17];
  int fd = open(path, O_RDONLY | O_NONBLOCK);
  if (fd < 0) return strerrorname_np(errno);
  size_t length = 0;
  for (ssize_t count; (count = read(fd, text + length, sizeof text - 1 - length)) > 0;) length += count;
  close(fd);
  text[length] = 0;
  return text;
}

static const char *link_target(const char *path) {
  static char target[4096];
  ssize_t length = readlink(path, target, sizeof target - 1);
  target[length < 0 ? 0 : length] = 0;
  return target;
}

static int starts_with(const char *text, const char *prefix) { return !strncmp(text, prefix, strlen(prefix)); }

// Returns whether the probe may open a device. Merely opening some devices has side effects.
static int is_harmless_device(const struct statx *file) {
  int is_memory = file->stx_rdev_major == 1 && file->stx_rdev_minor < 10;
  int is_tun_or_fuse = file->stx_rdev_major == 10 && (file->stx_rdev_minor == 200 || file->stx_rdev_minor == 229);
  return S_ISCHR(file->stx_mode) && (is_memory || is_tun_or_fuse);
}

static const char *try_open(const char *path, int flags) {
  int fd = open(path, flags | O_NONBLOCK | O_NOCTTY);
  if (fd < 0) return strerrorname_np(errno);
  close(fd);
  return "ok";
}

static void print_file(const char *path, const struct statx *file) {
  char text[8192], *end = text;
  end += sprintf(end, "mode=%o owner=%u:%u", file->stx_mode, file->stx_uid, file->stx_gid);
  if (S_ISLNK(file->stx_mode)) end += sprintf(end, " link=%s", link_target(path));
  if (S_ISCHR(file->stx_mode) || S_ISBLK(file->stx_mode))
    end += sprintf(end, " device=%u:%u", file->stx_rdev_major, file->stx_rdev_minor);
  if (is_harmless_device(file)) end += sprintf(end, " read=%s write=%s", try_open(path, O_RDONLY), try_open(path, O_WRONLY));
  if (S_ISREG(file->stx_mode) && starts_with(path, "/data")) {
    char attribute[64] = "";
    lgetxattr(path, "user.twin", attribute, sizeof attribute - 1);
    end += sprintf(end, " links=%u text=%.40s attribute=%s", file->stx_nlink, content(path), attribute);
  }
  if (!S_ISLNK(file->stx_mode) && faccessat(AT_FDCWD, path, W_OK, AT_EACCESS) == 0) strcpy(end, " writable");
  print("file", path, text);
}

// Prints a file and all that is below it. It does not enter other mounts, because they hold the host's files, which
// differ between two nodes. The exceptions are the mounts under /dev and /data, which are small and alike.
static void print_tree(const char *path, int depth) {
  struct statx file;
  if (statx(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS, &file)) return print("file", path, strerrorname_np(errno));
  print_file(path, &file);
  int is_other_mount = depth > 0 && file.stx_attributes & STATX_ATTR_MOUNT_ROOT;
  if (is_other_mount && !starts_with(path, "/dev") && !starts_with(path, "/data")) return;
  DIR *dir = S_ISDIR(file.stx_mode) && depth < 6 ? opendir(path) : NULL;
  if (!dir) return;
  for (struct dirent *entry; (entry = readdir(dir));) {
    if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
    char below[4096];
    snprintf(below, sizeof below, "%s/%s", depth ? path : "", entry->d_name);
    print_tree(below, depth + 1);
  }
  closedir(dir);
}

static void print_descriptors(void) {
  for (int fd = 0; fd < 64; fd++) {
    struct stat file;
    char name[8], path[32], text[128];
    if (fstat(fd, &file)) continue;
    sprintf(name, "%d", fd);
    sprintf(path, "/proc/self/fd/%d", fd);
    sprintf(text, "type=%o mode=%o owner=%u:%u flags=%o terminal=%d reopen=%s", file.st_mode >> 12, file.st_mode & 07777, file.st_uid,
            file.st_gid, fcntl(fd, F_GETFL) & (O_ACCMODE | O_NONBLOCK), isatty(fd), try_open(path, fd ? O_WRONLY : O_RDONLY));
    print("descriptor", name, text);
  }
}

static void print_cgroup_files(void) {
  static const char *const files[] = {
      "cpu.max", "cpu.weight", "cpuset.cpus.effective", "cpuset.mems.effective", "memory.max", "memory.high", "memory.low", "memory.min",
      "memory.swap.max", "memory.oom.group", "pids.max", "cgroup.controllers", "cgroup.subtree_control", "cgroup.type",
      "cpu/cpu.shares", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us", "cpuset/cpuset.effective_cpus", "cpuset/cpuset.effective_mems",
      "memory/memory.limit_in_bytes", "memory/memory.memsw.limit_in_bytes", "memory/memory.soft_limit_in_bytes",
      "memory/memory.swappiness", "pids/pids.max"};
  // On v2, a process in the host's cgroup namespace finds its directory by the path in /proc/self/cgroup.
  char own[1024] = "";
  sscanf(content("/proc/self/cgroup"), "0::%1000s", own);
  for (size_t index = 0; index < COUNT(files); index++) {
    char path[2048];
    snprintf(path, sizeof path, "/sys/fs/cgroup%s/%s", own, files[index]);
    if (access(path, F_OK) == 0) print("cgroup file", files[index], content(path));
  }
}

// The code below finds out which system calls the app's seccomp filter allows, without letting any of them run. Each
// call has MARK as an argument. A second filter hands such calls to a thread, which fails them with the code ALLOWED.
// If the app's filter denies a call, its verdict takes precedence, and the call fails with that filter's code instead.
enum { MARK = 0x7477696e, ALLOWED = 4000, HIGHEST_CALL = 480 };

static void *answer_calls(void *listener) {
  for (;;) {
    struct seccomp_notif call = {0};
    if (ioctl(*(int *)listener, SECCOMP_IOCTL_NOTIF_RECV, &call)) continue;
    struct seccomp_notif_resp answer = {.id = call.id, .error = -ALLOWED};
    ioctl(*(int *)listener, SECCOMP_IOCTL_NOTIF_SEND, &answer);
  }
  return NULL;
}

static int native_call(long number, long first) { return syscall(number, first, 0, 0, 0, MARK, 0) < 0 ? errno : 0; }

// Tries `call` with each value from `from` to `to`. Prints one line for each kind of answer, with the values that got it.
static void print_answers(const char *name, int (*call)(long), long from, long to) {
  static const int kinds[] = {ALLOWED, EPERM, ENOSYS};
  int answers[HIGHEST_CALL + 1];
  for (long value = from; value <= to; value++) answers[value - from] = call(value);
  for (size_t kind = 0; kind < COUNT(kinds); kind++) {
    printf("seccomp %s %s\t", name, kinds[kind] == ALLOWED ? "allowed" : strerrorname_np(kinds[kind]));
    for (long value = from; value <= to; value++)
      if (answers[value - from] == kinds[kind]) printf(" %ld ", value);
    putchar('\n');
  }
}

static int by_number(long number) {
#ifdef __x86_64__
  // uretprobe and uprobe bypass every filter, so trying them would really run them.
  if (number == 335 || number == 336) return 0;
#endif
  return native_call(number, 0);
}
static int socket_of_family(long family) { return native_call(SYS_socket, family); }
static int clone_with_flag(long bit) { return native_call(SYS_clone, 1L << bit); }
static int personality_with_flag(long bit) { return native_call(SYS_personality, 1L << bit); }

#ifdef __x86_64__
static int by_32_bit_number(long number) {
  int result;
  __asm__ volatile("int $0x80" : "=a"(result) : "a"(number), "b"(0), "c"(0), "d"(0), "S"(0), "D"(MARK) : "memory", "r8", "r9", "r10", "r11");
  return -result;
}
#endif

static void print_system_calls(void) {
  struct sock_filter code[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[4])),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, MARK, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog filter = {COUNT(code), code};
  // Keep both threads on one processor, where they switch to each other faster.
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  sched_setaffinity(0, sizeof one, &one);
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter);
  pthread_t thread;
  if (listener < 0 || pthread_create(&thread, NULL, answer_calls, &listener) || native_call(SYS_getpid, 0) != ALLOWED)
    return print("seccomp", "", "cannot be probed");
  print_answers("calls", by_number, 0, HIGHEST_CALL);
  print_answers("socket families", socket_of_family, 0, 63);
  print_answers("clone flags", clone_with_flag, 0, 31);
  print_answers("personality flags", personality_with_flag, 0, 31);
#ifdef __x86_64__
  // A kernel without 32-bit calls kills the process here.
  fflush(stdout);
  print_answers("32-bit calls", by_32_bit_number, 0, HIGHEST_CALL);
#endif
}

int main(int count, char **arguments, char **environment) {
  static const char *const files[] = {
      "/proc/self/mountinfo", "/proc/self/status", "/proc/self/limits", "/proc/self/cgroup", "/proc/self/oom_score_adj",
      "/proc/self/attr/current", "/proc/self/uid_map", "/proc/self/gid_map", "/proc/self/setgroups", "/proc/self/timerslack_ns",
      "/proc/sys/kernel/hostname", "/proc/sys/kernel/domainname", "/proc/sys/kernel/shm_rmid_forced",
      "/proc/sys/net/ipv4/ip_unprivileged_port_start", "/proc/sys/net/ipv4/ping_group_range", "/proc/sys/net/ipv4/ip_local_port_range",
      "/sys/class/net/lo/flags", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf"};
  static const char *const namespaces[] = {"cgroup", "ipc", "net", "pid", "user", "uts"};
  static char buffer[1 << 16];
  char text[4096];
  setvbuf(stdout, buffer, _IOFBF, sizeof buffer);

  print_descriptors();
  for (size_t index = 0; index < COUNT(files); index++) print("text", files[index], content(files[index]));
  for (size_t index = 0; index < COUNT(namespaces); index++) {
    sprintf(text, "/proc/self/ns/%s", namespaces[index]);
    print("namespace", namespaces[index], link_target(text));
  }
  for (int index = 0; index < count; index++) print("argument", "", arguments[index]);
  for (char **entry = environment; *entry; entry++) print("variable", "", *entry);
  print("working directory", "", getcwd(text, sizeof text) ? text : strerrorname_np(errno));
  print_number("is PID 1", getpid() == 1);
  print_number("leads its session", getsid(0) == getpid());
  print_number("has a controlling terminal", tcgetsid(0) == getpid());
  print_number("nice", getpriority(PRIO_PROCESS, 0));
  print_number("scheduler", sched_getscheduler(0));
  print_number("personality", personality(0xffffffff));
  print_number("dumpable", prctl(PR_GET_DUMPABLE));
  print_number("secure bits", prctl(PR_GET_SECUREBITS));
  print_cgroup_files();
  print_tree("/", 0);
  fflush(stdout);
  if (prctl(PR_GET_SECCOMP) == SECCOMP_MODE_FILTER) {
    if (fork() == 0) {
      print_system_calls();
      exit(0);
    }
    wait(NULL);
  }
  if (count == 2 && !strcmp(arguments[1], "once")) return 0;

  sigset_t signals;
  sigfillset(&signals);
  sigdelset(&signals, SIGCHLD);
  sigprocmask(SIG_BLOCK, &signals, NULL);
  puts("waiting");
  fflush(stdout);
  int signal;
  sigwait(&signals, &signal);
  return signal;
}
