// DLPack's capsules, made and read. What they describe, and when it is ready, is decided in Python.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "memferry/base/error.hpp"

namespace memferry::bindings {
namespace {

// The layouts of DLManagedTensor and DLManagedTensorVersioned.
struct LegacyTensor {
  static constexpr const char* kName = "dltensor";
  nb::dlpack::dltensor tensor;
  void* manager = nullptr;
  void (*deleter)(LegacyTensor*) = nullptr;
};

struct VersionedTensor {
  static constexpr const char* kName = "dltensor_versioned";
  std::uint32_t major = 1, minor = 1;
  void* manager = nullptr;
  void (*deleter)(VersionedTensor*) = nullptr;
  std::uint64_t flags = 0;
  nb::dlpack::dltensor tensor;
};

using DeviceId = std::pair<std::int32_t, std::int32_t>;
using ItemType = std::tuple<std::uint8_t, std::uint8_t, std::uint16_t>;
using Counts = std::vector<std::int64_t>;

// It holds nothing that needs the GIL, so a consumer may delete it on any thread, even after Python has
// ended.
template <class Managed>
struct Lent {
  Managed managed;
  Counts shape, strides;
  std::shared_ptr<const void> owner;
};

template <class Managed>
nb::object capsule_of(Managed managed, Counts shape, Counts strides, const Region& region) {
  auto lent = std::make_unique<Lent<Managed>>(
      Lent<Managed>{managed, std::move(shape), std::move(strides), region.owner});
  lent->managed.tensor.shape = lent->shape.data();
  lent->managed.tensor.strides = lent->strides.data();
  lent->managed.manager = lent.get();
  lent->managed.deleter = [](Managed* self) { delete static_cast<Lent<Managed>*>(self->manager); };
  PyObject* capsule = PyCapsule_New(&lent->managed, Managed::kName, [](PyObject* self) {
    // A consumer renames the capsule, and calls the deleter itself.
    if (PyCapsule_IsValid(self, Managed::kName) == 0) return;
    const nb::error_scope keep_any_exception;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::kName));
    unused->deleter(unused);
  });
  if (capsule == nullptr) throw nb::python_error();
  std::ignore = lent.release();
  return nb::steal(capsule);
}

// With no flags, the capsule is of the legacy kind.
nb::object to_dlpack(const Region& region, std::uintptr_t data, std::uint64_t offset, DeviceId device,
                     ItemType item, Counts shape, Counts strides, std::optional<std::uint64_t> flags) {
  if (shape.size() != strides.size()) throw Error::invalid("an array needs a stride for each axis");
  const nb::dlpack::dltensor tensor{.data = pointer_at(data),
                                    .device = {device.first, device.second},
                                    .ndim = static_cast<std::int32_t>(shape.size()),
                                    .dtype = {std::get<0>(item), std::get<1>(item), std::get<2>(item)},
                                    .byte_offset = offset};
  if (!flags) return capsule_of(LegacyTensor{.tensor = tensor}, std::move(shape), std::move(strides), region);
  return capsule_of(VersionedTensor{.flags = *flags, .tensor = tensor}, std::move(shape), std::move(strides),
                    region);
}

// The capsule stays unused, so the bytes live for as long as it does.
nb::tuple read_dlpack(nb::handle capsule) {
  const nb::dlpack::dltensor* tensor = nullptr;
  std::optional<std::uint64_t> flags;
  if (PyCapsule_IsValid(capsule.ptr(), VersionedTensor::kName) != 0) {
    const auto* managed =
        static_cast<const VersionedTensor*>(PyCapsule_GetPointer(capsule.ptr(), VersionedTensor::kName));
    if (managed->major != 1) {
      throw Error::invalid("the array gave DLPack " + std::to_string(managed->major) + " when asked for 1");
    }
    tensor = &managed->tensor;
    flags = managed->flags;
  } else if (PyCapsule_IsValid(capsule.ptr(), LegacyTensor::kName) != 0) {
    tensor = &static_cast<LegacyTensor*>(PyCapsule_GetPointer(capsule.ptr(), LegacyTensor::kName))->tensor;
  } else {
    throw Error::invalid("the array's __dlpack__ did not return an unused DLPack capsule");
  }
  std::optional<Counts> strides;
  if (tensor->strides != nullptr) strides.emplace(tensor->strides, tensor->strides + tensor->ndim);
  return nb::make_tuple(reinterpret_cast<std::uintptr_t>(tensor->data), tensor->byte_offset,
                        ItemType(tensor->dtype.code, tensor->dtype.bits, tensor->dtype.lanes),
                        Counts(tensor->shape, tensor->shape + tensor->ndim), strides, flags);
}

}  // namespace

void bind_dlpack(nb::module_& module) {
  module.def("to_dlpack", to_dlpack, "region"_a, "data"_a, "offset"_a, "device"_a, "item"_a, "shape"_a,
             "strides"_a, "flags"_a.none());
  module.def("read_dlpack", read_dlpack, "capsule"_a.none());
  module.def(
      "borrow_memory",
      [](std::uintptr_t address, std::uint64_t size, bool writable, nb::handle owner) {
        return Memory{{static_cast<const std::byte*>(pointer_at(address)), size}, writable, hold(owner)};
      },
      "address"_a, "size"_a, "writable"_a, "owner"_a);
}

}  // namespace memferry::bindings
