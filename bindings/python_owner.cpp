// Python objects as owners of regions. An engine's thread must never wait for the GIL: its holder may be
// waiting for that engine, or Python may be gone. So such a thread leaves the object for Python to release.
#include <pthread.h>
#include <unistd.h>

#include <thread>

#include "bindings.hpp"

namespace memferry::bindings {
namespace {

struct Export {
  Py_buffer buffer{};
  Py_buffer root{};  // Of what `buffer` is a view of, such as an mmap.
  nb::object held;
  Export* next = nullptr;
};

std::atomic<Export*> dropped{nullptr};
std::atomic<bool> exiting{false};
std::atomic<int> threads_in_drop{0};

void drop(Export* item) {
  item->next = dropped.load();
  while (!dropped.compare_exchange_weak(item->next, item)) {
  }
  ++threads_in_drop;
  const bool has_gil = !exiting && NB_CALL(gil_check)();  // The stable ABI lacks PyGILState_Check.
  if (!exiting && !has_gil) Py_AddPendingCall([](void*) { return release_dropped_objects(), 0; }, nullptr);
  --threads_in_drop;
  if (has_gil) release_dropped_objects();
}

// An array only refers to the mmap that it is made over, which can be closed under it unless it is exported.
void export_root(nb::handle array, Py_buffer& root) {
  constexpr int kLongestChain = 32;
  static const nb::handle name = PyUnicode_InternFromString("base");
  nb::object base = nb::getattr(array, name, nb::none());
  for (int step = 0; step < kLongestChain && !base.is_none(); ++step) {
    nb::object next = nb::getattr(base, name, nb::handle());
    if (!next.is_valid()) {
      if (PyObject_GetBuffer(base.ptr(), &root, PyBUF_STRIDES) != 0) PyErr_Clear();
      return;
    }
    base = std::move(next);
  }
}

}  // namespace

WithoutGil::~WithoutGil() {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    // Python is exiting, and ends its daemon threads by unwinding them, which would abort the process here.
    while (true) pause();
  }
}

void release_dropped_objects() {
  for (Export* item = dropped.exchange(nullptr); item != nullptr;) {
    const std::unique_ptr<Export> released(item);
    item = item->next;
    PyBuffer_Release(&released->buffer);
    PyBuffer_Release(&released->root);
  }
}

void watch_for_exit() {
  pthread_atfork(nullptr, nullptr, [] { threads_in_drop = 0; });
  nb::module_::import_("atexit").attr("register")(nb::cpp_function([] {
    exiting = true;
    while (threads_in_drop != 0) std::this_thread::yield();
  }));
}

std::shared_ptr<const void> hold(nb::handle object) {
  return std::shared_ptr<Export>(new Export{.held = nb::borrow(object)}, drop);
}

ArrayView view_of(nb::handle object) {
  auto item = std::make_unique<Export>();
  const Py_buffer& buffer = item->buffer;
  if (PyObject_GetBuffer(object.ptr(), &item->buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
  export_root(object, item->root);
  ArrayView view{static_cast<std::byte*>(buffer.buf), static_cast<std::uint64_t>(buffer.itemsize)};
  view.writable = buffer.readonly == 0;
  view.owner = std::shared_ptr<Export>(item.release(), drop);
  view.shape.assign(buffer.shape, buffer.shape + buffer.ndim);
  view.strides = buffer.strides == nullptr
                     ? ArrayView::packed_strides(view.shape, view.item_size)
                     : std::vector<std::int64_t>(buffer.strides, buffer.strides + buffer.ndim);
  return view;
}

}  // namespace memferry::bindings
