#include "system.hpp"

#include <algorithm>
#include <cerrno>

#include "chip.hpp"
#include "memferry/base/error.hpp"

namespace memferry::vlink::sim {
namespace {

constexpr std::uint64_t kDevicePage = 4096;

// What a Target has room for.
constexpr std::size_t kMostEndpoints = 1 << 12, kMostLinks = 1 << 16;

Status status_of(Thread& self, Answer answer) {
  if (answer == Answer::accepted) return Status::done;
  self.look_again();
  return Status::refused;
}

}  // namespace

System::System(Chip& chip, bool ideal)
    : chip_(chip),
      most_links_(ideal ? kMostLinks
                        : std::min({chip.parameters.router.links, chip.parameters.router.producer_entries,
                                    chip.parameters.router.consumer_entries})),
      device_(ideal ? Device::ideal(chip) : Device::real(chip)) {}

void System::reserve(std::size_t count) {
  const std::size_t needed = links_.size() - closed_.size() - spare_.size() + count;
  if (needed > most_links_) {
    const RouterSettings& router = chip_.parameters.router;
    std::string names;
    for (const auto& [name, value] : {std::pair("router.links", router.links),
                                      std::pair("router.producer_entries", router.producer_entries),
                                      std::pair("router.consumer_entries", router.consumer_entries)}) {
      if (value < needed) names.append(names.empty() ? "" : ", ").append(name);
    }
    throw Error::invalid(std::to_string(needed) +
                         " queues do not fit the routing device, which has room for " +
                         std::to_string(most_links_) + "; raise " + names);
  }
  while (spare_.size() < count) {
    if (closed_.empty()) {
      closed_.push_back(links_.size());
      links_.emplace_back();
    }
    if (device_->command({.op = Op::open, .link = closed_.back()}) != Answer::accepted) {
      throw Error::invalid(
          "other queues hold every entry of the routing device; open all queues first, or raise "
          "router.producer_entries and router.consumer_entries");
    }
    spare_.insert(spare_.begin(), closed_.back());
    closed_.pop_back();
  }
}

void System::create(std::string_view name, std::optional<unsigned> owner) {
  reserve(1);
  links_[spare_.back()] = {.owner = owner, .users = 1};
  names_.emplace(name, spare_.back());
  spare_.pop_back();
}

std::uint16_t System::link_named(unsigned process, std::string_view name) const {
  const auto found = names_.find(name);
  if (found == names_.end()) throw Error::system(ENOENT, "there is no queue " + in_quotes(name));
  if (const unsigned owner = links_[found->second].owner.value_or(process); owner != process) {
    throw Error::system(EACCES, "the queue " + in_quotes(name) + " is process " + std::to_string(owner) +
                                    "'s own, not " + std::to_string(process) + "'s");
  }
  return found->second;
}

Endpoint System::open(unsigned process, std::string_view name, Access access, Sharing sharing) {
  if (!names_.contains(name))
    create(name, sharing == Sharing::any_process ? std::nullopt : std::optional(process));
  const std::uint16_t number = link_named(process, name);
  Link& link = links_[number];
  const auto tag =
      static_cast<std::size_t>(std::find(link.tags.begin(), link.tags.end(), false) - link.tags.begin());
  if (tag == kMostEndpoints) {
    throw Error::invalid("the queue " + in_quotes(name) + " has its " + std::to_string(tag) + " endpoints");
  }
  link.tags.resize(std::max(link.tags.size(), tag + 1));
  link.tags[tag] = true;
  ++link.users;
  pages_.emplace_back(Mapping{process, access, number, static_cast<std::uint16_t>(tag)});
  return Endpoint{pages_.size() * kDevicePage};
}

System::Mapping System::translate(unsigned process, Endpoint endpoint, std::optional<Access> access) const {
  const auto address = static_cast<std::uint64_t>(endpoint);
  const std::uint64_t page = address / kDevicePage - 1;
  if (page < pages_.size() && pages_[page] && pages_[page]->process == process &&
      access.value_or(pages_[page]->access) == pages_[page]->access) {
    return *pages_[page];
  }
  const char* purpose = !access ? "" : access == Access::push ? " to push to" : " to fetch from";
  throw Error::system(EFAULT, "process " + std::to_string(process) + " has opened no queue" + purpose +
                                  " at address " + std::to_string(address));
}

void System::close(unsigned process, Endpoint endpoint) {
  const Mapping mapping = translate(process, endpoint, std::nullopt);
  if (mapping.access == Access::fetch) {
    device_->command({.op = Op::withdraw, .link = mapping.link, .target = {.endpoint = mapping.tag}});
  }
  pages_[static_cast<std::uint64_t>(endpoint) / kDevicePage - 1].reset();
  links_[mapping.link].tags[mapping.tag] = false;
  release(mapping.link);
}

void System::unlink(unsigned process, std::string_view name) {
  const std::uint16_t link = link_named(process, name);
  names_.erase(names_.find(name));
  release(link);
}

void System::release(std::uint16_t link) {
  if (--links_[link].users != 0) return;
  device_->command({.op = Op::close, .link = link});
  closed_.push_back(link);
}

bool System::select(Thread& self, CacheLine& line) {
  if (line.chip_.get() != &self.chip) throw Error::invalid("that line belongs to another model");
  self.own(line.address_);
  self.selected = &line;
  return self.chip.memory.is_pushable(self.core, line.address_ / kLineBytes);
}

Status System::push(Thread& self, Endpoint endpoint) {
  self.sync();
  const Mapping mapping = translate(self.process, endpoint, Access::push);
  CacheLine* line = std::exchange(self.selected, nullptr);
  if (line == nullptr) return self.look_again(), Status::not_selected;
  const Status status = status_of(self, device_->send(self, {.link = mapping.link, .line = line->bytes_}));
  if (status == Status::done) {
    line->bytes_ = {};
    chip_.cores.note_progress();
  } else {
    ++chip_.stats.refused_pushes;
  }
  return status;
}

Status System::fetch(Thread& self, Endpoint endpoint) {
  self.sync();
  const Mapping mapping = translate(self.process, endpoint, Access::fetch);
  CacheLine* line = std::exchange(self.selected, nullptr);
  if (line == nullptr) return self.look_again(), Status::not_selected;
  return request(self, {.op = Op::fetch, .link = mapping.link, .target = {.endpoint = mapping.tag}},
                 {line, 1});
}

Status System::enrol(Thread& self, Endpoint endpoint, std::span<CacheLine> ring) {
  for (std::size_t at = 0; at < ring.size(); ++at) {
    if (ring[at].chip_.get() != &chip_ || ring[at].address_ != ring[0].address_ + at * kLineBytes ||
        at == kMaxRingLines) {
      throw Error::invalid("a ring is at most " + std::to_string(kMaxRingLines) +
                           " lines that were made together");
    }
    self.own(ring[at].address_);
  }
  self.sync();
  const Mapping mapping = translate(self.process, endpoint, Access::fetch);
  const CacheLine* line = std::exchange(self.selected, nullptr);
  const auto first = std::ranges::find(ring, line, [](const CacheLine& each) { return &each; });
  if (first == ring.end()) return self.look_again(), Status::not_selected;
  return request(self,
                 {.op = Op::enrol,
                  .link = mapping.link,
                  .target = {.endpoint = mapping.tag},
                  .ring_lines = static_cast<std::uint8_t>(ring.size()),
                  .ring_first = static_cast<std::uint8_t>(first - ring.begin())},
                 ring);
}

Status System::request(Thread& self, Packet packet, std::span<CacheLine> lines) {
  const auto mark = [&](bool pushable) {
    for (CacheLine& line : lines) {
      chip_.memory.set_pushable(self.core, line.address_ / kLineBytes, pushable);
      line.registered_ = packet.op == Op::enrol;
    }
  };
  packet.target.core = self.core;
  packet.target.address = lines[0].address_;
  mark(true);
  // A line may have been evicted since it was selected.
  if (!chip_.memory.is_pushable(self.core, lines[packet.ring_first].address_ / kLineBytes)) self.look_again();
  const Status status = status_of(self, device_->send(self, packet));
  if (status != Status::done) mark(false);
  return status;
}

Status System::withdraw(Thread& self, Endpoint endpoint) {
  self.sync();
  const Mapping mapping = translate(self.process, endpoint, Access::fetch);
  const Packet packet{.op = Op::withdraw, .link = mapping.link, .target = {.endpoint = mapping.tag}};
  return status_of(self, device_->send(self, packet));
}

bool System::inject(const Injection& injection) {
  const LineNumber number = injection.target.address / kLineBytes;
  const auto found = lines_.find(injection.target.address);
  const bool accepted = found != lines_.end() && chip_.memory.is_pushable(injection.target.core, number) &&
                        found->second->bytes_[kPayloadBytes] == std::byte{0};
  Stats& stats = chip_.stats;
  ++stats.injections;
  stats.rejections += accepted ? 0 : 1;
  stats.speculations += injection.speculative ? 1 : 0;
  stats.failed_speculations += injection.speculative && !accepted ? 1 : 0;
  if (!accepted) return false;
  found->second->bytes_ = injection.line;
  if (!found->second->registered_) chip_.memory.set_pushable(injection.target.core, number, false);
  chip_.cores.line_changed(injection.target.core, number);
  chip_.cores.note_progress();
  return true;
}

}  // namespace memferry::vlink::sim
