// Many small tasks that allocate a lot: how often each word occurs in each book.
#pragma once

#include <algorithm>
#include <memory>
#include <string_view>
#include <unordered_map>

namespace example {

/// A word is a run of ASCII letters. The result refers to `book`.
template <class Allocator>
auto count_words(std::string_view book, const Allocator& allocator) {
  using Entry = std::pair<const std::string_view, unsigned>;
  using Entries = typename std::allocator_traits<Allocator>::template rebind_alloc<Entry>;
  std::unordered_map<std::string_view, unsigned, std::hash<std::string_view>, std::equal_to<>, Entries>
      counts(allocator);
  const auto is_letter = [](char one) { return (one | ' ') >= 'a' && (one | ' ') <= 'z'; };
  for (auto start = std::ranges::find_if(book, is_letter); start != book.end();) {
    const auto stop = std::find_if_not(start, book.end(), is_letter);
    ++counts[std::string_view(start, stop)];
    start = std::find_if(stop, book.end(), is_letter);
  }
  return counts;
}

}  // namespace example
