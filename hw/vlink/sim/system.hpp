// What the operating system and the cache controllers add to the routing device: names, page tables, the
// instructions, and the rule by which a cache takes an injection.
#pragma once

#include <map>
#include <unordered_map>

#include "device.hpp"
#include "thread.hpp"

namespace memferry::vlink::sim {

class System {
 public:
  System(Chip& chip, bool ideal);

  /// Opens links ahead of their use, until `count` are spare. Busy links may later leave no entry for that.
  void reserve(std::size_t count);

  /// Without an owner, any process may open it.
  void create(std::string_view name, std::optional<unsigned> owner);
  [[nodiscard]] Endpoint open(unsigned process, std::string_view name, Access access, Sharing sharing);
  void close(unsigned process, Endpoint endpoint);
  void unlink(unsigned process, std::string_view name);

  static bool select(Thread& self, CacheLine& line);
  Status push(Thread& self, Endpoint endpoint);
  Status fetch(Thread& self, Endpoint endpoint);
  Status enrol(Thread& self, Endpoint endpoint, std::span<CacheLine> ring);
  Status withdraw(Thread& self, Endpoint endpoint);

  /// Returns whether the cache took it.
  bool inject(const Injection& injection);

  void add(CacheLine& line) { lines_[line.address_] = &line; }
  void remove(CacheLine& line) noexcept { lines_.erase(line.address_); }

 private:
  struct Link {
    std::optional<unsigned> owner;
    unsigned users = 0;  // Its name and its endpoints.
    std::vector<bool> tags;
  };
  struct Mapping {
    unsigned process;
    Access access;
    std::uint16_t link, tag;
  };

  [[nodiscard]] std::uint16_t link_named(unsigned process, std::string_view name) const;
  [[nodiscard]] Mapping translate(unsigned process, Endpoint endpoint, std::optional<Access> access) const;
  void release(std::uint16_t link);
  Status request(Thread& self, Packet packet, std::span<CacheLine> lines);

  Chip& chip_;
  const std::size_t most_links_;
  std::unique_ptr<Device> device_;
  std::vector<Link> links_;
  std::vector<std::uint16_t> spare_, closed_;
  std::map<std::string, std::uint16_t, std::less<>> names_;
  std::vector<std::optional<Mapping>> pages_;  // Of all processes. No address is used twice.
  std::unordered_map<Address, CacheLine*> lines_;
};

}  // namespace memferry::vlink::sim
