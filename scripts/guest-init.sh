#!/busybox sh
# The first process of the guest that guest.sh boots. If a step fails, the guest ends with no status.
# shellcheck shell=dash
set -eu

/busybox mkdir -p /bin /proc /sys /dev /host /changes /merged
/busybox --install -s /bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
while read -r module; do insmod "/modules/$module"; done </modules/order

# The tests say where each page is, so the kernel must not move any of its own accord.
echo 0 >/proc/sys/vm/compaction_proactiveness
echo 0 >/proc/sys/vm/watermark_boost_factor
echo 3600000 >/sys/kernel/mm/transparent_hugepage/khugepaged/scan_sleep_millisecs

# Writes go to memory, so every folder is writable and none hides the checkout.
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /merged

# Gives NVDIMM $1 the personality $2 under driver $3. ndctl does the same, and takes seconds to start.
claim() {
  cat /sys/bus/nd/devices/ndbus0/wait_probe >/dev/null
  seed=$(cat "/sys/bus/nd/devices/region$1/$2_seed")
  echo "namespace$1.0" >/sys/bus/nd/drivers/nd_pmem/unbind
  cat /proc/sys/kernel/random/uuid >"/sys/bus/nd/devices/$seed/uuid"
  echo ram >"/sys/bus/nd/devices/$seed/mode"
  echo "namespace$1.0" >"/sys/bus/nd/devices/$seed/namespace"
  echo "$seed" >"/sys/bus/nd/drivers/$3/bind"
}
claim 0 pfn nd_pmem
claim 1 dax dax_pmem
mkdir -p /merged/mnt/pmem
mount -t ext4 -o dax /dev/pmem0 /merged/mnt/pmem

mkdir /dev/shm
mount -t tmpfs tmpfs /dev/shm
ln -s /proc/self/fd /dev/fd
for folder in proc sys dev; do mount -o rbind "/$folder" "/merged/$folder"; done
mount -t cgroup2 cgroup2 /merged/sys/fs/cgroup
ip link set lo up
if [ -e /mfcard.ko ]; then
  cp /mfcard.ko /merged/
  insmod /mfcard.ko
fi

# shellcheck disable=SC1091 # guest.sh writes it
. /command
stty -F /dev/ttyS1 -opost
# Through a pipe, so that the command sees no terminal.
{
  status=0
  chroot /merged "$@" </dev/null 2>&1 || status=$?
  echo "$status" >/status
} | cat >/dev/ttyS1
# Changing a terminal's mode waits until it has sent everything.
stty -F /dev/ttyS1 opost
echo "command ended with $(cat /status)"
stty opost
reboot -f
