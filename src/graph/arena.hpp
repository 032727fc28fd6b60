// Places for buffers in one block of memory, such that those which are in use together do not overlap.
#pragma once

#include <cstdint>
#include <span>

namespace bitlathe::graph {

struct LiveRange {
  std::int64_t size;
  int first;  // steps, both of which it is in use during
  int last;
  std::int64_t offset = 0;
};

// Sets the offsets, and returns the size of the block.
std::int64_t place_live_ranges(std::span<LiveRange> live_ranges);

}  // namespace bitlathe::graph
