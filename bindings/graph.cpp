// The runtime under mf.Graph. Kernels run on threads, since a Python frame cannot follow a task to another.
#include "memferry/flow/graph.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <deque>

#include "bindings.hpp"

namespace memferry::bindings {
namespace {

// An exiting Python ends other threads by unwinding them as they take the GIL. They stay here instead.
template <class Call>
auto unless_exiting(Call call) noexcept {
  try {
    return call();
  } catch (...) {
    while (true) pause();
  }
}

class WithGil {
 public:
  WithGil() noexcept : state_(unless_exiting(PyGILState_Ensure)) {}
  WithGil(const WithGil&) = delete;
  ~WithGil() {
    unless_exiting([this] { PyGILState_Release(state_); });
  }

 private:
  PyGILState_STATE state_;
};

// A reference that can be moved and dropped without the GIL.
class Object {
 public:
  explicit Object(nb::object object) noexcept : object_(object.release().ptr()) {}
  Object(Object&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  ~Object() {
    if (object_ == nullptr) return;
    const WithGil gil;
    unless_exiting([this] { Py_DECREF(object_); });
  }

  [[nodiscard]] nb::handle get() const noexcept { return object_; }
  [[nodiscard]] nb::object take() noexcept { return nb::steal(std::exchange(object_, nullptr)); }

  static void copy(void* to, const void* from) {
    const WithGil gil;
    ::new (to) Object(nb::borrow(static_cast<const Object*>(from)->get()));
  }

 private:
  PyObject* object_;
};

nb::object call_with(nb::handle function, nb::handle argument) {
  PyObject* result =
      unless_exiting([&] { return PyObject_CallFunctionObjArgs(function.ptr(), argument.ptr(), nullptr); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// `make(send)` gives an object with start, step and end, each of which takes a list of messages.
class PythonBody final : public detail::Body {
 public:
  PythonBody(const detail::Definition& definition, nb::handle make)
      : Body(&step),
        inputs_(definition.inputs.size()),
        outlets_(definition.outputs.size()),
        replica_(call_with(make, nb::cpp_function([this](std::size_t port, nb::object message) {
                             send(port, Object(std::move(message)));
                           }))) {}

  detail::Outlet& outlet(std::size_t port) noexcept override { return outlets_[port]; }
  void at_start() override { call("start", {}); }
  void at_end() override { call("end", {}); }

 private:
  void send(std::size_t port, Object message) {
    try {
      const WithoutGil unlocked;
      outlets_.at(port).push(&message);
    } catch (const nb::python_error&) {
      // It comes from a key, and the run has kept it to raise. One can be raised only once.
      throw Error(ErrorKind::cancelled, "the graph has stopped");
    }
  }

  static void step(detail::Callee& body, void* input) noexcept {
    auto& self = static_cast<PythonBody&>(body);
    try {
      self.call("step", {self.inputs_ == 1 ? &input : static_cast<void**>(input), self.inputs_});
    } catch (...) {
      self.fail();
    }
  }

  void call(const char* method, std::span<void*> messages) {
    const WithGil gil;
    nb::list taken;
    for (void* message : messages) taken.append(static_cast<Object*>(message)->take());
    call_with(nb::getattr(replica_.get(), method), taken);
  }

  std::size_t inputs_;
  std::deque<detail::Outlet> outlets_;
  Object replica_;
};

class PythonKernel final : public detail::Definition {
 public:
  PythonKernel(std::size_t in, std::size_t out, nb::object make)
      : Definition(Types(in, &detail::kMessageType<Object>), Types(out, &detail::kMessageType<Object>)),
        make_(std::move(make)) {
    copyable = true;
  }

  std::unique_ptr<detail::Body> make_body(bool /*last*/) override {
    const WithGil gil;
    return std::make_unique<PythonBody>(*this, make_.get());
  }

 private:
  Object make_;
};

// Keeps Python's state for each thread between its messages.
class PythonThreads final : public ThreadExecutor {
  std::unique_ptr<Worker> start(std::function<void()> work, unsigned core) override {
    const auto with_state = [work = std::move(work)] {
      const WithGil gil;
      const WithoutGil unlocked;
      work();
    };
    return ThreadExecutor::start(with_state, core);
  }
};

struct PythonGraph {
  void add_kernel(std::string name, std::size_t inputs, std::size_t outputs, nb::object make, bool starts,
                  std::int64_t replicas, bool ordered, nb::object hash_key,
                  std::optional<std::int64_t> capacity, std::optional<std::int64_t> grow_to) {
    detail::Definition& it =
        *kernels.emplace_back(std::make_shared<PythonKernel>(inputs, outputs, std::move(make)));
    it.name = std::move(name);
    it.has_start = starts;
    it.replicas = replicas;
    it.ordered = ordered;
    it.capacity = capacity;
    it.grow_to = grow_to;
    if (!hash_key.is_none()) {
      it.hash_key = [hash = std::make_shared<Object>(std::move(hash_key))](const void* message) {
        const WithGil gil;
        return nb::cast<std::int64_t>(call_with(hash->get(), static_cast<const Object*>(message)->get()));
      };
    }
    graph += detail::Wiring(kernels.back(), 0, 0);
  }

  void join(std::size_t from, unsigned output, std::size_t to, unsigned input) {
    detail::Wiring wire(kernels.at(from), 0, output), consumer(kernels.at(to), input, 0);
    consumer.broadcast(&Object::copy);
    wire.then(consumer);
    graph += wire;
  }

  void group(const std::vector<std::size_t>& members) {
    detail::Wiring all;
    for (const std::size_t member : members) all.beside({kernels.at(member), 0, 0});
    all.group();
    graph += all;
  }

  void run(std::size_t schedule) {
    const std::array schedules{&Schedule::polling(), &Schedule::one_shot(), &Schedule::mixed(),
                               &Schedule::adaptive()};
    PythonThreads threads;
    const WithoutGil unlocked;
    graph.run({.executor = &threads, .schedule = schedules.at(schedule)});
  }

  std::vector<std::shared_ptr<detail::Definition>> kernels;
  Graph graph;
};

}  // namespace

void bind_graph(nb::module_& module) {
  nb::class_<PythonGraph>(module, "Graph")
      .def(nb::init<>())
      .def("add_kernel", &PythonGraph::add_kernel, "name"_a, "inputs"_a, "outputs"_a, "make"_a, "starts"_a,
           "replicas"_a, "ordered"_a, "hash_key"_a.none(), "capacity"_a.none(), "grow_to"_a.none())
      .def("join", &PythonGraph::join)
      .def("group", &PythonGraph::group)
      .def("run", &PythonGraph::run)
      .def("has_run",
           [](const PythonGraph& self) {
             return std::ranges::any_of(self.kernels, &detail::Definition::used);
           })
      .def(
          "cancel", [](PythonGraph& self) { self.graph.cancel(); }, nb::call_guard<WithoutGil>())
      .def("dot", [](const PythonGraph& self) { return self.graph.dot(); })
      .def("stats", [](const PythonGraph& self) {
        nb::list edges;
        for (const EdgeStats& edge : self.graph.stats()) {
          edges.append(nb::make_tuple(edge.producer, edge.consumer, edge.messages, edge.queued,
                                      std::chrono::duration<double>(edge.blocked).count()));
        }
        return edges;
      });
}

}  // namespace memferry::bindings
