#!/usr/bin/env bash
# Runs a command in an emulated machine with tiered memory, and exits with its status.
#
#   scripts/guest.sh COMMAND [ARGUMENT...]
#
# The guest sees this machine's files, and what it writes is gone when it ends. It has no network.
# The command runs as root in the current folder, with this PATH and PYTHONPATH and with no input;
# its output and errors both arrive on standard output. After GUEST_SECONDS (100) the status is 124.
#
#   node 0  512 MiB of DRAM, CPU 0       node 2  128 MiB of HBM, near CPU 0
#   node 1  512 MiB of DRAM, CPU 1       node 3  256 MiB of slow memory, near CPU 1
#   /mnt/pmem  ext4 with DAX (fsdax)     /dev/dax1.0  devdax; each is an NVDIMM of 126 MiB
#
# If GUEST_CARD is the path of the program qemu_card, the guest also has the offload card, as /dev/mfcard0.
# Its driver is built for the guest's kernel, and the guest keeps it at /mfcard.ko.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if (($# == 0)); then
  echo "usage: $0 COMMAND [ARGUMENT...]" >&2
  exit 2
fi

scripts=$(dirname "$(realpath "$0")")
modules=(virtio_pci 9pnet_virtio 9p overlay nfit nd_pmem dax_pmem device_dax crc32c_generic ext4)
# Delete build/guest to get a newer kernel.
kept=$scripts/../build/guest/$(cksum <<<"${modules[*]}" | cut -d' ' -f1)
mkdir -p "${kept%/*}"
work=$(mktemp -d "${kept%/*}/run.XXXXXX")
trap 'rm -rf "$work"' EXIT

# Leaves Debian's kernel and the modules that we need in $kept. Nothing is installed.
fetch_kernel() (
  cd "$work"
  package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')
  if ! apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$package"; then
    echo "Cannot download Debian's kernel for the guest. Run apt-get update, and try again." >&2
    exit 1
  fi
  dpkg-deb -x ./*.deb package
  version=${package#linux-image-}
  depmod -b package "$version"
  mkdir -p ready/modules
  modprobe -C /dev/null -d package -S "$version" --show-depends -a "${modules[@]}" |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r module; do
    cp "$module" ready/modules/
    echo "${module##*/}" >>ready/modules/order
  done
  # An emulated CPU takes seconds to unpack the kernel. The boot header says where the payload is.
  image=package/boot/vmlinuz-$version
  start=$((($(od -An -tu1 -j0x1f1 -N1 "$image") + 1) * 512 + $(od -An -tu4 -j0x248 -N4 "$image")))
  xz -d --single-stream < <(tail -c +$((start + 1)) "$image") >ready/vmlinux
  mv ready "$kept"
)

# Leaves the headers of that very kernel in $kept/headers.
fetch_headers() (
  cd "$work"
  version=$(modinfo -F vermagic "$kept/modules/9p.ko" | cut -d' ' -f1)
  needs=$(apt-cache depends "linux-headers-$version" | awk '/Depends: linux-(headers|kbuild)/ { print $2 }')
  mkdir headers
  # shellcheck disable=SC2086 # a word for each package
  if ! (cd headers && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "linux-headers-$version" $needs); then
    echo "Cannot download the headers of Linux $version. Run apt-get update, and delete build/guest." >&2
    exit 1
  fi
  for package in headers/*.deb; do dpkg-deb -x "$package" headers && rm "$package"; done
  # Debian's own names the folder that it would be installed in.
  ln -s "usr/src/linux-headers-$version" headers/build
  echo "include ../$(basename headers/usr/src/*-common)/Makefile" >headers/build/Makefile
  mv headers "$kept/"
)

# Builds from a copy, since Kbuild writes beside the sources.
build_driver() {
  [[ -d $kept/headers ]] || fetch_headers
  cp -rup "$scripts"/../hw/card/{driver,include} "$kept/"
  env -u MAKEFLAGS make -s -j2 -C "$kept/headers/build" M="$(realpath "$kept/driver")" CONFIG_DEBUG_INFO_BTF_MODULES= >&2
  cp "$kept/driver/mfcard.ko" "$work/initramfs/"
}

mkdir "$work/initramfs"
card=${GUEST_CARD:+$(realpath -e "$GUEST_CARD")}
{
  flock 9
  [[ -d $kept ]] || fetch_kernel
  [[ -z $card ]] || build_driver
} 9>"${kept%/*}/lock"

command=(/usr/bin/env -C "$PWD" -i HOME=/root "PATH=$PATH" "PYTHONPATH=${PYTHONPATH:-}" "$@")
cp -r /bin/busybox "$kept/modules" "$work/initramfs/"
cp "$scripts/guest-init.sh" "$work/initramfs/init"
echo "set -- ${command[*]@Q}" >"$work/initramfs/command"
ln -s "$kept/vmlinux" "$work/"

# QEMU cannot take every path in its options, so it gets names within this folder.
cd "$work"
(cd initramfs && find . | busybox cpio -o -H newc 2>/dev/null) >initrd
# The two are alike, since the kernel numbers them as it pleases. It keeps the first 2 MiB of each.
for nvdimm in nvdimm0 nvdimm1; do
  truncate -s 128M $nvdimm
  mkfs.ext4 -q -F -b 4096 -E offset=$((2 << 20)),nodiscard $nvdimm 126M
done

sizes=(512M 512M 128M 256M)
node_options=("cpus=0" "cpus=1" "initiator=0" "initiator=1")
# From CPU 0 to each node, then from CPU 1.
gigabytes_a_second=(100 50 400 15 50 100 60 30)
nanoseconds=(100 200 120 400 200 100 220 300)
machine=()
# The card's process maps the guest's memory.
backend=memory-backend-ram
[[ -z $card ]] || backend=memory-backend-memfd,share=on
for node in 0 1 2 3; do
  machine+=(-object "$backend,id=node$node,size=${sizes[node]}"
    -numa "node,nodeid=$node,memdev=node$node,${node_options[node]}")
done
for pair in {0..7}; do
  link=hmat-lb,initiator=$((pair / 4)),target=$((pair % 4)),hierarchy=memory
  machine+=(-numa "$link,data-type=access-latency,latency=${nanoseconds[pair]}"
    -numa "$link,data-type=access-bandwidth,bandwidth=${gigabytes_a_second[pair]}G")
done
for nvdimm in nvdimm0 nvdimm1; do
  machine+=(-object "memory-backend-file,id=$nvdimm,mem-path=$nvdimm,size=128M,align=2M,share=on"
    -device "nvdimm,memdev=$nvdimm,node=0")
done

# The kernel moves no page of its own accord, and skips what only costs time under emulation.
kernel_options=(console=ttyS0 quiet panic=-1 numa_balancing=disable mitigations=off init_on_alloc=0
  cryptomgr.notests no_timer_check tsc=reliable swiotlb=1024)

seconds=${GUEST_SECONDS:-100}
ended=0
timeout --foreground "$seconds" ${card:+"$card"} qemu-system-x86_64 -nodefaults -display none -nic none -no-reboot \
  -accel tcg -cpu max,la57=off -smp 2,sockets=2 -machine q35,hmat=on,nvdimm=on,sata=off,i8042=off \
  -m 1408M,slots=2,maxmem=4G "${machine[@]}" -smbios type=1,product=memferry-guest \
  -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
  -kernel vmlinux -initrd initrd -append "${kernel_options[*]}" \
  -serial file:console -serial stdio </dev/null || ended=$?

status=$(sed -n 's/.*command ended with \([0-9]*\).*/\1/p' console)
if [[ $status != 0 ]]; then
  ((ended != 124)) || echo "The guest was stopped after $seconds s. GUEST_SECONDS sets the limit." >&2
  sed '/command ended with/,$d; s/^/guest console: /' console | tail -n 40 >&2
fi
exit "${status:-$((ended ? ended : 1))}"
