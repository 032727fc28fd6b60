// Memory that remembers who touched each byte, and so finds races whichever thread happens to run first.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/support/source.hpp"
#include "base/types/array_view.hpp"

namespace bitlathe::sim {

inline constexpr int poison = 0xFF;  // NaN as any float

// A vector clock: for each warp of the cluster, the time before which its accesses are known to be over. A warp's own
// time moves on whenever its lanes synchronize.
using Times = std::vector<std::uint32_t>;

struct Clock : Times {
  using Times::Times;

  std::map<std::int32_t, Times> earlier;  // the same for the clusters whose releases it has acquired
};

void merge(Times& into, const Times& other);
void merge(Clock& into, const Clock& other);

struct Access {
  static constexpr std::int16_t several_lanes = -1;

  const Location* where = nullptr;  // null if there was no access
  std::int32_t cluster = 0;
  std::uint32_t time = 0;
  std::int16_t warp = 0;  // within the cluster; numbers past the last warp stand for the barriers' bulk copies
  std::int16_t lane = 0;
  bool atomic = false;

  [[nodiscard]] bool precedes(const Access& later, const Clock& known) const {
    if (cluster == later.cluster) return (warp == later.warp && lane == later.lane) || is_before(known);
    const auto acquired = known.earlier.find(cluster);
    return acquired != known.earlier.end() && is_before(acquired->second);
  }

  [[nodiscard]] bool is_before(const Times& times) const { return warp < std::ssize(times) && time < times[warp]; }
};

// What the simulator throws inside itself. The cluster adds the thread and the line.
struct Fault {
  std::string message;
  Access other = {};
};

class Memory {
 public:
  enum class Use : std::uint8_t { read, write, start_copy };

  // Only `watched` memory is checked for races.
  Memory(std::string name, std::byte* origin, Extent extent, bool watched);

  // The address of `size` bytes at `offset`, once the access has been checked and noted.
  std::byte* use(Use use, std::int64_t offset, int size, const Access& access, const Clock& known);
  void finish_copy(std::int64_t offset, int size, const Access& landing);

  // The last write to one of the bytes by one of the first `warps` that is not before those times, if any.
  const Access* write_since(const Times& times, int warps, std::int64_t offset, int size);

  bool keeps_all_reads = false;  // without fences, one read by an earlier cluster is as good as all

  // Poisons the bytes and forgets their history.
  void reset();

 private:
  static constexpr std::int64_t page_size = 256;

  struct History {
    Access write;
    bool in_flight = false;
    bool has_atomics = false;
    std::vector<Access> reads;  // since that write; atomic operations too, as they also need no order among themselves
  };

  // Accesses are aligned, so up to 16 bytes of one lie in a single page.
  std::span<History> histories(std::int64_t offset, int size);
  void note(History& history, Use use, const Access& access, const Clock& known) const;

  std::string name_;
  std::byte* origin_;
  Extent extent_;
  bool watched_;
  std::unordered_map<std::uintptr_t, std::array<History, page_size>> pages_;
};

// Bytes that an asynchronous operation is still using.
struct Pending {
  Memory* memory;
  std::int64_t offset;
  int size;
  std::int64_t group = 0;
};

}  // namespace bitlathe::sim
