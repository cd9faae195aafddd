// A vector of words, seen as bytes, pairs, halves or words. tuned.cpp includes it for each instruction set.
namespace memferry::x842::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using std::uint16_t, std::uint32_t, std::uint64_t, std::uint8_t;

constexpr hn::CappedTag<uint64_t, 4> kWords;
constexpr hn::Repartition<uint32_t, decltype(kWords)> kHalves;
constexpr hn::Repartition<uint16_t, decltype(kWords)> kPairs;
constexpr hn::Repartition<std::int16_t, decltype(kWords)> kSignedPairs;
constexpr hn::Repartition<uint8_t, decltype(kWords)> kBytes;
constexpr std::size_t kStride = hn::MaxLanes(kWords);

using Words = hn::Vec<decltype(kWords)>;
using Halves = hn::Vec<decltype(kHalves)>;
using Pairs = hn::Vec<decltype(kPairs)>;
using Bytes = hn::Vec<decltype(kBytes)>;

struct alignas(16) Table : std::array<uint8_t, 16> {};

template <class V>
HWY_INLINE Words words(V vector) {
  return hn::BitCast(kWords, vector);
}

template <class V>
HWY_INLINE Halves halves(V vector) {
  return hn::BitCast(kHalves, vector);
}

template <class V>
HWY_INLINE Pairs pairs(V vector) {
  return hn::BitCast(kPairs, vector);
}

template <class V>
HWY_INLINE Bytes bytes(V vector) {
  return hn::BitCast(kBytes, vector);
}

HWY_INLINE Words each_word(uint64_t value) { return hn::Set(kWords, value); }

HWY_INLINE Words load_words(const void* from) {
  return words(hn::LoadU(kBytes, static_cast<const uint8_t*>(from)));
}

template <class V>
HWY_INLINE void store_words(void* to, V vector) {
  hn::StoreU(bytes(vector), kBytes, static_cast<uint8_t*>(to));
}

/// `table` in each 16 bytes.
HWY_INLINE Bytes spread(const Table& table) { return hn::LoadDup128(kBytes, table.data()); }

HWY_INLINE Bytes look_up(const Table& table, Bytes indexes) {
  return hn::TableLookupBytes(spread(table), indexes);
}

/// In each 16 bytes, byte i becomes what was byte `order[i]`.
template <class V>
HWY_INLINE Bytes reorder(V vector, const Table& order) {
  return hn::TableLookupBytes(bytes(vector), spread(order));
}

template <class V>
HWY_INLINE Pairs swap_pairs(V vector) {
  static constexpr Table kSwapped{{1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14}};
  return pairs(reorder(vector, kSwapped));
}

}  // namespace memferry::x842::HWY_NAMESPACE
