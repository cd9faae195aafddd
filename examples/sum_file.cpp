// Sums a file of 64-bit integers in 64 MiB of memory, however large it is.
#include <iostream>
#include <memferry/memferry.hpp>
#include <numeric>

namespace mf = memferry;

int main(int count, char** arguments) {
  if (count != 2) {
    std::cerr << "usage: sum_file FILE\n";
    return 2;
  }
  try {
    const auto file = mf::File::open(arguments[1]);
    const std::span column(reinterpret_cast<const std::uint64_t*>(file->mapped().data()),
                           file->mapped().size() / 8);
    std::uint64_t sum = 0;
    for (const auto& tile : mf::Stream(column, {.budget = 64 << 20}))
      sum = std::reduce(tile.begin(), tile.end(), sum);
    std::cout << sum << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
