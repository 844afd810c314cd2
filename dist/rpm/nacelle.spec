# hack/package builds the programs, and passes this their version and the directory that has the files.
Name: nacelle
Version: %{nacelle_version}
Release: 1
Summary: Pod-native container runtime for Kubernetes
License: Apache-2.0
# The programs are static, so one package serves every release of Fedora, RHEL and SUSE.
AutoReqProv: no
Requires: ca-certificates
Recommends: containernetworking-plugins, iptables, iproute
Recommends: (container-selinux if selinux-policy)

%description
A CRI daemon that runs each pod as a systemd unit with one small supervisor.

%install
cp -a %{nacelle_files}/. %{buildroot}

%files
/usr/bin/nacelle
/usr/bin/nacelle-stage1
/usr/lib/systemd/system/nacelle.service
/usr/share/bash-completion/completions/nacelle
/usr/share/fish/vendor_completions.d/nacelle.fish
/usr/share/nacelle
/usr/share/zsh/site-functions/_nacelle
%doc /usr/share/doc/nacelle
%doc /usr/share/man/man1/*

# Pods are units of their own, and run on through this. $1 is 1 for a first installation.
%post
/usr/share/nacelle/load-selinux-policy /usr/bin || echo "nacelle: its SELinux policy is not loaded; run: nacelle doctor" >&2
command -v systemctl >/dev/null || exit 0
if [ "$1" = 1 ]; then systemctl enable nacelle.service; fi
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload
  if [ "$1" = 1 ]; then systemctl restart nacelle.service; else systemctl try-restart nacelle.service; fi
fi

# Only the daemon stops. Pods and images stay, for the next one. $1 is 0 unless this is an upgrade.
%preun
if [ "$1" = 0 ] && command -v systemctl >/dev/null; then
  if [ -d /run/systemd/system ]; then systemctl stop nacelle.service; fi
  systemctl disable nacelle.service
fi
