#include <mutex>

#include "memferry/base/size.hpp"
#include "memferry/move/engine.hpp"
#include "move/file/backend.hpp"

namespace memferry {
namespace {

class FileEngine final : public Engine {
 public:
  explicit FileEngine(FileEngineOptions options) : options_(options) {}

  [[nodiscard]] std::string_view name() const noexcept override { return "file"; }

  [[nodiscard]] std::string description() const override {
    const auto reason = why_no_ring();
    return reason ? "threads with pread and pwrite, since " + *reason : "io_uring";
  }

  [[nodiscard]] bool serves(Operation operation, const Place& dst, const Place& src) const noexcept override {
    return operation == Operation::copy &&
           ((dst.addressable && src.kind == "file") || (dst.kind == "file" && src.addressable));
  }

  [[nodiscard]] std::uint64_t piece_size() const noexcept override { return 4 * MiB; }

  void submit(Batch batch, Completion done) override {
    file_engine::Backend& running = backend();
    queue_.push(std::move(batch), std::move(done));
    running.notify();
  }

 private:
  [[nodiscard]] std::optional<std::string> why_no_ring() const {
    return options_.io_uring ? file_engine::why_no_io_uring() : "io_uring is turned off";
  }

  file_engine::Backend& backend() {
    const std::lock_guard lock(mutex_);
    if (backend_) return *backend_;
    try {
      if (!why_no_ring()) backend_ = file_engine::start_ring(queue_);
    } catch (const Error&) {
      // Before Linux 5.12, a ring of full depth can exceed the limit on locked memory.
    }
    if (!backend_) backend_ = file_engine::start_blocking_threads(queue_);
    return *backend_;
  }

  const FileEngineOptions options_;
  file_engine::CallQueue queue_;
  std::mutex mutex_;
  std::unique_ptr<file_engine::Backend> backend_;  // Guarded by mutex_.
};

}  // namespace

std::shared_ptr<Engine> make_file_engine(FileEngineOptions options) {
  return std::make_shared<FileEngine>(options);
}

}  // namespace memferry
