// The 842 kernels against the CPU's reference codec: as C++, through OpenCL, and through CUDA if there is a
// GPU.
#include "codec/842_support.hpp"
#include "memferry/move/mover.hpp"
#include "move/device/backend.hpp"
#include "move/packed/kernels.hpp"
#include "move/simulated_kernels.hpp"
#include "support/packable.hpp"

namespace memferry::testing {
namespace {

using packed::DecodeTask;
using packed::Encoded;

constexpr std::byte kGuardByte{0xEE};

struct KernelJob {
  Bytes stored;
  DecodeTask task{};  // Its sizes and positions in the buffers are filled in.

  Bytes plain{};
  std::uint32_t verdict = 0;
};

KernelJob job_for(Bytes stream, std::size_t plain_size) {
  const auto size = static_cast<std::uint32_t>(plain_size);
  return {std::move(stream), {.plain_size = size, .take = size}};
}

class Kernels842 : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (simulated()) return;
    if (const DeviceList list = list_devices(GetParam()); list.devices.empty()) GTEST_SKIP() << list.why_none;
    device_ = device::device_at(find_place(GetParam()));
  }

  void decode_all(std::vector<KernelJob>& jobs) {
    // Alone, each has allocations of exactly its size, and AddressSanitizer guards them.
    if (!simulated()) return decode_together(jobs, 64);
    for (KernelJob& job : jobs) decode_together({&job, 1}, 0);
  }

  // Each chunk's stream, or its plain bytes if it did not shrink.
  std::vector<Bytes> encode_all(const Bytes& plain, std::uint32_t chunk_size) {
    const std::size_t count = (plain.size() + chunk_size - 1) / chunk_size, room = count * chunk_size;
    const std::size_t guard = simulated() ? 0 : 64;
    Bytes scratch(room + guard, kGuardByte), output(room + guard, kGuardByte),
        table((1 + count) * sizeof(Encoded));
    if (simulated()) {
      simulate_encode842(plain, chunk_size, scratch.data(), output.data(), table.data());
    } else {
      const Region in = there(plain), aside = there(scratch), out = there(output), results = there(table);
      run(packed::encoder_source(), "encode842", count,
          {in, static_cast<std::uint32_t>(plain.size()), chunk_size, aside, out, results});
      back(scratch, aside), back(output, out), back(table, results);
    }
    const auto* encoded = reinterpret_cast<const Encoded*>(table.data());
    EXPECT_TRUE(untouched(std::span(scratch).subspan(room)));
    EXPECT_TRUE(untouched(std::span(output).subspan(encoded[0].size)));
    std::vector<Bytes> chunks;
    for (const Encoded& chunk : std::span(encoded + 1, count)) {
      chunks.emplace_back(&output.at(chunk.at), &output.at(chunk.at + chunk.size - 1) + 1);
    }
    return chunks;
  }

 private:
  static bool simulated() { return GetParam() == "simulated"; }

  static bool untouched(std::span<const std::byte> bytes) { return all_are(bytes, kGuardByte); }

  void decode_together(std::span<KernelJob> jobs, std::uint32_t guard) {
    Bytes input;
    std::vector<DecodeTask> tasks;
    std::uint32_t output_size = guard, scratch_size = guard;
    for (KernelJob& job : jobs) {
      input.resize(input.size() + job.stored.size() % 7, kGuardByte);
      job.task.from = static_cast<std::uint32_t>(input.size());
      job.task.stored_size = static_cast<std::uint32_t>(job.stored.size());
      job.task.to = std::exchange(output_size, output_size + job.task.take + guard);
      job.task.scratch = scratch_size;
      if (job.task.item_size > 1) scratch_size += job.task.plain_size + guard;
      input.insert(input.end(), job.stored.begin(), job.stored.end());
      tasks.push_back(job.task);
    }
    input.resize(round_up(input.size(), 4));
    input.shrink_to_fit();
    Bytes output(output_size, kGuardByte), scratch(scratch_size, kGuardByte),
        verdicts(4 * jobs.size(), kGuardByte);
    const auto table = std::as_bytes(std::span(tasks));
    if (simulated()) {
      simulate_decode842(jobs.size(), input, table, output.data(), scratch.data(), verdicts.data());
    } else {
      const Region in = there(input), todo = there(table), out = there(output), aside = there(scratch),
                   results = there(verdicts);
      run(packed::decoder_source(), "decode842", jobs.size(), {in, todo, out, aside, results});
      back(output, out), back(scratch, aside), back(verdicts, results);
    }
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      const DecodeTask& task = tasks[i];
      jobs[i].plain.assign(output.data() + task.to, output.data() + task.to + task.take);
      std::memcpy(&jobs[i].verdict, &verdicts[4 * i], 4);
      std::fill_n(output.data() + task.to, task.take, kGuardByte);
      if (task.item_size > 1) std::fill_n(scratch.data() + task.scratch, task.plain_size, kGuardByte);
    }
    EXPECT_TRUE(untouched(output) && untouched(scratch));
  }

  // At an offset, which the kernels must add.
  [[nodiscard]] Region there(std::span<const std::byte> bytes) const {
    Region region = device_->allocate(bytes.size() + 8).region().slice(8, bytes.size());
    copy(region, Region::of(bytes)).wait();
    return region;
  }

  static void back(Bytes& bytes, const Region& region) { copy(Region::of(std::span(bytes)), region).wait(); }

  void run(const std::string& source, const char* name, std::uint64_t groups,
           std::initializer_list<device::Argument> arguments) const {
    device::Queue& queue = device_->queue(device::Lane::compute);
    queue.launch(*device_->kernel(source, name), {groups, packed::kLanes}, arguments);
    const auto error = queue.mark()->wait();
    EXPECT_FALSE(error) << error->what();
  }

  std::shared_ptr<device::Device> device_;
};

TEST_P(Kernels842, DecodesTheStreamsOfLinuxAndOfTheCpu) {
  std::vector<Bytes> plains;
  std::vector<KernelJob> jobs;
  for (const auto& entry : std::filesystem::directory_iterator(TESTS_DIR "/codec/842")) {
    if (entry.path().extension() != ".842") continue;
    plains.push_back(read_file(std::filesystem::path(entry.path()).replace_extension(".raw")));
    jobs.push_back(job_for(read_file(entry.path()), plains.back().size()));
  }
  ASSERT_GT(jobs.size(), 10);
  for (const std::size_t size : {1, 8, 255, 256, 257, 2047, 4096, 4103, 65536}) {
    for (const Bytes& plain :
         {matchable_bytes(size, size), packable_bytes(size, 1), random_bytes(size, 1), Bytes(size)}) {
      plains.push_back(plain);
      jobs.push_back(job_for(packed_842(plain), size));
    }
  }
  decode_all(jobs);
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    EXPECT_EQ(jobs[i].verdict, packed::DECODED) << i;
    EXPECT_TRUE(same_bytes(jobs[i].plain, plains[i])) << i;
  }
}

TEST_P(Kernels842, UndoesAShuffleAndGivesAnyPartOfAnEncodedOrRawChunk) {
  std::mt19937_64 random(2);
  std::vector<Bytes> wanted;
  std::vector<KernelJob> jobs;
  for (const std::uint32_t width : {0, 1, 2, 3, 8, 255}) {
    for (std::uint32_t kind = 0; kind < 6; ++kind) {
      const Bytes plain = matchable_bytes(1 + random() % 3000, random());
      Bytes planes = plain;
      const std::size_t items = width > 1 ? plain.size() / width : 0;
      for (std::size_t at = 0; at < items * width; ++at) planes[at % width * items + at / width] = plain[at];
      DecodeTask& task =
          jobs.emplace_back(job_for(kind % 2 == 0 ? packed_842(planes) : planes, plain.size())).task;
      task.item_size = width;
      task.raw = kind % 2;
      if (kind >= 2) {
        task.skip = random() % plain.size();
        task.take = 1 + random() % (plain.size() - task.skip);
      }
      wanted.emplace_back(&plain[task.skip], &plain[task.skip] + task.take);
    }
  }
  decode_all(jobs);
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    EXPECT_EQ(jobs[i].verdict, packed::DECODED) << i;
    EXPECT_TRUE(same_bytes(jobs[i].plain, wanted[i])) << i;
  }
}

TEST_P(Kernels842, NamesEachFaultOfAStream) {
  const Bytes plain = matchable_bytes(1000, 3), good = packed_842(plain);
  Bytes other_literal = packed_842(random_bytes(1000, 3));
  other_literal[3] ^= std::byte{1};
  const std::pair<std::uint64_t, unsigned> end{30ULL << 32, 37}, zeros{28, 5};
  std::vector<KernelJob> jobs{job_for(stream_of({zeros, {26, 5}, end}), 8),
                              job_for(stream_of({{31, 5}, end}), 0),
                              job_for(stream_of({{29, 5}, {0, 3}, end}), 0),
                              job_for(stream_of({zeros, {25, 5}, {1, 8}, end}), 16),
                              job_for(stream_of({{29, 5}, {7, 3}, {0, 56}, {27, 5}, {0, 6}, end}), 15),
                              job_for(Bytes(good.begin(), good.end() - 12), 1000),
                              job_for({}, 0),
                              job_for(good, 999),
                              job_for(good, 1001),
                              job_for(other_literal, 1000),
                              job_for(plain, 1001)};
  jobs.back().task.raw = 1;
  decode_all(jobs);
  std::vector<std::uint32_t> verdicts;
  for (const KernelJob& job : jobs) verdicts.push_back(job.verdict);
  using namespace packed;
  EXPECT_EQ(verdicts,
            (std::vector<std::uint32_t>{BAD_TEMPLATE, BAD_TEMPLATE, BAD_TEMPLATE, BAD_INDEX, BAD_INDEX,
                                        NO_END, NO_END, TOO_LONG, TOO_SHORT, BAD_CRC, TOO_SHORT}));
}

// Operations that no encoder would choose, with short data in mid-stream. Its CRC is 0.
std::vector<std::pair<std::uint64_t, unsigned>> made_up_operations(std::mt19937_64& random) {
  constexpr std::array kFormBits{32U, 24U, 24U, 16U, 9U};
  // Enough bytes that most indexes are good.
  std::vector<std::pair<std::uint64_t, unsigned>> fields;
  for (std::size_t words = 245 + random() % 40; words != 0; --words)
    fields.insert(fields.end(), {{0, 5}, {random(), 64}});
  for (std::size_t count = random() % 300; count != 0; --count) {
    const std::uint64_t dice = random() % 1000, code = dice < 10 ? 29 : dice < 50 ? 27 + dice % 2 : dice % 26;
    fields.emplace_back(code, 5);
    if (code < 25) fields.emplace_back(random(), kFormBits[code / 5] + kFormBits[code % 5]);
    if (code == 25 || code == 27) fields.emplace_back(random(), code == 25 ? 8 : 6);
    if (const unsigned size = 1 + random() % 7; code == 29)
      fields.insert(fields.end(), {{size, 3}, {random(), 8 * size}});
  }
  fields.insert(fields.end(), {{30, 5}, {0, 32}});
  return fields;
}

TEST_P(Kernels842, JudgesMadeUpAndDamagedStreamsAsTheReferenceDoes) {
  std::mt19937_64 random(4);
  std::vector<KernelJob> jobs;
  for (int i = 0; i < 60; ++i) {
    auto fields = made_up_operations(random);
    // What the reference writes before it finds the CRC wrong is what two backgrounds have in common.
    Owned842 over_zeros(stream_of(fields), 32 * KiB), over_ones(over_zeros.in, 32 * KiB, std::byte{0xFF});
    for (Chunk842 chunk : {over_zeros.chunk(), over_ones.chunk()}) x842::reference::decode(chunk);
    const std::span written(over_zeros.out.begin(), std::ranges::mismatch(over_zeros.out, over_ones.out).in1);
    fields.back().first = x842::reference::crc(written);
    jobs.push_back(job_for(stream_of(fields), written.size()));
  }
  for (int i = 0; i < 300; ++i) {
    const std::size_t size = 1 + random() % 3000;
    KernelJob& job = jobs.emplace_back(job_for(packed_842(matchable_bytes(size, i)), size));
    if (i % 4 == 0) job.stored.resize(random() % job.stored.size());
    if (i % 4 == 1) job.stored = random_bytes(job.stored.size(), i);
    if (i % 4 >= 2) job.stored[random() % job.stored.size()] ^= static_cast<std::byte>(1 << random() % 8);
    job.task.item_size = i % 3 == 0 && i % 4 == 1 ? 4 : 0;
  }
  decode_all(jobs);
  int sound = 0;
  for (const KernelJob& job : jobs) {
    Owned842 owned(job.stored, job.task.plain_size);
    Chunk842 chunk = owned.chunk();
    x842::reference::decode(chunk);
    const bool good = chunk.fault == Fault842::none && chunk.size == job.task.plain_size;
    ASSERT_EQ(job.verdict == packed::DECODED, good) << &job - jobs.data() << ": " << job.verdict;
    ASSERT_LE(job.verdict, packed::BAD_CRC);
    ASSERT_TRUE(!good || job.plain == owned.out);
    sound += good ? 1 : 0;
  }
  EXPECT_GT(sound, 20);
  EXPECT_LT(sound, 120);
}

TEST_P(Kernels842, EncodesForTheCpuAboutAsWellAsLinux) {
  Bytes periodic(32 * KiB);
  for (std::size_t i = 0; i < periodic.size(); ++i) periodic[i] = static_cast<std::byte>(i);
  for (const Bytes& plain :
       {matchable_bytes(70'003, 5), packable_bytes(40'000, 5), random_bytes(5001, 5), periodic, Bytes(66'000),
        read_file(TESTS_DIR "/codec/842/columns.raw"), Bytes(3)}) {
    for (const std::uint32_t chunk_size : {1032, 65536}) {
      std::size_t at = 0, stored = 0, by_linux = 0;
      for (const Bytes& chunk : encode_all(plain, chunk_size)) {
        const auto part = std::span(plain).subspan(at, std::min<std::size_t>(chunk_size, plain.size() - at));
        const bool raw = chunk.size() == part.size();
        ASSERT_TRUE(same_bytes(raw ? chunk : unpacked_by_reference(chunk, part.size()), part)) << at;
        EXPECT_TRUE(raw || chunk.size() % 8 == 0);
        Owned842 owned(part, bound842(part.size()));
        Chunk842 best = owned.chunk();
        x842::reference::encode(best);
        by_linux += std::min(best.size, part.size());
        stored += chunk.size();
        at += part.size();
      }
      EXPECT_EQ(at, plain.size());
      // A run that is cut in two can cost a chunk one more word of padding.
      EXPECT_LE(stored, by_linux + by_linux / 40 + plain.size() / chunk_size * 8)
          << plain.size() << " bytes in chunks of " << chunk_size;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, Kernels842, ::testing::Values("simulated", "cl", "gpu"),
                         [](const auto& place) { return place.param; });

}  // namespace
}  // namespace memferry::testing
