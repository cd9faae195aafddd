// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
// The driver's ties to Linux: the PCI device, /dev/mfcardN, pinning and sleeping.
#include <linux/cred.h>
#include <linux/dma-mapping.h>
#include <linux/idr.h>
#include <linux/interrupt.h>
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/uaccess.h>
#include <linux/version.h>
#include <linux/wait_bit.h>

#include "core.h"

// With larger pages, one mapping would hold the doorbells of several functions.
static_assert(PAGE_SIZE == MFC_HOST_PAGE_BYTES && PAGE_SIZE == MFC_WINDOW_BYTES);

static unsigned int window_mib = 1024;
module_param(window_mib, uint, 0444);
MODULE_PARM_DESC(window_mib, "MiB that one process can have pinned, from 1 to 2048");

static bool erase;
module_param(erase, bool, 0444);
MODULE_PARM_DESC(erase, "Forget every named allocation");

static DEFINE_IDA(card_numbers);

struct linux_card {
  struct mfcard core;
  struct pci_dev* pci;
  void __iomem* registers;
  resource_size_t first_doorbell, doorbell_stride;  // Of function 1, and from each to the next.
  int irq;                                          // Or 0.
  atomic64_t interrupts;
  wait_queue_head_t waiters;
  atomic_t sessions;
  int number;
  char name[16];
  struct miscdevice file;
};

struct linux_session {
  struct mfcard_session core;
  struct mm_struct* mm;
};

static struct linux_card* linux_of(struct mfcard* card) {
  return container_of(card, struct linux_card, core);
}

static struct device* device_of(struct mfcard* card) { return &linux_of(card)->pci->dev; }

u64 mfcard_read(struct mfcard* card, u32 offset) { return readq(linux_of(card)->registers + offset); }

void mfcard_write(struct mfcard* card, u32 offset, u64 value) {
  writeq(value, linux_of(card)->registers + offset);
}

void mfcard_cut_off(struct mfcard* card) {
  pci_clear_master(linux_of(card)->pci);
  // The answer to a read comes after the writes that the card has already sent.
  mfcard_read(card, MFC_REG_ID);
}

void mfcard_complain(struct mfcard* card, const char* message) { dev_err(device_of(card), "%s\n", message); }

int mfcard_alloc_dma(struct mfcard* card, struct mfcard_dma* dma, size_t size) {
  dma_addr_t bus_address = 0;

  dma->data = dma_alloc_coherent(device_of(card), size, &bus_address, GFP_KERNEL | __GFP_NOWARN);
  dma->bus_address = bus_address;
  dma->size = size;
  return dma->data ? 0 : -ENOMEM;
}

void mfcard_free_dma(struct mfcard* card, struct mfcard_dma* dma) {
  if (dma->data) dma_free_coherent(device_of(card), dma->size, dma->data, dma->bus_address);
}

static struct mm_struct* mm_of(struct mfcard_session* session) {
  return container_of(session, struct linux_session, core)->mm;
}

static enum dma_data_direction direction_of(const struct mfcard_pinned* pinned) {
  return pinned->writable ? DMA_BIDIRECTIONAL : DMA_TO_DEVICE;
}

static void undo_pin(struct mfcard_session* session, struct mfcard_pinned* pinned, u64 held, u64 mapped) {
  for (u64 page = 0; page < mapped; ++page)
    dma_unmap_page(device_of(session->card), pinned->bus_addresses[page], PAGE_SIZE, direction_of(pinned));
  unpin_user_pages_dirty_lock(pinned->pages, held, pinned->writable && mapped == pinned->run.count);
  atomic64_sub(pinned->run.count, &mm_of(session)->pinned_vm);
  kvfree(pinned->pages);
}

static int map_page(struct device* device, struct mfcard_pinned* pinned, u64 index) {
  struct page* page = ((struct page**)pinned->pages)[index];
  dma_addr_t bus_address;

  // A file system does not expect its pages to change while it writes them back.
  if (pinned->writable && !PageSwapBacked(page) && !PageHuge(page)) return -EOPNOTSUPP;
  bus_address = dma_map_page(device, page, 0, PAGE_SIZE, direction_of(pinned));
  if (dma_mapping_error(device, bus_address)) return -ENOMEM;
  // Copies make no system call, so there is no moment at which to flush a cache or a bounce buffer.
  if (dma_need_sync(device, bus_address)) {
    dma_unmap_page(device, bus_address, PAGE_SIZE, direction_of(pinned));
    return -EOPNOTSUPP;
  }
  pinned->bus_addresses[index] = bus_address;
  return 0;
}

int mfcard_pin_pages(struct mfcard_session* session, struct mfcard_pinned* pinned, u64 address) {
  const unsigned int flags = FOLL_LONGTERM | (pinned->writable ? FOLL_WRITE : 0);
  const u64 count = pinned->run.count;
  const u64 total = atomic64_add_return(count, &mm_of(session)->pinned_vm);
  struct page** pages = mfcard_new(struct page*, count);
  u64 held = 0, mapped = 0;
  int error = 0;

  pinned->pages = pages;
  if (!pages || (total > rlimit(RLIMIT_MEMLOCK) >> PAGE_SHIFT && !capable(CAP_IPC_LOCK))) error = -ENOMEM;
  while (!error && held < count) {
    const int got = pin_user_pages_fast(address + held * PAGE_SIZE, count - held, flags, pages + held);

    if (got > 0)
      held += got;
    else
      error = got ?: -EFAULT;
  }
  while (!error && mapped < count) {
    error = map_page(device_of(session->card), pinned, mapped);
    mapped += !error;
  }
  if (error) undo_pin(session, pinned, held, mapped);
  return error;
}

void mfcard_unpin_pages(struct mfcard_session* session, struct mfcard_pinned* pinned) {
  undo_pin(session, pinned, pinned->run.count, pinned->run.count);
}

u64 mfcard_interrupts(struct mfcard* card) { return atomic64_read(&linux_of(card)->interrupts); }

int mfcard_sleep(struct mfcard* card, u64 seen, u32 microseconds, bool interruptible) {
  wait_queue_head_t* waiters = &linux_of(card)->waiters;
  const ktime_t limit = ns_to_ktime((u64)microseconds * NSEC_PER_USEC);
  int result;

  if (interruptible)
    result = wait_event_interruptible_hrtimeout(*waiters, mfcard_interrupts(card) != seen, limit);
  else
    result = wait_event_hrtimeout(*waiters, mfcard_interrupts(card) != seen, limit);
  return result == -ERESTARTSYS ? -EINTR : 0;
}

static irqreturn_t on_interrupt(int irq, void* data) {
  struct linux_card* card = data;

  atomic64_inc(&card->interrupts);
  wake_up_all(&card->waiters);
  return IRQ_HANDLED;
}

bool mfcard_caller_is_dying(void) { return fatal_signal_pending(current); }
u32 mfcard_caller_uid(void) { return from_kuid(&init_user_ns, current_euid()); }
u32 mfcard_caller_gid(void) { return from_kgid(&init_user_ns, current_egid()); }
bool mfcard_caller_in_group(u32 gid) { return in_egroup_p(make_kgid(&init_user_ns, gid)); }
bool mfcard_caller_is_privileged(void) { return capable(CAP_IPC_OWNER); }

static int open_file(struct inode* inode, struct file* file) {
  struct linux_card* card = container_of(file->private_data, struct linux_card, file);
  struct linux_session* session;
  int error;

  // Whatever a session does can change the card, so the device's mode has one meaning.
  if ((file->f_mode & (FMODE_READ | FMODE_WRITE)) != (FMODE_READ | FMODE_WRITE) || !current->mm)
    return -EACCES;
  session = kzalloc(sizeof(*session), GFP_KERNEL);
  error = session ? mfcard_open(&card->core, &session->core) : -ENOMEM;
  if (error) {
    kfree(session);
    return error;
  }
  session->mm = current->mm;
  mmgrab(session->mm);
  atomic_inc(&card->sessions);
  file->private_data = session;
  return nonseekable_open(inode, file);
}

// A forked child may keep the file open, but cannot use it. So the session ends with its process.
static int flush_file(struct file* file, fl_owner_t id) {
  struct linux_session* session = file->private_data;

  if (atomic_read(&session->mm->mm_users) == 0) mfcard_revoke(&session->core);
  return 0;
}

static int release_file(struct inode* inode, struct file* file) {
  struct linux_session* session = file->private_data;
  struct linux_card* card = linux_of(session->core.card);

  mfcard_close(&session->core);
  mmdrop(session->mm);
  kfree(session);
  if (atomic_dec_and_test(&card->sessions)) wake_up_var(&card->sessions);
  return 0;
}

static long control_file(struct file* file, unsigned int code, unsigned long argument) {
  struct linux_session* session = file->private_data;
  void __user* given = (void __user*)argument;
  const size_t size = _IOC_SIZE(code);
  union mfcard_request* request;
  int error;

  if (_IOC_TYPE(code) != MFCARD_IOCTL_TYPE || size > sizeof(*request)) return -ENOTTY;
  if (current->mm != session->mm) return -EPERM;
  request = kzalloc(sizeof(*request), GFP_KERNEL);
  if (!request) return -ENOMEM;
  if ((_IOC_DIR(code) & _IOC_WRITE) && copy_from_user(request, given, size))
    error = -EFAULT;
  else
    error = mfcard_serve(&session->core, code, request);
  if (!error && (_IOC_DIR(code) & _IOC_READ) && copy_to_user(given, request, size)) error = -EFAULT;
  kfree(request);
  return error;
}

static void hold_mapping(struct vm_area_struct* area) {
  const struct mfcard_function* function = area->vm_private_data;
  struct linux_session* session = area->vm_file->private_data;

  mfcard_hold_ring(&session->core, function->number);
}

static void let_go_of_mapping(struct vm_area_struct* area) {
  struct linux_session* session = area->vm_file->private_data;

  mfcard_let_go_of_ring(&session->core, area->vm_private_data);
}

static const struct vm_operations_struct mapping_operations = {.open = hold_mapping,
                                                               .close = let_go_of_mapping};

static int map_file(struct file* file, struct vm_area_struct* area) {
  // VM_IO also makes madvise refuse to pass the mapping on to a child.
  const unsigned long flags = VM_IO | VM_DONTCOPY | VM_DONTEXPAND | VM_DONTDUMP;
  const unsigned long step = MFCARD_OFFSET_STEP >> PAGE_SHIFT, size = area->vm_end - area->vm_start;
  const bool doorbell = area->vm_pgoff / step % 2 == 0;
  struct linux_session* session = file->private_data;
  struct linux_card* card = linux_of(session->core.card);
  struct mfcard_function* function;
  int error;

  if (current->mm != session->mm) return -EPERM;
  if (!(area->vm_flags & VM_SHARED) || area->vm_pgoff % step) return -EINVAL;
  function = mfcard_hold_ring(&session->core, area->vm_pgoff / step / 2);
  if (!function) return -EINVAL;
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 3, 0)
  vm_flags_set(area, flags);
#else
  area->vm_flags |= flags;
#endif
  area->vm_pgoff = 0;
  if (size != (doorbell ? PAGE_SIZE : function->ring.size)) {
    error = -EINVAL;
  } else if (doorbell) {
    area->vm_page_prot = pgprot_noncached(area->vm_page_prot);
    error =
        vm_iomap_memory(area, card->first_doorbell + (function->number - 1) * card->doorbell_stride, size);
  } else {
    error = dma_mmap_coherent(&card->pci->dev, area, function->ring.data, function->ring.bus_address, size);
  }
  if (error) {
    mfcard_let_go_of_ring(&session->core, function);
    return error;
  }
  area->vm_private_data = function;
  area->vm_ops = &mapping_operations;
  return 0;
}

static const struct file_operations file_operations = {
    .owner = THIS_MODULE,
    .open = open_file,
    .flush = flush_file,
    .release = release_file,
    .unlocked_ioctl = control_file,
    .compat_ioctl = compat_ptr_ioctl,
    .mmap = map_file,
};

// Virtual function N's BAR is window N. Without SR-IOV the same windows lie in the physical function's BAR.
static void find_doorbells(struct linux_card* card) {
  struct pci_dev* pci = card->pci;
#ifdef CONFIG_PCI_IOV
  const int total = pci_sriov_get_totalvfs(pci), count = min_t(int, total, MFC_FUNCTIONS - 1);

  if (count > 0 && pci_enable_sriov(pci, count) == 0) {
    card->core.flags = MFCARD_HAS_SRIOV;
    card->core.function_count = count + 1;
    card->first_doorbell = pci_resource_start(pci, PCI_IOV_RESOURCES);
    card->doorbell_stride = pci_resource_len(pci, PCI_IOV_RESOURCES) / total;
    return;
  }
#endif
  card->core.function_count = min_t(u64, pci_resource_len(pci, 0) / MFC_WINDOW_BYTES, MFC_FUNCTIONS);
  card->first_doorbell = pci_resource_start(pci, 0) + MFC_WINDOW_BYTES;
  card->doorbell_stride = MFC_WINDOW_BYTES;
}

// Without an interrupt, waiters poll.
static void find_interrupt(struct linux_card* card) {
  if (pci_alloc_irq_vectors(card->pci, 1, 1, PCI_IRQ_MSIX | PCI_IRQ_MSI) != 1) return;
  card->irq = pci_irq_vector(card->pci, 0);
  if (request_irq(card->irq, on_interrupt, 0, card->name, card)) card->irq = 0;
}

static void shut_down(struct linux_card* card) {
  mfcard_stop(&card->core);
  if (card->irq) free_irq(card->irq, card);
  pci_disable_sriov(card->pci);
  pci_clear_master(card->pci);
  ida_free(&card_numbers, card->number);
}

static int probe(struct pci_dev* pci, const struct pci_device_id* id) {
  struct linux_card* card = devm_kzalloc(&pci->dev, sizeof(*card), GFP_KERNEL);
  int error;

  if (pci->is_virtfn) return -ENODEV;
  if (!card) return -ENOMEM;
  error = pcim_enable_device(pci) ?: pcim_iomap_regions(pci, BIT(0), KBUILD_MODNAME);
  error = error ?: dma_set_mask_and_coherent(&pci->dev, DMA_BIT_MASK(64));
  if (error) return error;
  card->pci = pci;
  card->registers = pcim_iomap_table(pci)[0];
  init_waitqueue_head(&card->waiters);
  error = mfcard_silence(&card->core);
  if (error)
    return dev_err_probe(&pci->dev, error, "its registers are not those of a card of this version\n");

  card->number = ida_alloc(&card_numbers, GFP_KERNEL);
  if (card->number < 0) return card->number;
  snprintf(card->name, sizeof(card->name), "mfcard%d", card->number);
  card->file = (struct miscdevice){.minor = MISC_DYNAMIC_MINOR,
                                   .name = card->name,
                                   .fops = &file_operations,
                                   .parent = &pci->dev,
                                   .mode = 0666};
  card->core.window_pages = clamp(window_mib, 1U, 2048U) << (20 - PAGE_SHIFT);
  pci_set_master(pci);
  find_doorbells(card);
  find_interrupt(card);
  pci_set_drvdata(pci, card);
  error = mfcard_start(&card->core, erase) ?: misc_register(&card->file);
  if (error == -EPROTONOSUPPORT) dev_err(&pci->dev, "it is left as it is; upgrade the driver\n");
  if (error == -EUCLEAN || error == -EMEDIUMTYPE)
    dev_err(&pci->dev, "it is left as it is; the parameter erase=1 forgets every name\n");
  if (error) shut_down(card);
  return error;
}

// Processes have its registers mapped, so it waits for them, as VFIO does.
static void remove(struct pci_dev* pci) {
  struct linux_card* card = pci_get_drvdata(pci);

  misc_deregister(&card->file);
  wait_var_event(&card->sessions, atomic_read(&card->sessions) == 0);
  shut_down(card);
}

static const struct pci_device_id ids[] = {{PCI_DEVICE(MFC_VENDOR_ID, MFC_DEVICE_ID)}, {}};
MODULE_DEVICE_TABLE(pci, ids);

static struct pci_driver mfcard_driver = {
    .name = KBUILD_MODNAME, .id_table = ids, .probe = probe, .remove = remove};
module_pci_driver(mfcard_driver);

MODULE_DESCRIPTION("memferry's offload card: asynchronous copies to and from its persistent memory");
MODULE_LICENSE("GPL");
