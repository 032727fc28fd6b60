#include "graph/result_pool.hpp"

#include <bit>

#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe::graph {

// Sizes go in steps of an eighth, so that a cache which grows finds its blocks again.
Array ResultPool::take(DType dtype, const Shape& shape) {
  constexpr std::int64_t smallest = 16 << 10;
  Device& host = device_named("cpu");
  const std::int64_t bytes = element_count(shape) * size_of(dtype);
  if (bytes < smallest) return new_array(host, dtype, shape);
  const std::int64_t size = round_up(bytes, static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(bytes) / 8));
  auto [block, end] = blocks_.equal_range(size);
  while (block != end && block->second.memory.use_count() > 1) ++block;
  if (block == end) block = blocks_.emplace(size, Block{host.allocate(size), run_});
  block->second.run = run_;
  return {view_on(host, block->second.memory.get(), dtype, shape), block->second.memory};
}

void ResultPool::start_run() {
  constexpr std::int64_t kept_runs = 2;
  ++run_;
  std::erase_if(blocks_, [&](const auto& entry) { return entry.second.run < run_ - kept_runs; });
}

}  // namespace bitlathe::graph
