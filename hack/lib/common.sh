# What every script under hack/ shares. Source it; do not run it.
# shellcheck shell=bash
# shellcheck disable=SC2034 # The scripts use these variables.

repo=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
cache=${NACELLE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/nacelle}
export NACELLE_CACHE=$cache

# The architecture to build for, as Debian spells it. What is built for another than this machine's goes into
# directories whose names end in $cross, such as target/dist-arm64.
own_architecture=$(dpkg --print-architecture 2>/dev/null || uname -m)
architecture=${NACELLE_ARCH:-$own_architecture}
cross=
[[ $architecture == "$own_architecture" ]] || cross=-$architecture
# The same, as compilers, QEMU and rpm spell it.
case $architecture in
amd64) processor=x86_64 ;;
arm64) processor=aarch64 ;;
*) processor=$architecture ;;
esac

# What the behaviour tests need besides a node and QEMU, on this machine or on a test host.
test_packages=(docker-registry skopeo apache2-utils openssl curl socat strace tmux attr libcap2-bin e2fsprogs jq uidmap
  slirp4netns dbus-user-session buildah netavark lz4 xfsprogs)
node_packages=(systemd dbus iproute2 iptables procps util-linux ca-certificates containernetworking-plugins)

say() { printf '==> %s\n' "$*" >&2; }
die() { printf '%s: %s\n' "${0##*/}" "$*" >&2; exit 1; }

# Builds run as the caller; only packages and the node need root.
as_root() {
  if ((EUID == 0)); then
    "$@"
  else
    sudo --preserve-env=NACELLE_CACHE "$@"
  fi
}

# need_packages NAME...: installs the Debian packages that are missing, without starting their services. It fails
# if that would remove another package.
need_packages() {
  local name missing=() policy=/usr/sbin/policy-rc.d
  command -v dpkg-query >/dev/null || die "this needs Debian or Ubuntu, to install: $*"
  for name; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] || missing+=("$name")
  done
  ((${#missing[@]})) || return 0

  say "installing with apt-get: ${missing[*]}"
  (
    if [[ ! -e $policy ]]; then
      trap 'as_root rm -f "$policy"' EXIT
      printf '#!/bin/sh\nexit 101\n' | as_root install -m 755 /dev/stdin "$policy" || exit
    fi
    as_root apt-get update -qq &&
      as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-remove --no-install-recommends \
        "${missing[@]}" >/dev/null
  ) || die "cannot install ${missing[*]}"
}

# What a node is made of, and what the smallest pod in it needs.
need_node() {
  need_packages "${node_packages[@]}"
  "$repo/hack/tools" busybox-static
}

# QEMU brought virtiofsd with it up to version 7.2. Since then it is a package of its own.
need_qemu() {
  need_packages qemu-system-x86
  [[ -x /usr/lib/qemu/virtiofsd || -x /usr/libexec/virtiofsd ]] || need_packages virtiofsd
}

# need_cluster ARGUMENT...: what a cluster needs, with the runtimes that the arguments name.
need_cluster() {
  need_node
  need_packages build-essential curl
  "$repo/hack/tools" kubernetes kubeadm add-ons crictl
  if [[ $* == *containerd* ]]; then "$repo/hack/tools" containerd ctr runc; fi
  if [[ $* == *released* ]]; then "$repo/hack/tools" released; fi
  "$repo/hack/build"
}

# remove_cluster NAME. The gateway goes first, so that a suite that runs there cannot take the loss of the other nodes
# for a failure.
remove_cluster() {
  local role status=0
  for role in gateway control worker1 worker2; do as_root "$repo/hack/node" down "$1-$role" || status=1; done
  return "$status"
}
