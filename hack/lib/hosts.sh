# The test hosts: whole Debian systems, each on a disk of its own, which hack/vm boots. Source it after common.sh.
# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # The variables are shared with common.sh and debian.sh.

# shellcheck source=hack/lib/debian.sh
source "$repo/hack/lib/debian.sh"

# describe_host NAME: sets $suite, $architecture and $packages.
describe_host() {
  architecture=amd64
  case $1 in
  debian12) suite=bookworm packages=(apparmor qemu-system-x86 "${test_packages[@]}") ;;
  debian13) suite=trixie packages=(apparmor dbus-broker qemu-system-x86 virtiofsd "${test_packages[@]}") ;;
  debian13-selinux)
    suite=trixie packages=(dbus-broker qemu-system-x86 virtiofsd selinux-policy-default policycoreutils setools) ;;
  debian13-arm64) suite=trixie architecture=arm64 packages=(apparmor dbus-broker qemu-system-arm virtiofsd) ;;
  *) die "there is no host $1; there are debian12, debian13, debian13-selinux and debian13-arm64" ;;
  esac
  # The stand-in images are made from busybox-static and the packages after it.
  packages+=("linux-image-cloud-$architecture" systemd-sysv udev kmod apt sudo jq "${node_packages[@]}"
    busybox-static nginx-light curl gcc libc6-dev)
}

# need_host NAME: builds the host once, and sets $host_dir to the directory that has its disk, kernel and modules.
need_host() {
  describe_host "$1"
  host_dir=$cache/hosts/$1-$({ echo "${packages[*]}" && declare -f install_host host_job_unit; } | sha256sum | cut -c 1-8)
  [[ ! -d $host_dir ]] || return 0
  grep -qx ID=debian /etc/os-release || die "the test hosts are made from Debian's archive, so this machine must run Debian"
  need_node
  need_packages mmdebstrap dpkg-dev e2fsprogs debian-archive-keyring

  say "building the host $1 (once; kept in $cache)"
  as_root rm -rf "$cache/hosts/$1"-????????{,.new}
  mkdir -p "$host_dir.new"
  (
    cd "$host_dir.new" || exit
    if [[ $architecture != "$own_architecture" ]]; then (unpack_emulator); fi
    own_apt update
    download_packages packages /dev/null '?essential' "${packages[@]}"
    write_mirror mirror packages/*.deb
    # Installing mounts filesystems, so it is done in a node, which has no network.
    as_root "$repo/hack/node" run --no-systemd bash -euo pipefail -c \
      "$(declare -p suite architecture own_architecture packages && declare -f install_host host_job_unit); install_host"
    as_root rm -rf --one-file-system apt packages mirror root emulator
  )
  mv "$host_dir.new" "$host_dir"
}

# Unpacks QEMU's emulator for arm64 programs into ./emulator. Installing it would register it for the whole machine.
unpack_emulator() {
  local package
  suite=$own_suite architecture=$own_architecture
  mkdir emulator && cd emulator || exit
  own_apt update
  download_packages packages /var/lib/dpkg/status --reinstall qemu-user-static
  for package in packages/qemu-user*.deb; do dpkg-deb --extract "$package" root; done
  cp --dereference root/usr/bin/qemu-aarch64-static qemu
  cp "$(find root -type f -path '*/binfmt.d/qemu-aarch64.conf')" binfmt
}

# Installs the packages of ./mirror in ./root, and makes ./disk of that.
install_host() {
  local emulate=() release
  if [[ $architecture != "$own_architecture" ]]; then
    # The packages' scripts run under QEMU. Since Linux 6.7, a user namespace has its own table of such interpreters.
    echo root:0:65536 | tee /etc/subuid >/etc/subgid
    # shellcheck disable=SC2016 # The inner shell expands it.
    emulate=(unshare --map-users '0,0,65536' --map-groups '0,0,65536' --mount --pid --fork --mount-proc sh -ec '
      mount -t binfmt_misc binfmt_misc /proc/sys/fs/binfmt_misc || { echo "this needs Linux 6.7 or later" >&2; exit 1; }
      sed "s|:/usr/[^:]*|:$PWD/emulator/qemu|" emulator/binfmt >/proc/sys/fs/binfmt_misc/register
      exec "$@"' sh)
  fi
  # hack/vm brings its own initramfs.
  INITRD=No "${emulate[@]}" mmdebstrap --quiet --mode unshare --variant essential --skip check/qemu \
    --architectures "$architecture" --include "${packages[*]}" --dpkgopt 'path-exclude=/usr/share/doc/*' \
    --dpkgopt 'path-exclude=/usr/share/locale/*' --aptopt 'Acquire::Check-Date false' \
    "$suite" root "deb [trusted=yes] copy://$PWD/mirror $suite main"

  # The services of the packages would take the ports and the processor that the tests need.
  rm -f root/etc/apt/sources.list root/etc/systemd/system/{timers.target.wants/*,multi-user.target.wants/{nginx,docker-registry}*}
  ln -s /dev/null root/etc/systemd/system/serial-getty@.service
  ln -s /dev/null root/etc/systemd/system/getty@.service
  host_job_unit >root/etc/systemd/system/job.service
  ln -s ../job.service root/etc/systemd/system/multi-user.target.wants/
  tr -d - </proc/sys/kernel/random/uuid >root/etc/machine-id
  mkdir root/job
  if [[ -f root/etc/selinux/config ]]; then
    sed -i 's/^SELINUX=.*/SELINUX=enforcing/' root/etc/selinux/config
    chroot root setfiles -F -m /etc/selinux/default/contexts/files/file_contexts /
  fi

  release=$(ls root/usr/lib/modules)
  mkdir -p kernel/lib
  cp -a root/boot kernel
  cp -a root/usr/lib/modules kernel/lib
  ln -s "boot/vmlinuz-$release" kernel/vmlinuz
  cp "$(find root/usr/bin -name busybox)" busybox-static
  mkfs.ext4 -q -E lazy_journal_init=1 -d root disk 24G
}

# Prints the unit that runs hack/vm's script on the host, as an administrator would from a shell, and then powers off.
host_job_unit() {
  cat <<'UNIT'
[Unit]
After=multi-user.target
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
SELinuxContext=-unconfined_u:unconfined_r:unconfined_t:s0-s0:c0.c1023
StandardOutput=file:/dev/console
Delegate=yes
TasksMax=infinity
OOMPolicy=continue
ExecStart=/bin/bash -ec 'mount -t virtiofs job /job; exec bash /job/run'
UNIT
}
