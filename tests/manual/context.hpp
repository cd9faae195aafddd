// What the manual's fragments of C++ take as given. test_manual.py makes a function of each.
#pragma once

#include <cstring>
#include <fstream>
#include <iostream>
#include <map>
#include <memferry/memferry.hpp>
#include <memferry/vlink/channel.hpp>
#include <memferry/vlink/model.hpp>
#include <numeric>
#include <set>
#include <thread>

namespace mf = memferry;

struct Index {
  std::set<int> keys;
  void add(int key) { keys.insert(key); }
};

using Job = int;
using Word = std::string;
using Counts = std::map<Word, int>;

inline constexpr std::size_t size = 1 << 20, offset = 8;
inline constexpr int key = 7;

inline std::vector<int> column(size / sizeof(int), 1);
inline std::vector<float> prices(1000, 1);
inline std::vector<std::byte> source(size), plain(1000), part(100), record(64), room(1000);
inline mf::Buffer hot, cold;
inline Index tree;
inline const std::vector<Job> all(10);
inline long sum = 0;
inline void *stream = nullptr, *pointer = nullptr;
inline std::shared_ptr<mf::File> file;
inline const std::vector<Word> words = {"to", "be", "or", "not", "to", "be"};

inline Index build_index() { return {{1, 2, 3}}; }
inline bool is_prime(int number) { return number == 2 || number == 3; }
inline long add(const auto& numbers) { return std::accumulate(numbers.begin(), numbers.end(), 0L); }
inline void use(long) {}
inline void work_on(Job) {}
inline void scale(std::span<float>) {}
inline void launch_scale(float*, std::size_t, void*) {}
inline const auto print = [](const Counts& counts) { std::cout << counts.size() << '\n'; };

inline void save(const char* path, std::span<const std::byte> bytes) {
  std::ofstream(path).write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
}

/// Returns 77 if the block asks for hardware that is absent.
inline int run(const std::string& name, const std::map<std::string, void (*)()>& blocks) try {
  hot = mf::Buffer("fast", size);
  cold = mf::Buffer("big", size);
  save("column.bin", source);
  save("column.mfz", mf::compress(source));
  file = mf::File::open("column.bin");
  blocks.at(name)();
  return 0;
} catch (const mf::Error& error) {
  std::cerr << error.what();
  return error.kind() == mf::ErrorKind::unavailable ? 77 : 1;
}
