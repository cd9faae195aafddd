#!/usr/bin/env bash
# Installs the missing Debian packages of one group. Without apt, it names them.
set -euo pipefail

# scripts/sysroot.sh and scripts/wheel.sh read this list too, and pyproject.toml repeats it.
mapfile -t libraries <"$(dirname "$0")/libraries.txt"

wanted=(g++ ccache cmake ninja-build pkg-config python3-dev python3-venv "${libraries[@]}")

case ${1:-} in
  core) ;;
  build)
    # For the simulators of hw/.
    wanted+=(verilator)
    # For the benches.
    wanted+=(libatomic-queue-dev libconcurrentqueue-dev libjemalloc-dev libmemkind-dev libreaderwriterqueue-dev
      libtbb-dev libzmq3-dev)
    ;;
  test) wanted=(libgtest-dev qemu-system-x86 busybox-static e2fsprogs iproute2 openssl kmod xz-utils ocl-icd-libopencl1 pocl-opencl-icd yosys) ;;
  checks) wanted=(git clang-22 clang-format clang-tidy-22 libclang-rt-22-dev libomp-22-dev lld-22 llvm-22 shellcheck) ;;
  emulated) wanted+=(g++-aarch64-linux-gnu libgtest-dev qemu-user) ;;
  *)
    echo "usage: $0 core|build|test|checks|emulated" >&2
    exit 2
    ;;
esac

if ! command -v apt-get >/dev/null; then
  echo "This is not Debian. If the next step fails, install your system's equivalents of: ${wanted[*]}"
  exit 0
fi

missing=()
for package in "${wanted[@]}"; do
  [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0

as_root=()
if ((EUID != 0)); then
  if ! command -v sudo >/dev/null; then
    echo "Packages are missing. As root, run: apt-get install ${missing[*]}" >&2
    exit 1
  fi
  as_root=(sudo)
fi
echo "Installing ${missing[*]}"
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
