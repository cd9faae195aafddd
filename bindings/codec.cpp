#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <cerrno>

#include "bindings.hpp"
#include "memferry/base/error.hpp"
#include "memferry/codec/842.hpp"
#include "memferry/codec/frame_stream.hpp"
#include "memferry/topology/machine.hpp"

namespace memferry::bindings {
namespace {

// A bytes object that is filled in place, and then cut to its length.
class NewBytes {
 public:
  explicit NewBytes(std::uint64_t size) : size_(size) {
    object_ = nb::steal(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
    if (!object_.is_valid()) throw nb::python_error();
    data_ = reinterpret_cast<std::byte*>(PyBytes_AsString(object_.ptr()));
    // Faults on small pages would take longer than decoding does.
    const std::uintptr_t first = round_up(reinterpret_cast<std::uintptr_t>(data_), page_size());
    if (size >= 4 * MiB) madvise(reinterpret_cast<void*>(first), size - page_size(), MADV_HUGEPAGE);
  }

  [[nodiscard]] std::span<std::byte> span() const { return {data_, size_}; }

  // The stable ABI cannot reallocate bytes. So a short result is copied, and a long one gives up its spare
  // pages.
  nb::bytes cut(std::size_t size) {
    if (size < size_) {
      if (size < std::max<std::size_t>(64 * KiB, size_ / 16)) return nb::bytes(data_, size);
      data_[size] = std::byte{0};
      Py_SET_SIZE(reinterpret_cast<PyVarObject*>(object_.ptr()), static_cast<Py_ssize_t>(size));
      const auto start = reinterpret_cast<std::uintptr_t>(data_);
      const std::uintptr_t spare = round_up(start + size + 1, page_size());
      const std::uintptr_t end = (start + size_) / page_size() * page_size();
      if (spare < end) madvise(reinterpret_cast<void*>(spare), end - spare, MADV_DONTNEED);
    }
    return nb::steal<nb::bytes>(object_.release());
  }

 private:
  nb::object object_;
  std::byte* data_;
  std::size_t size_;
};

// The bytes of an object that Python has found to be contiguous.
struct Exported {
  explicit Exported(nb::handle object, bool to_write = false)
      : region(region_of(object)), bytes(region.address(), region.size) {
    if (to_write && !region.writable) throw Error::invalid("the buffer is read-only; give one to write to");
  }
  Region region;
  std::span<std::byte> bytes;
};

// Calls `work` for each slice of `whole` without the GIL, and answers Ctrl-C between them.
void in_slices(Extent whole, std::uint64_t slice, const std::function<void(Extent)>& work) {
  std::uint64_t done = 0;
  wait_interruptibly([&](Deadline deadline) {
    do {
      const std::uint64_t size = std::min(slice, whole.size - done);
      work({whole.offset + done, size});
      done += size;
    } while (done < whole.size && Clock::now() < deadline);
    return done == whole.size;
  });
}

// The plain bytes that the threads get through in a fraction of a second, at that level.
std::uint64_t slice_size(const Parallel& parallel, std::uint64_t chunk_size, int level = 0) {
  const std::uint64_t each = level <= 3 ? 16 * MiB : level <= 8 ? 4 * MiB : 512 * KiB;
  const unsigned threads =
      parallel.threads <= 1 ? 1 : std::min(parallel.threads, Machine::current().threads());
  return threads * round_up(each, chunk_size);
}

class SlicedWriter {
 public:
  SlicedWriter(std::string_view codec, unsigned shuffle, std::uint32_t chunk_size, const Parallel& parallel)
      : writer_({.codec = Codec::parse(codec, shuffle), .chunk_size = chunk_size, .parallel = parallel}),
        slice_(slice_size(parallel, chunk_size, Codec::parse(codec).level)) {}

  nb::bytes write(nb::handle data, bool last, const std::optional<ArrayInfo>& array) {
    const Exported plain(data);
    NewBytes out(writer_.bound(plain.bytes.size(), array));
    std::size_t size = 0;
    in_slices({0, plain.bytes.size()}, slice_, [&](Extent part) {
      size += writer_.write(out.span().subspan(size), plain.bytes.subspan(part.offset, part.size));
      if (last && part.end() == plain.bytes.size()) size += writer_.finish(out.span().subspan(size), array);
    });
    return out.cut(size);
  }

 private:
  FrameWriter writer_;
  std::uint64_t slice_;
};

void read_into(const Frame& frame, std::span<std::byte> plain, std::uint64_t offset,
               const Parallel& parallel) {
  in_slices({offset, plain.size()}, slice_size(parallel, frame.chunk_size()), [&](Extent part) {
    frame.read(plain.subspan(part.offset - offset, part.size), part.offset, parallel);
  });
}

void vouch_for(const Frame& frame, std::uint64_t offset, std::uint64_t size, const Parallel& parallel) {
  in_slices({offset, size}, slice_size(parallel, frame.chunk_size()),
            [&](Extent part) { frame.vouch(part, parallel); });
}

nb::bytes encode_bare(nb::handle data) {
  const Exported plain(data);
  NewBytes out(bound842(plain.bytes.size()));
  std::size_t size = 0;
  {
    const WithoutGil unlocked;
    size = encode842(out.span(), plain.bytes);
  }
  return out.cut(size);
}

nb::bytes decode_bare(nb::handle data, std::uint64_t max_size) {
  const Exported stream(data);
  // The limit may be far more than the stream holds, so the room grows only when the stream has filled it.
  for (std::uint64_t room = 16 * stream.bytes.size() + 1 * MiB;; room *= 8) {
    NewBytes out(std::min(room, max_size));
    std::optional<std::size_t> size;
    try {
      const WithoutGil unlocked;
      size = decode842(out.span(), stream.bytes);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::invalid_argument) throw;  // That kind is for too little room.
    }
    if (size) return out.cut(*size);
    if (room >= max_size) {
      throw Error::invalid("the 842 stream holds more than " + std::to_string(max_size) +
                           " bytes; give a larger max_size");
    }
  }
}

void bind_frame_error(nb::module_& module) {
  const nb::tuple bases = nb::make_tuple(nb::handle(PyExc_OSError), nb::handle(PyExc_ValueError));
  PyObject* type = PyErr_NewExceptionWithDoc(
      "memferry.codec.FrameError", "The bytes are not a frame, or are a damaged one, or of a later version.",
      bases.ptr(), nullptr);
  if (type == nullptr) throw nb::python_error();
  module.attr("FrameError") = nb::handle(type);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* raised) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Error& error) {
          if (error.system_code() != EBADMSG) throw;
          const nb::tuple arguments =
              nb::make_tuple(EBADMSG, nb::steal(PyUnicode_DecodeFSDefault(error.what())));
          PyErr_SetObject(static_cast<PyObject*>(raised), arguments.ptr());
        }
      },
      type);
}

void bind_frame(nb::module_& module) {
  nb::class_<Frame>(module, "Frame")
      .def("__init__", [](Frame* self, nb::handle stored) { new (self) Frame(region_of(stored)); })
      .def_static("open", Frame::open, nb::call_guard<WithoutGil>())
      .def_static("recognizes", [](nb::handle start) { return Frame::recognizes(Exported(start).bytes); })
      .def_prop_ro(
          "name",
          [](const Frame& frame) { return nb::steal(PyUnicode_DecodeFSDefault(frame.name().c_str())); })
      .def_prop_ro("plain_size", &Frame::plain_size)
      .def_prop_ro("stored_size", [](const Frame& frame) { return frame.stored().size; })
      .def_prop_ro("chunk_size", &Frame::chunk_size)
      .def_prop_ro("array", [](const Frame& frame) { return frame.array(); })
      .def("vouch", vouch_for)
      .def("read",
           [](const Frame& frame, std::uint64_t offset, std::uint64_t size, const Parallel& parallel) {
             vouch_for(frame, offset, size, parallel);
             NewBytes out(size);
             read_into(frame, out.span(), offset, parallel);
             return out.cut(size);
           })
      .def("read_into",
           [](const Frame& frame, nb::handle plain, std::uint64_t offset, const Parallel& parallel) {
             read_into(frame, Exported(plain, true).bytes, offset, parallel);
           })
      .def("check", [](const Frame& frame, const Parallel& parallel) {
        in_slices({0, frame.plain_size()}, slice_size(parallel, frame.chunk_size()),
                  [&](Extent part) { frame.check(part, parallel); });
      });
}

}  // namespace

void bind_codec(nb::module_& module) {
  bind_frame_error(module);
  module.def("encode842", encode_bare);
  module.def("decode842", decode_bare);
  nb::class_<Parallel>(module, "Parallel").def_ro("threads", &Parallel::threads);

  // A dtype and a file's name need not be UTF-8.
  nb::class_<ArrayInfo>(module, "ArrayInfo")
      .def("__init__",
           [](ArrayInfo* self, const nb::bytes& dtype, std::uint64_t item_size,
              std::vector<std::uint64_t> shape, bool fortran_order, std::uint64_t offset) {
             new (self)
                 ArrayInfo{{dtype.c_str(), dtype.size()}, item_size, std::move(shape), fortran_order, offset};
           })
      .def_prop_ro("dtype",
                   [](const ArrayInfo& array) { return nb::bytes(array.dtype.data(), array.dtype.size()); })
      .def_ro("item_size", &ArrayInfo::item_size)
      .def_ro("shape", &ArrayInfo::shape)
      .def_ro("fortran_order", &ArrayInfo::fortran_order)
      .def_ro("offset", &ArrayInfo::offset);

  bind_frame(module);

  nb::class_<SlicedWriter>(module, "FrameWriter")
      .def(nb::init<std::string_view, unsigned, std::uint32_t, const Parallel&>())
      .def("write", [](SlicedWriter& writer, nb::handle plain) { return writer.write(plain, false, {}); })
      .def(
          "finish",
          [](SlicedWriter& writer, nb::handle plain, const std::optional<ArrayInfo>& array) {
            return writer.write(plain, true, array);
          },
          "plain"_a, "array"_a.none());

  nb::class_<FrameReader>(module, "FrameReader")
      .def("__init__", [](FrameReader* self, const Parallel& parallel,
                          const nb::bytes& name) { new (self) FrameReader(parallel, name.c_str()); })
      .def("feed", [](FrameReader& reader, nb::handle stored) { reader.feed(Exported(stored).bytes); })
      .def("read",
           [](FrameReader& reader, nb::handle buffer) {
             const Exported plain(buffer, true);
             const WithoutGil unlocked;
             return reader.read(plain.bytes.first(std::min(plain.bytes.size(), 64 * MiB)));
           })
      .def("finish", &FrameReader::finish);
}

}  // namespace memferry::bindings
