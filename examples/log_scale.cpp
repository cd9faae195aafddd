// Writes the logarithms of a file of doubles to another, on all cores, and prints the graph that did it.
#include <cmath>
#include <fstream>
#include <iostream>
#include <memferry/memferry.hpp>

namespace mf = memferry;

int main(int count, char** arguments) {
  if (count != 3) {
    std::cerr << "usage: log_scale IN OUT\n";
    return 2;
  }
  try {
    const auto in = mf::File::open(arguments[1]);
    const std::span numbers(reinterpret_cast<const double*>(in->mapped().data()), in->mapped().size() / 8);
    std::ofstream out;
    out.exceptions(std::ios::failbit | std::ios::badbit);
    out.open(arguments[2], std::ios::binary);

    auto logarithms = [](const mf::Tile<double>& tile) {
      std::vector<double> part(tile.begin(), tile.end());
      for (double& number : part) number = std::log(number);
      return part;
    };
    auto write = [&](const std::vector<double>& part) {
      out.write(reinterpret_cast<const char*>(part.data()), std::ssize(part) * 8);
    };
    mf::Graph g;
    g += mf::Stream(numbers) >> (logarithms * mf::Machine::current().threads()).ordered() >> write;
    g.run();
    out.close();
    std::cout << g.dot();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
