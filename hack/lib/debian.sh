# Downloads and unpacks Debian's packages without installing them. Source it after common.sh.
# shellcheck shell=bash
# shellcheck disable=SC2154 # common.sh sets the architecture.

# shellcheck source=/dev/null
own_suite=$(source /etc/os-release && echo "$VERSION_CODENAME")
# The release that the packages come from. A caller may change it, and $architecture too.
suite=$own_suite

# apt-get for $suite and $architecture, with its state in the current directory, so that it needs no root.
own_apt() {
  mkdir -p apt/lists/partial apt/sources
  [[ -f apt/sources/own.list ]] || write_sources >apt/sources/own.list
  apt-get -qq -o "Dir::State=$PWD/apt" -o "Dir::Cache=$PWD/apt" -o Dir::State::status=/dev/null \
    -o Dir::Etc::SourceList=/dev/null -o "Dir::Etc::SourceParts=$PWD/apt/sources" \
    -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture" \
    -o Acquire::Languages=none -o Debug::NoLocking=true -o APT::Sandbox::User=root "$@"
}

# Prints the sources for $suite, from the archives that this machine gets its own release from.
write_sources() {
  local archive release name components=main
  # Ubuntu keeps some of the tests' packages, such as podman, outside of main.
  if grep -qx ID=ubuntu /etc/os-release; then components+=' universe'; fi
  # shellcheck disable=SC2016 # apt expands these.
  apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE)' 'Identifier: Packages' | sort -u |
    while read -r archive release; do
      name=${release%%-*}
      # Other vendors call their archives "stable" too.
      if [[ $name == *stable && $archive == */debian?(-security)/ ]]; then release=${release/$name/$own_suite}; fi
      if [[ $release == "$own_suite"?(-updates|-security) ]]; then
        echo "deb $archive ${release/$own_suite/$suite} $components"
      fi
    done
}

# download_packages DIR STATUS PACKAGE...: with all that they depend on, but for what the dpkg status file STATUS has.
download_packages() {
  mkdir -p "$1/partial"
  own_apt -o "Dir::Cache::archives=$PWD/$1" -o "Dir::State::status=$(realpath "$2")" \
    install --yes --download-only --no-install-recommends "${@:3}" >/dev/null || die "cannot download ${*:3}"
}

# unpack_packages DIR: unpacks the packages in DIR into DIR/root. None of their scripts is run.
unpack_packages() {
  local name package
  # Large things that no test uses: documents, translations, PostgreSQL's JIT compiler, most of Perl, and CNI plugins.
  local unused=(./usr/share/{doc,info,locale,man,i18n} '*/libLLVM*' '*/libz3*' '*/bitcode' '*/llvmjit*'
    ./usr/share/perl './usr/lib/*/perl' '*/libperl*' ./usr/lib/cni '*_nocoops.jsa')
  for name in bin sbin lib lib64; do
    mkdir -p "$1/root/usr/$name"
    ln -s "usr/$name" "$1/root/$name"
  done
  for package in "$1"/*.deb; do
    dpkg-deb --fsys-tarfile "$package" |
      tar --extract --directory "$1/root" --keep-directory-symlink --same-permissions "${unused[@]/#/--exclude=}"
  done
}

# write_mirror DIR PACKAGE_FILE...: an unsigned archive of those packages, which debootstrap can install from.
write_mirror() (
  local index=main/binary-$architecture/Packages
  mkdir -p "$1/pool" "$1/dists/$suite/${index%/*}"
  cp "${@:2}" "$1/pool"
  cd "$1" || exit
  # apt writes a version's colon as %3a, which would be decoded in a URL.
  dpkg-name pool/*%3a*.deb >/dev/null
  dpkg-scanpackages pool >"dists/$suite/$index" 2>/dev/null
  cd "dists/$suite" || exit
  printf '%s\n' "Codename: $suite" "Architectures: $architecture" 'Components: main' SHA256: \
    " $(sha256sum <"$index" | cut -d ' ' -f 1) $(stat --format %s "$index") $index" >Release
)
