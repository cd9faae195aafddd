// The "card" kind of place. Each is also a store of named buffers, which its driver keeps.
#include "move/card/places.hpp"

#include <cerrno>

#include "memferry/move/card.hpp"
#include "memory/pmem/directory.hpp"
#include "memory/pmem/store.hpp"
#include "move/card/session.hpp"
#include "topology/text.hpp"

namespace memferry {
namespace card {
namespace {

static_assert(MFCARD_LONGEST_NAME == pmem::kLongestName && MFCARD_LONGEST_NOTE == pmem::kLongestNote);

constexpr std::string_view kDevicePrefix = "mfcard", kSimulator = "card:sim";

std::atomic<bool> simulator_named{false};

class Card final : public pmem::Store {
 public:
  // `source` is its device or its simulator's file.
  Card(const std::string& name, const std::string& source) : Store(source) {
    place = {.name = name, .kind = "card"};
    try {
      place.capacity = session().info().capacity;
    } catch (...) {
      opened_.abandon();
      throw;
    }
    granularity = Granularity::byte;
  }

  [[nodiscard]] static const Card& at(const Place& place) {
    const Store* store = is_card(place) ? pmem::known_store(place.name) : nullptr;
    if (store == nullptr) throw Error::invalid(place.name + " is not a card; name one such as card:0");
    return static_cast<const Card&>(*store);
  }

  [[nodiscard]] Session& session() const {
    Opened& opened = opened_.get();
    const std::lock_guard lock(opened.mutex);
    if (opened.session) return *opened.session;
    const bool simulated = place.name.starts_with(kSimulator);
    opened.session.emplace(place, simulated ? open_simulator(path) : open_driver(path));
    if (simulated) simulator_named = true;
    return *opened.session;
  }

  void check() const override { (void)session(); }

  [[nodiscard]] Buffer allocate(std::uint64_t size) const override { return session().allocate(size); }

  [[nodiscard]] Buffer create(const std::string& name, std::uint64_t size,
                              const CreateOptions& options) const override {
    // A scrub and an init may take long, so a name that is taken is refused first.
    if (list().contains(name)) throw taken(name);
    Buffer buffer = session().allocate_pages(size, MFCARD_ZEROED);
    if (options.init) options.init(buffer);
    mfcard_name request = about(name);
    request.memory = {.address = buffer.region().offset, .size = size};
    request.note_size = options.note.copy(request.note, sizeof request.note);
    ask(MFCARD_PUBLISH, request, "create");
    return buffer;
  }

  [[nodiscard]] NamedBuffer open(const std::string& name) const override {
    mfcard_name request = about(name);
    request.memory.flags = MFCARD_WRITABLE;
    if (session().port().request(MFCARD_OPEN, &request) != 0) {
      request.memory.flags = 0;
      ask(MFCARD_OPEN, request, "open");
    }
    return {session().adopt(request.memory), {request.note, request.note_size}};
  }

  [[nodiscard]] std::map<std::string, std::uint64_t> list() const override {
    std::map<std::string, std::uint64_t> sizes;
    for (mfcard_name request{};; sizes[request.name] = request.memory.size) {
      const int code = session().port().request(MFCARD_NEXT_NAME, &request);
      if (code == ENOENT) return sizes;
      if (code != 0) throw Error::system(code, "cannot list " + place.name);
    }
  }

  void remove(const std::string& name) const override {
    mfcard_name request = about(name);
    ask(MFCARD_REMOVE, request, "remove");
  }

  void share(const std::string& name, unsigned mode) const {
    if ((mode & ~0666U) != 0) throw Error::invalid("a mode has only read and write bits, as in 0640");
    mfcard_name request = about(name);
    request.mode = mode;
    ask(MFCARD_SET_MODE, request, "share");
  }

 private:
  struct Opened {
    std::mutex mutex;
    std::optional<Session> session;
  };

  [[nodiscard]] static mfcard_name about(const std::string& name) {
    mfcard_name request{};
    name.copy(request.name, MFCARD_LONGEST_NAME);
    return request;
  }

  void ask(unsigned long what, mfcard_name& request, const std::string& verb) const {
    const int code = session().port().request(what, &request);
    if (code == 0) return;
    const std::string name = request.name, action = "cannot " + verb + " '" + name + "' at " + place.name;
    if (code == ENOENT) throw missing(name);
    if (code == EEXIST) throw taken(name);
    if (code != ENOSPC) throw Error::system(code, action);
    throw Error(ErrorKind::out_of_memory, action + ", whose directory is full; remove a buffer", code);
  }

  mutable PerProcess<Opened> opened_;
};

class CardKind final : public PlaceKind {
 public:
  const Place& find(std::string_view argument) override {
    std::string name = "card:" + std::string(argument.empty() ? "0" : argument), source;
    if (argument.find('\0') != argument.npos) throw Error::invalid("a place's name cannot hold a zero byte");
    if (const auto number = topology::to_number(argument.empty() ? "0" : argument)) {
      name = "card:" + std::to_string(*number);
      source = "/dev/" + std::string(kDevicePrefix) + std::to_string(*number);
    } else if (argument.starts_with("sim:") && argument.size() > 4) {
      std::error_code ignored;
      source = weakly_canonical(std::filesystem::absolute(argument.substr(4), ignored), ignored);
      if (source.empty()) source = argument.substr(4);
      name = std::string(kSimulator) + ":" + source;
    } else if (name != kSimulator) {
      throw Error(ErrorKind::unavailable, "no place " + name + "; write card:N, card:sim or card:sim:FILE");
    }
    try {
      // A second thread would find the simulator's file in use.
      const std::lock_guard lock(finding_.get());
      return pmem::store_named(name, [&] { return std::make_unique<Card>(name, source); }).place;
    } catch (const Error& error) {
      throw Error(ErrorKind::unavailable, "no place " + name + ": " + error.what(), error.system_code());
    }
  }

  Buffer allocate(const Place& place, std::uint64_t size, BufferOptions /*options*/) override {
    return Card::at(place).allocate(size);
  }

 private:
  PerProcess<std::mutex> finding_;
};

[[maybe_unused]] const bool card_kind_registered =
    (register_place_kind("card", std::make_unique<CardKind>()), true);

}  // namespace

Session& Session::at(const Place& place) { return Card::at(place).session(); }

std::optional<std::string> why_no_card() {
  static std::atomic<bool> found{false};
  if (found || simulator_named) return std::nullopt;
  std::vector<std::string> names = card_places();
  if (names.empty()) names = {"card:0"};
  std::string why;
  for (const std::string& name : names) {
    try {
      (void)find_place(name);
      found = true;
      return std::nullopt;
    } catch (const Error& error) {
      why = error.what();
    }
  }
  return why;
}

std::string describe_cards() {
  std::string text = simulator_named ? "; card:sim is the card's RTL, simulated in this process" : "";
  for (const std::string& name : card_places()) {
    try {
      const mfcard_info info = Session::at(find_place(name)).info();
      text += "; " + name + " has pages of " + format_size(info.page_size) + " and " +
              std::to_string(info.free_rings) + " free rings, " +
              ((info.flags & MFCARD_HAS_SRIOV) != 0 ? "by SR-IOV" : "in one BAR for lack of SR-IOV") +
              ((info.flags & MFCARD_POLLED) != 0 ? ", and is polled since no interrupt comes" : "");
    } catch (const Error& error) {
      text += std::string("; ") + error.what();
    }
  }
  return "DMA to and from an offload card" + text;
}

}  // namespace card

std::vector<std::string> card_places() {
  std::vector<std::string> names;
  std::error_code failure;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/misc", failure)) {
    const std::string name = device.path().filename();
    if (name.starts_with(card::kDevicePrefix))
      names.push_back("card:" + name.substr(card::kDevicePrefix.size()));
  }
  std::ranges::sort(names);
  return names;
}

void share_on_card(const Place& card, std::string_view name, unsigned mode) {
  card::Card::at(card).share(pmem::checked_name(name), mode);
}

}  // namespace memferry
