#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cerrno>

#include "bindings.hpp"
#include "memferry/base/error.hpp"
#include "memferry/base/profile.hpp"
#include "memferry/base/size.hpp"
#include "memferry/base/trace.hpp"

namespace memferry::bindings {
namespace {

void raise_in_python(const Error& error) {
  // A message may quote a path that is not UTF-8.
  const nb::object message = nb::steal(PyUnicode_DecodeFSDefault(error.what()));
  if (error.kind() == ErrorKind::io || error.kind() == ErrorKind::cancelled) {
    const int fallback = error.kind() == ErrorKind::io ? EIO : ECANCELED;
    const nb::tuple arguments =
        nb::make_tuple(error.system_code() != 0 ? error.system_code() : fallback, message);
    PyErr_SetObject(PyExc_OSError, arguments.ptr());
  } else {
    PyErr_SetObject(error.kind() == ErrorKind::out_of_memory ? PyExc_MemoryError : PyExc_ValueError,
                    message.ptr());
  }
}

// time.monotonic_ns() reads the same clock.
Deadline at_nanoseconds(std::int64_t count) { return Deadline(std::chrono::nanoseconds(count)); }

}  // namespace

void bind_base(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      raise_in_python(error);
    }
  });

  module.def("parse_size", parse_size, "text"_a);
  module.def("format_size", format_size, "size"_a);

  module.def("trace_start", trace::start);
  module.def("trace_stop", trace::stop, "path"_a);
  module.def("trace_enabled", trace::enabled);
  module.def(
      "trace_record",
      [](std::string_view track, std::string_view name, std::int64_t begin, std::int64_t end) {
        trace::record(track, name, at_nanoseconds(begin), at_nanoseconds(end));
      },
      "track"_a, "name"_a, "begin_ns"_a, "end_ns"_a);

  using Values = decltype(Profile::values);
  module.def("profile_path", Profile::default_path);
  module.def("load_profile", [] { return Profile::load(Profile::default_path()).values; });
  module.def(
      "save_profile", [](Values values) { Profile{std::move(values)}.save(Profile::default_path()); },
      "values"_a);
}

}  // namespace memferry::bindings
