#!/bin/sh
# packages.sh check|install GROUP...: finds the system packages that are missing, and names or installs them.
# packages.sh libraries GROUP...: lists the packages of their libraries.
set -eu

# A need is a program, a library (.pc), a header (.h), a file of the compiler's (.so), one of clang's (.runtime),
# a Python module (.py), a verbs driver (.driver) or a Vulkan one (.vulkan). A dash stands where the system brings
# the thing along, or this script cannot provide it.
# tomllib came with Python 3.11, and Apple's Python is older.
table() {
    cat <<'END'
group    need                  apt-get               dnf               pacman      brew
build    cc                    build-essential       gcc               gcc         -
build    cmake                 cmake                 cmake             cmake       cmake
build    pkg-config            pkg-config            pkgconf           pkgconf     pkgconf
build    json-c.pc             libjson-c-dev         json-c-devel      json-c      json-c
build    libpcre2-8.pc         libpcre2-dev          pcre2-devel       pcre2       pcre2
build    libutf8proc.pc        libutf8proc-dev       utf8proc-devel    libutf8proc utf8proc
build    libcurl.pc            libcurl4-openssl-dev  libcurl-devel     curl        -
build    libsodium.pc          libsodium-dev         libsodium-devel   libsodium   libsodium
build    libssl.pc             libssl-dev            openssl-devel     openssl     openssl@3
build    libxxhash.pc          libxxhash-dev         xxhash-devel      xxhash      xxhash
build    hwloc.pc              libhwloc-dev          hwloc-devel       hwloc       hwloc
build    libedit.pc            libedit-dev           libedit-devel     libedit     -
build    libmicrohttpd.pc      libmicrohttpd-dev     libmicrohttpd-devel libmicrohttpd libmicrohttpd
build    md4c.pc               libmd4c-dev           md4c-devel        md4c        md4c
build    md4c-html.pc          libmd4c-html0-dev     md4c-devel        md4c        md4c
build    yaml-0.1.pc           libyaml-dev           libyaml-devel     libyaml     libyaml
build    libjpeg.pc            libjpeg-dev           libjpeg-turbo-devel libjpeg-turbo jpeg-turbo
build    libpng.pc             libpng-dev            libpng-devel      libpng      libpng
build    libwebpdemux.pc       libwebp-dev           libwebp-devel     libwebp     webp
build    gif_lib.h             libgif-dev            giflib-devel      giflib      giflib
python   ensurepip.py          python3-venv          python3           python      python
python   tomllib.py            -                     -                 -           python
test     cmocka.pc             libcmocka-dev         libcmocka-devel   cmocka      cmocka
test     git                   git                   git               git         -
test     openssl               openssl               openssl           openssl     -
test     ps                    procps                procps-ng         procps-ng   -
test     ssh                   openssh-client        openssh-clients   openssh     -
package  file                  file                  -                 -           -
ninja    ninja                 ninja-build           ninja-build       ninja       ninja
shells   zsh                   zsh                   zsh               zsh         -
shells   fish                  fish                  fish              fish        fish
shells   mandoc                mandoc                mandoc            mandoc      -
sanitize libasan.so            -                     libasan           -           -
sanitize libubsan.so           -                     libubsan          -           -
races    libtsan.so            -                     libtsan           -           -
fuzz     clang                 clang                 clang             clang       -
fuzz     llvm-symbolizer       llvm                  llvm              llvm        -
fuzz     fuzzer.runtime        libclang-rt-dev       compiler-rt       compiler-rt -
lint     clang-format          clang-format          clang-tools-extra clang       llvm
lint     clang-tidy            clang-tidy            clang-tools-extra clang       llvm
metal    clang                 clang                 clang             clang       -
network  sshd                  openssh-server        openssh-server    openssh     -
network  ip                    iproute2              iproute           iproute2    -
network  avahi-daemon          avahi-daemon          avahi             avahi       -
network  dbus-daemon           dbus                  dbus-daemon       dbus        -
network  avahi-compat-libdns_sd.pc libavahi-compat-libdnssd-dev avahi-compat-libdns_sd-devel avahi -
network  systemd-analyze       systemd               systemd           systemd     -
rdma     libibverbs.pc         libibverbs-dev        rdma-core-devel   rdma-core   -
rdma     rxe.driver            ibverbs-providers     libibverbs        rdma-core   -
gpu      ggml.pc               -                     -                 -           ggml
vulkan   lvp_icd.vulkan        mesa-vulkan-drivers   mesa-vulkan-drivers vulkan-swrast -
mpi      ompi_info             openmpi-bin           -                 openmpi     open-mpi
guest    qemu-system-x86_64    qemu-system-x86       -                 -           -
guest    busybox               busybox-static        -                 -           -
browser  chromium              chromium              chromium          chromium    -
browser  chromedriver          chromium-driver       chromedriver      chromium    -
simde    simde/x86/avx512.h    libsimde-dev          simde-devel       simde       -
cross    aarch64-linux-gnu-gcc gcc-aarch64-linux-gnu -                 -           -
cross    qemu-aarch64          qemu-user             -                 -           -
END
}

present() {
    case $1 in
    *.pc) pkg-config --exists "${1%.pc}" ;;
    *.h) [ -e "/usr/include/$1" ] || [ -e "$(brew --prefix)/include/$1" ] ;;
    *.py) python3 -c "import ${1%.py}" ;;
    *.driver) [ -e "/etc/libibverbs.d/$1" ] ;;
    *.vulkan) ls "/usr/share/vulkan/icd.d/${1%.vulkan}"* ;;
    *.so) [ -e "$(cc -print-file-name="$1")" ] ;;
    *.runtime) ls "$(clang -print-runtime-dir)/libclang_rt.${1%.runtime}"* ;;
    *) command -v "$1" || [ -x "/usr/sbin/$1" ] ;;
    esac >/dev/null 2>&1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

action=$1
shift
manager=none
for candidate in brew pacman dnf apt-get; do
    if present $candidate; then manager=$candidate; fi
done

# With no known package manager, the needs themselves are named.
wanted=$(table | awk -v manager=$manager -v groups=" $* " '
    NR == 1 { column = 2; for (i = 3; i <= NF; i++) if ($i == manager) column = i; next }
    index(groups, " " $1 " ") && $column != "-" { print $2, $column }')
if [ "$action" = libraries ]; then
    echo "$wanted" | sed -nE 's/.*\.(pc|h) //p'
    exit
fi

missing=$(echo "$wanted" | while read -r need package; do present "$need" || echo "$package"; done | sort -u | xargs)
[ -n "$missing" ] || exit 0
if [ $manager = none ]; then
    echo "Missing: $missing. Install them yourself: there is no apt-get, dnf, pacman or brew here." >&2
    exit 1
elif [ "$action" = check ]; then
    echo "Missing packages: $missing. 'make setup' installs them." >&2
    exit 1
fi

echo "Installing with $manager: $missing" >&2
# shellcheck disable=SC2086 # one word for each package
set -- $missing
case $manager in
apt-get)
    # One broken source must not stop packages that come from another.
    as_root apt-get update -qq || true
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends ca-certificates "$@"
    ;;
dnf) as_root dnf install -y "$@" ;;
pacman) as_root pacman -S --needed --noconfirm "$@" ;;
brew) brew install "$@" ;;
esac
