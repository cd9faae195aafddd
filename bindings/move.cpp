#include <fcntl.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "bindings.hpp"
#include "memferry/move/migrate.hpp"
#include "memferry/move/mover.hpp"
#include "memferry/move/parallel.hpp"

namespace memferry::bindings {
namespace {

bool wait(const Ticket& ticket, std::optional<double> timeout) {
  return wait_interruptibly([&](Deadline deadline) { return ticket.wait(deadline); }, deadline_of(timeout));
}

// It keeps a descriptor of its own, since the awaiting task may be cancelled and close the first.
void signal_when_done(const Ticket& ticket, int event) {
  const int own = fcntl(event, F_DUPFD_CLOEXEC, 0);
  if (own < 0) throw Error::system(errno, "cannot await a copy");
  ticket.on_done([own](const std::optional<Error>&) {
    eventfd_write(own, 1);
    close(own);
  });
}

// A short copy is over sooner than the GIL could be released and taken again.
template <class Start>
Ticket start(std::uint64_t bytes, Start call) {
  std::optional<WithoutGil> unlocked;
  if (bytes > 64 * KiB) unlocked.emplace();
  return call();
}

std::vector<std::string_view> engines_serving(const Place& dst, const Place& src) {
  std::vector<std::string_view> names;
  for (const auto& engine : Mover::shared().engines()) {
    if (engine->serves(Operation::copy, dst, src) && !engine->why_unavailable())
      names.push_back(engine->name());
  }
  return names;
}

void bind_migrate(nb::module_& module) {
  nb::class_<Migration, Ticket>(module, "Migration", "A migration under way. It keeps its arrays alive.")
      .def(
          "report",
          [](const Migration& migration) {
            wait_interruptibly([&](Deadline deadline) {
              try {
                return migration.wait(deadline);
              } catch (const Error&) {
                return true;
              }
            });
            const MigrationReport& report = migration.report();
            std::vector<std::tuple<std::uintptr_t, std::size_t, int>> left;
            left.reserve(report.left.size());
            for (const auto& [bytes, cause] : report.left)
              left.emplace_back(reinterpret_cast<std::uintptr_t>(bytes.data()), bytes.size(),
                                static_cast<int>(cause));
            return nb::module_::import_("memferry.move")
                .attr("_report")(report.moved, report.already_there, report.absent, left);
          },
          "Sleep until the migration ends, well or not, and return its MigrationReport.");
  module.def("why_no_migration", why_no_migration);
  module.def(
      "migrate",
      [](const nb::list& arrays, std::string_view place, bool exclusive, unsigned threads) {
        std::vector<Region> ranges;
        for (const nb::handle array : arrays) ranges.push_back(region_of(array));
        const WithoutGil unlocked;
        return migrate(ranges, place, {exclusive, threads});
      },
      "arrays"_a, "place"_a, "exclusive"_a, "threads"_a);
  module.def(
      "migrate_arena",
      [](nb::handle arena, std::string_view place, unsigned threads) {
        return migrate(nb::cast<Arena&>(arena), place, {.threads = threads}, hold(arena));
      },
      "arena"_a, "place"_a, "threads"_a);
}

}  // namespace

void bind_move(nb::module_& module) {
  module.def("on_threads", on_threads, "threads"_a);
  nb::class_<Ticket>(module, "Ticket", "A copy under way. It keeps both ends alive, and can be awaited.")
      .def("wait", wait, "timeout"_a = nb::none(),
           "Sleep until the copy ends, and raise its error. Return False if `timeout` seconds pass first.")
      .def(
          "done",
          [](const Ticket& ticket) {
            const bool done = ticket.done();
            release_dropped_objects();
            return done;
          },
          "Whether the copy has ended, well or not.")
      .def("cancel", &Ticket::cancel, "Ask the copy to stop. If it stops early, wait() raises OSError.")
      .def("_signal_when_done", signal_when_done)
      .def("__await__", [](nb::handle self) {
        return nb::module_::import_("memferry.move").attr("_finished")(self).attr("__await__")();
      });

  module.def(
      "copy",
      [](nb::handle dst, nb::handle src, std::string_view engine, const Ticket* after) {
        const ArrayView to = view_of(dst), from = view_of(src);
        return start(to.size_bytes(), [&] { return Mover::shared().copy(to, from, {engine, after}); });
      },
      "dst"_a, "src"_a, "engine"_a, "after"_a.none());
  module.def(
      "fill",
      [](nb::handle dst, std::uint8_t value, std::string_view engine, const Ticket* after) {
        const Region region = region_of(dst);
        return start(region.size, [&] { return fill(region, std::byte{value}, {engine, after}); });
      },
      "dst"_a, "value"_a, "engine"_a, "after"_a.none());

  bind_migrate(module);

  module.def("engines", [] {
    std::vector<std::tuple<std::string_view, std::string, std::optional<std::string>>> engines;
    for (const auto& engine : Mover::shared().engines()) {
      engines.emplace_back(engine->name(), engine->description(), engine->why_unavailable());
    }
    return engines;
  });
  module.def(
      "plan",
      [](const Place& dst, const Place& src, std::uint64_t size) {
        const Plan plan = Mover::shared().plan(dst, src, size);
        return std::tuple(plan.engines, plan.hints.threads, static_cast<int>(plan.hints.split), plan.why);
      },
      "dst"_a, "src"_a, "size"_a);
  module.def(
      "advise",
      [](const Place& dst, const Place& src) {
        const Advice advice = Mover::shared().advise(dst, src);
        return std::tuple(advice.prefetch, advice.copy_threads, advice.why);
      },
      "dst"_a, "src"_a);
  module.def("engines_serving", engines_serving, "dst"_a, "src"_a);
}

}  // namespace memferry::bindings
