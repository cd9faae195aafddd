// Texts that are dealt out over the nodes, and worked on where they lie.
#pragma once

#include <memferry/memory/arena.hpp>
#include <memferry/tasks/scheduler.hpp>
#include <string>
#include <vector>

namespace example {

namespace mf = memferry;

class Spread {
 public:
  using Allocator = mf::ArenaAllocator<char>;

  /// Copies `text` to the next node in turn.
  void add(std::string_view text) {
    const auto nodes = mf::Scheduler::shared().nodes();
    const mf::Place& node = *nodes[pieces_.size() % nodes.size()];
    pieces_.push_back({&node, {text.begin(), text.end(), mf::Arena::at(node)}});
  }

  /// Calls `work(text, allocator)` for each text, in a task on its node and with that node's allocator.
  template <class Work>
  [[nodiscard]] auto map(const Work& work) const {
    using Result = std::invoke_result_t<Work, std::string_view, Allocator>;
    std::vector<mf::Future<Result>> futures;
    futures.reserve(pieces_.size());
    for (const Piece& piece : pieces_) {
      const std::string_view text(piece.text.data(), piece.text.size());
      const auto task = [&work, text, allocator = piece.text.get_allocator()] {
        return work(text, allocator);
      };
      futures.push_back(mf::spawn(task, {.place = piece.node->name}));
    }
    std::vector<Result> results;
    results.reserve(futures.size());
    for (mf::Future<Result>& future : futures) results.push_back(future.get());
    return results;
  }

 private:
  struct Piece {
    const mf::Place* node;
    std::vector<char, Allocator> text;
  };

  std::vector<Piece> pieces_;
};

}  // namespace example
