#!/busybox sh
# shellcheck shell=dash
# The guest's first process: lays a writable layer over the host's files, and runs the job.
set -eu
/busybox mkdir -p /bin /host /changes /guest
/busybox --install -s /bin
export PATH=/bin

for module in /*.ko; do
    insmod "$module"
done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose root /host
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /guest

mount -t proc proc /guest/proc
mount -t sysfs sys /guest/sys
mount -t cgroup2 cgroup /guest/sys/fs/cgroup
mount -t bpf bpf /guest/sys/fs/bpf
mount -t devtmpfs dev /guest/dev
mount -t tmpfs run /guest/run
mkdir -p /guest/dev/pts /guest/dev/shm /guest/run/job
mount -t devpts pts /guest/dev/pts
mount -t tmpfs shm /guest/dev/shm
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 job /guest/run/job
ln -s /proc/self/fd /guest/dev/fd
cp /busybox /guest/run/busybox

ip link set lo up
hostname guest
exec switch_root /guest /bin/sh /run/job/script
