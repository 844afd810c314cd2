# What every script under hack/ shares. Source it; do not run it.
# shellcheck shell=bash

# shellcheck disable=SC2034 # The scripts use it.
repo=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
cache=${NACELLE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/nacelle}
export NACELLE_CACHE=$cache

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

# need_packages NAME...: installs the Debian packages that are missing, without starting their services.
need_packages() {
  local name missing=() policy=/usr/sbin/policy-rc.d ours=false status=0
  command -v dpkg-query >/dev/null || die "this needs Debian or Ubuntu, to install: $*"
  for name; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] || missing+=("$name")
  done
  ((${#missing[@]})) || return 0

  say "installing with apt-get: ${missing[*]}"
  if [[ ! -e $policy ]]; then
    printf '#!/bin/sh\nexit 101\n' | as_root install -m 755 /dev/stdin "$policy"
    ours=true
  fi
  as_root apt-get update -qq &&
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null ||
    status=$?
  if $ours; then as_root rm "$policy"; fi
  ((status == 0)) || die "cannot install ${missing[*]}"
}

# What a node is made of, and what the smallest pod in it needs.
need_node() {
  need_packages systemd dbus iproute2 iptables procps util-linux ca-certificates containernetworking-plugins busybox-static
}
