# What runs inside the guests of hack/vm, which copies these functions into them. It also copies these variables:
#   repo, cache     the checkout and the cache
#   own_dirs        the directories that a test host sees, each under an overlay
#   cross           such as -arm64, for a guest of another architecture
#   kernel, busybox what the guest has booted from
#   package         the .deb that a test host installs
#   share           the directory whose changes are kept, if any
#   directory       where the command runs
# shellcheck shell=bash
# shellcheck disable=SC2154 # hack/vm copies the variables too.

# Prints the busybox script that runs as PID 1 of the initramfs. A test host has its root on the disk. The test VM has
# this machine's root, with an overlay on the disk.
first_init() {
  cat <<'SCRIPT'
#!/busybox sh
set -e
/busybox mkdir -p /bin /dev /lower /disk /new
/busybox --install -s /bin
mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do insmod "$module"; done
mount -t ext4 /dev/vda /disk
if [ -d /disk/job ]; then exec switch_root /disk /sbin/init; fi
mount -t virtiofs -o ro root /lower
mkdir -p /disk/upper /disk/work /disk/nodes
mount -t overlay -o lowerdir=/lower,upperdir=/disk/upper,workdir=/disk/work overlay /new
mkdir -p /new/disk /new/job
mount --move /disk /new/disk
mount --move /dev /new/dev
mount -t virtiofs job /new/job
exec switch_root /new /bin/bash /job/run
SCRIPT
}

# Does in the test VM what an init would. This runs as PID 1 on the overlay.
prepare_test_vm() {
  mount -t proc proc /proc
  mount -t sysfs sysfs /sys
  mount -t securityfs securityfs /sys/kernel/security
  mount -t cgroup2 -o nsdelegate cgroup2 /sys/fs/cgroup
  mount -t tmpfs tmpfs /run
  ln -s /proc/self/fd /dev/fd
  ln -s fd/0 /dev/stdin && ln -s fd/1 /dev/stdout && ln -s fd/2 /dev/stderr
  sed 's/[^ ]*/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
  mount --mkdir --bind "$kernel/lib/modules" /lib/modules
}

# Gives a test host the checkout, the cache and a network link, and installs nacelle's package.
prepare_host() {
  local dir
  mount --mkdir -t virtiofs -o ro root /disk/machine
  for dir in "${own_dirs[@]}"; do
    mkdir -p "/disk/upper$dir" "/disk/work$dir"
    mount --mkdir -t overlay -o "lowerdir=/disk/machine$dir,upperdir=/disk/upper$dir,workdir=/disk/work$dir" overlay "$dir"
  done
  if [[ $cross ]]; then
    mount --bind "$repo/target/dist$cross" "$repo/target/dist"
    mount --mkdir --bind "$cache/bin$cross" "$cache/bin"
  fi
  # kvm pods boot the host's own kernel.
  mkdir -p "$cache/bin"
  ln -sfn "$kernel" "$cache/bin/kernel"
  ln -sf "$busybox" "$cache/bin/busybox-static"
  mkdir -p /disk/nodes
  # systemd does not know this controller, so the test nodes, which are below system.slice, would lack it.
  echo +hugetlb | tee /sys/fs/cgroup/{,system.slice/}cgroup.subtree_control >/dev/null

  ip link add eth0 up type veth peer name eth0-peer
  ip link set eth0-peer up
  ip address add 192.0.2.2/24 dev eth0
  ip route add default via 192.0.2.1
  echo 'nameserver 127.0.0.1' >/etc/resolv.conf
  echo "127.0.0.1 localhost $(uname -n)" >/etc/hosts
  # In an emulated machine, a service can need more than systemd's usual 90 seconds to start.
  install -D -m 644 /dev/stdin /etc/systemd/system.conf.d/test-vm.conf <<<$'[Manager]\nDefaultTimeoutStartSec=900'
  apt-get install --quiet --yes "$package" >/job/install.log 2>&1 || { cat /job/install.log && false; }
}

# Runs the command, records its exit status, and powers off.
run_job() {
  local status=0
  if [[ $NACELLE_HOST ]]; then prepare_host; else prepare_test_vm; fi
  # The nodes' files go on the disk, because an overlay cannot be the writable layer of another overlay.
  mount --mkdir --bind /disk/nodes "$cache/nodes"
  if [[ $share ]]; then mount --mkdir -t virtiofs share "$share"; fi
  modprobe --all loop tun fuse
  # QEMU emulates AMD's virtualization on any x86 host.
  modprobe --quiet kvm_amd || true
  stty --file /dev/console -opost
  cd "$directory" || cd /
  "$@" </dev/null 2>&1 | cat || status=$?
  echo "$status" >/job/status
  echo o >/proc/sysrq-trigger
  sleep infinity
}
