// Lays the numbers from 0 to COUNT - 1 over all places, and sums each place's share on the CPUs next to it.
#include <iostream>
#include <memferry/memferry.hpp>
#include <numeric>

namespace mf = memferry;

int main(int count, char** arguments) {
  if (count != 2) {
    std::cerr << "usage: near_data COUNT\n";
    return 2;
  }
  try {
    const std::uint64_t size = mf::parse_size(arguments[1]);
    const auto places = mf::Machine::current().places();
    std::vector<mf::Buffer> shares;
    std::vector<mf::Future<std::uint64_t>> sums;  // Goes first, and waits for the tasks that use the shares.
    for (std::size_t at = 0; at < places.size(); ++at) {
      const std::uint64_t first = size * at / places.size(), end = size * (at + 1) / places.size();
      const mf::Buffer& share = shares.emplace_back(places[at].name, (end - first) * sizeof first);
      const std::span numbers(reinterpret_cast<std::uint64_t*>(share.data()), end - first);
      const auto fill_and_sum = [=] {
        mf::parallel_for(0, numbers.size(), [&](std::size_t index) { numbers[index] = first + index; },
                         {.place = places[at].name});
        // Now that the pages exist, a loop finds their node by itself.
        std::atomic<std::uint64_t> sum{0};
        mf::parallel_for(
            numbers, [&](std::span<std::uint64_t> piece) { sum += std::reduce(piece.begin(), piece.end()); });
        return sum.load();
      };
      sums.push_back(mf::spawn(fill_and_sum, {.place = places[at].name}));
    }
    std::uint64_t total = 0;
    for (auto& sum : sums) total += sum.get();
    std::cout << total << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
