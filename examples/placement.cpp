// Three programs that put data on the nodes and run the work next to it. `memferry bench placement` times
// the same code.
//
//     placement words FILE...       prints how often each word occurs in all the files
//     placement compress FILE       writes a zlib stream for each MiB of the file, one after another
//     placement lookups COUNT       indexes COUNT keys on every node, looks each up, and adds their rows
#include <cstdio>
#include <fstream>
#include <memferry/tasks/hash_table.hpp>
#include <memferry/tasks/replicated.hpp>
#include <sstream>

#include "placement/compression.hpp"
#include "placement/spread.hpp"
#include "placement/tree_lookups.hpp"
#include "placement/word_histogram.hpp"

namespace mf = memferry;

namespace {

std::string read_text(const char* path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(std::string("cannot read ") + path);
  std::ostringstream text;
  text << file.rdbuf();
  return std::move(text).str();
}

void words(std::span<char* const> paths) {
  example::Spread books;
  for (const char* path : paths) books.add(read_text(path));
  mf::HashTable<std::pmr::string, std::uint64_t> totals;
  (void)books.map([&](std::string_view book, const auto& allocator) {
    const auto counts = example::count_words(book, allocator);
    for (const auto& entry : counts) {
      totals.insert_or_update(entry.first, [&](std::uint64_t& total) { total += entry.second; });
    }
    return counts.size();
  });
  totals.for_each([](const std::pmr::string& word, std::uint64_t total) {
    std::printf("%s %s\n", word.c_str(), std::to_string(total).c_str());
  });
}

void compress_file(const char* path) {
  const std::string text = read_text(path);
  example::Spread pieces;
  for (std::size_t at = 0; at < text.size(); at += mf::MiB)
    pieces.add(std::string_view(text).substr(at, mf::MiB));
  for (const auto& packed : pieces.map(&example::compress_piece<example::Spread::Allocator>)) {
    if (std::fwrite(packed.data(), packed.size(), 1, stdout) != 1) throw std::runtime_error("cannot write");
  }
}

void lookups(std::size_t count) {
  std::vector<std::uint64_t> keys(count);
  for (std::size_t row = 0; row < count; ++row) keys[row] = row * 0x9e3779b97f4a7c15;
  const mf::Replicated<example::BPlusTree> index{example::BPlusTree(keys)};
  std::puts(std::to_string(example::sum_rows_in_parallel([&] { return index.read(); }, keys)).c_str());
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view program = argc > 2 ? argv[1] : "";
  if (program == "words") {
    words(std::span(argv, argc).subspan(2));
  } else if (program == "compress" && argc == 3) {
    compress_file(argv[2]);
  } else if (program == "lookups" && argc == 3) {
    lookups(mf::parse_size(argv[2]));
  } else {
    std::fputs("usage: placement words FILE... | compress FILE | lookups COUNT\n", stderr);
    return 2;
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
